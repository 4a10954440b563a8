"""Runs the examples of the README and the manual as they stand, and follows their links.

A page's blocks run in order. A YAML block, or a line of `endstop serve`, starts the server that later ones call, and
else they call one with the default config. Servers run in process and on a free port, since other tests cover Ray.
"""

import contextlib
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from benchmarks.server import config_file, endstop_serve
from endstop.config.model import ModelConfig
from endstop.config.server import ServerConfig
from tests.adapters import save_adapter
from tests.tiny import tiny_model
from tests.tiny_gguf import save_gguf

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
ADDRESS = "http://127.0.0.1:8000"
# A block after a comment that begins "Not run" is left out.
BLOCK = re.compile(r"^(<!-- Not run: .*\n)?```(python|sh|yaml)\n((?s:.*?))^```$", re.MULTILINE)
INSTALLING = ("pip install", "make ")  # tests/installed.py and tests/cli/test_launch.py do these
LARGE_MODEL = "SmolLM2-1.7B"


def blocks_of(page):
    return [(language, text) for is_left_out, language, text in BLOCK.findall(page.read_text()) if not is_left_out]


@pytest.fixture(scope="module")
def default_server(tmp_path_factory):
    with endstop_serve(tmp_path_factory.mktemp("default"), "--in-process", "--set", "threads=1") as server:
        yield server


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A working folder with the files and the variables that the examples name."""
    for name in ("docs", "examples"):
        (tmp_path / name).symlink_to(ROOT / name)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    monkeypatch.setenv("SEARCH_KEY", "one")
    monkeypatch.setenv("NIGHTLY_KEY", "two")
    return tmp_path


@pytest.mark.parametrize("page", [page for page in PAGES if blocks_of(page)], ids=lambda page: page.name)
def test_a_pages_examples_run_and_print_what_they_say(page, checkout, default_server, request, capsys):
    if "./sql-lora" in page.read_text():
        save_adapter(checkout / "sql-lora", request.getfixturevalue("small_reference"))
    if "./model.gguf" in page.read_text():
        save_gguf(checkout / "model.gguf", tiny_model("llama"))
    url, names = default_server.url, {"__name__": "example"}
    with contextlib.ExitStack() as servers:

        def serve(*arguments):
            servers.close()
            return servers.enter_context(endstop_serve(checkout, "--in-process", *arguments)).url

        for language, text in blocks_of(page):
            if language == "yaml":
                args = yaml.safe_load(text)["args"]
                ServerConfig.model_validate(args)
                if LARGE_MODEL not in text or os.environ.get("SLOW") == "1":
                    url = serve("--config", config_file(checkout, **args))
            elif language == "python":
                exec(compile(text.replace(ADDRESS, url), page, "exec", dont_inherit=True), names)
                printed = capsys.readouterr().out
                assert printed.strip()
                for expected in re.findall(r"^print\(.*\)  # (.*)", text, re.MULTILINE):
                    assert expected in printed.splitlines()
            else:
                for line in text.replace("\\\n", "").splitlines():
                    words = shlex.split(line, comments=True)
                    if words[:2] == ["endstop", "serve"]:
                        url = serve(*words[2:]) if words[2:] else default_server.url
                    elif words and not line.startswith(INSTALLING):
                        subprocess.run(["bash", "-c", line.replace(ADDRESS, url)], check=True)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", each.lower()).replace(" ", "-") for each in headings]


def test_the_manual_names_every_config_key():
    manual = "".join(page.read_text() for page in PAGES)
    keys = [*ServerConfig.model_fields, *ModelConfig.model_fields]
    assert [key for key in keys if not re.search(rf"`(args\.)?{key}[`:]", manual)] == []
