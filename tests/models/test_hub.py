"""Downloads, with the real hub client against a hub of our own on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import pytest
from huggingface_hub import constants

from endstop import ConfigError
from endstop.models.checkpoint import Checkpoint

OLD, NEW = "a" * 40, "b" * 40


def files(text):
    return {"config.json": b"{}", "tokenizer.json": b"{}", "model.safetensors": text}


class Hub(BaseHTTPRequestHandler):
    """Serves the model org/model. The last of `server.commits` is its main branch."""

    def do_GET(self):
        self.wfile.write(self.do_HEAD())

    def do_HEAD(self):
        route, revision, *name = urlsplit(self.path).path.partition("org/model/")[2].split("/")
        commit = list(self.server.commits)[-1] if revision == "main" else revision
        found = self.server.commits[commit]
        if route == "resolve":
            body = found.get("/".join(name))
        elif route == "tree":
            listed = [
                {"type": "file", "path": path, "size": len(data), "oid": oid(data)} for path, data in found.items()
            ]
            body = json.dumps(listed).encode()
        else:
            body = json.dumps({"id": "org/model", "sha": commit}).encode()
        self.send_response(404 if body is None else 200)
        if body is None:
            body = b""
            self.send_header("X-Error-Code", "EntryNotFound")
        for header, value in {"X-Repo-Commit": commit, "ETag": oid(body), "Content-Length": len(body)}.items():
            self.send_header(header, str(value))
        self.end_headers()
        return body


def oid(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


@pytest.fixture
def commits(tmp_path, monkeypatch):
    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.commits = {}
        url = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(constants, "ENDPOINT", url)
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", url + "/{repo_id}/resolve/{revision}/{filename}")
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
        threading.Thread(target=server.serve_forever).start()
        yield server.commits
        server.shutdown()


def test_weights_come_from_the_commit_of_the_config_though_the_branch_has_moved(commits):
    commits[OLD] = files(b"old weights")
    checkpoint = Checkpoint("org/model")
    assert checkpoint.commit() == OLD

    commits[NEW] = files(b"new weights")
    assert {path.name: path.read_bytes() for path in checkpoint.weights_folder().iterdir()} == commits[OLD]
    assert checkpoint.commit() == OLD
    assert (Checkpoint("org/model", NEW).weights_folder() / "model.safetensors").read_bytes() == b"new weights"


def test_a_repository_with_no_config_is_named_as_such(commits):
    commits[OLD] = {"model.gguf": b"GGUF"}
    with pytest.raises(ConfigError, match=r"org/model has no config\.json"):
        Checkpoint("org/model").weights_folder()
