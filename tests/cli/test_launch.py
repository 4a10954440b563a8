"""The launchers, each in a process of its own."""

import json
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import grpc
import httpx
import openai
import psutil
import pytest
import yaml
from ray._common.usage import usage_lib
from ray.serve.generated import serve_pb2

from benchmarks.server import running
from endstop.protocol.errors import ConfigError
from endstop_cli.environment import free_ports, quiet_environment
from endstop_cli.serve_config import ServeConfig
from tests.cli.stopping import assert_no_survivor
from tests.installed import ROOT, install
from tests.tiny import save_checkpoint, tiny_model
from tests.waiting import eventually

SERVE = [sys.executable, "-m", "endstop_cli", "serve"]


def failure(*command):
    result = subprocess.run(command, capture_output=True, text=True, timeout=240, cwd=ROOT, check=False)
    assert result.returncode != 0
    return result.stderr


def write_config(folder, *models):
    config, (port,) = ServeConfig.read(None), free_ports(1)
    config.override([], None, port, str(folder / "cache"), [])
    config.document["applications"][0]["args"]["models"] = list(models)
    (folder / "config.yaml").write_text(yaml.safe_dump(config.document))
    return folder / "config.yaml", port


def assert_answers(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    model = client.models.list().data[0].id
    chunks = list(
        client.completions.create(model=model, prompt="one", max_tokens=5, stream=True, extra_body={"ignore_eos": True})
    )
    assert chunks[-1].choices[0].finish_reason == "length"


def assert_is_forked_and_wants_rays_token(replica):
    assert replica.parent().cmdline()[2].endswith("forking/server.py")
    method = serve_pb2.DESCRIPTOR.services_by_name["ASGIService"].methods_by_name["HandleRequest"]
    codes = set()
    for port in (each.laddr.port for each in replica.net_connections() if each.status == "LISTEN"):
        with grpc.insecure_channel(f"127.0.0.1:{port}") as channel, pytest.raises(grpc.RpcError) as error:
            channel.unary_unary(f"/{method.containing_service.full_name}/{method.name}")(b"", timeout=30)
        codes.add(error.value.code())
    assert codes - {grpc.StatusCode.UNIMPLEMENTED} == {grpc.StatusCode.UNAUTHENTICATED}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["./no-such-model"], "Cannot find the model ./no-such-model"),
        (["--set", "pagesize=1"], "models[0].pagesize is not a known key"),
        (["--set", "page_size"], "KEY=VALUE"),
        (["--cache-dir", "~no-such-user/x"], "home folder that ~no-such-user/x"),
        (["--config", "absent.yaml"], "Cannot read absent.yaml"),
        (["--config", "pyproject.toml"], "pyproject.toml"),
    ],
)
def test_a_mistake_gets_one_message_and_no_traceback(arguments, cause):
    message = failure(*SERVE, "--port", str(free_ports(1)[0]), *arguments)
    assert message.startswith("Error: ")
    assert cause in message
    assert "Traceback" not in message


def test_a_model_that_the_hub_lacks_is_named(monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert failure(*SERVE, "--port", str(free_ports(1)[0]), "no/model").startswith(
        "Error: Cannot find the model no/model"
    )


def test_a_port_in_use_is_named():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen on 127.0.0.1" in failure(*SERVE, "--port", str(taken.getsockname()[1]))


def test_the_ports_kept_for_ray_are_free_and_not_among_those_that_the_system_gives_out(monkeypatch):
    ports = free_ports(50)
    assert len(set(ports)) == 50
    assert max(ports) < 30000  # Serve's own start there, Linux's at 32768, and other systems' at 49152

    monkeypatch.setattr("endstop_cli.environment._UNASSIGNED_PORTS", sorted(ports[:2]))
    with socket.create_server(("127.0.0.1", ports[0])):
        assert free_ports(1) == [ports[1]]
        with pytest.raises(ConfigError, match="needs 2 free ports"):
            free_ports(2)


def test_make_serve_fails_with_the_reason_when_a_replica_cannot_start(tmp_path):
    config, _ = write_config(tmp_path, {"id": str(save_checkpoint(tmp_path / "bloom", tiny_model("bloom")))})
    output = failure("make", "--old-file", "install", "serve", f"CONFIG={config}", f"VENV={sys.prefix}")
    assert "Error: The native engine cannot serve BloomForCausalLM" in output
    assert "Traceback" not in output


def test_the_private_home_keeps_ray_from_the_cloud_metadata_addresses(tmp_path, monkeypatch):
    lookups = []
    monkeypatch.setattr(usage_lib, "get_cloud_from_metadata_requests", lambda: lookups.append("lookup"))
    monkeypatch.delenv("HF_HOME", raising=False)
    monkeypatch.delenv("XDG_CACHE_HOME", raising=False)
    environment = quiet_environment(tmp_path)
    usage_lib.get_cluster_config_to_report(f"{environment['HOME']}/ray_bootstrap_config.yaml")
    assert lookups == []
    usage_lib.get_cluster_config_to_report(f"{tmp_path}/absent.yaml")
    assert lookups == ["lookup"]
    assert environment["HF_HOME"] == str(Path.home() / ".cache/huggingface")
    assert environment["TRITON_HOME"] == environment["FLASHINFER_WORKSPACE_BASE"] == str(Path.home())


def test_serve_run_works_by_itself_and_without_haproxy(tiny_folder, tmp_path, monkeypatch):
    broken = {"id": str(save_checkpoint(tmp_path / "bloom", tiny_model("bloom"))), "name": "broken"}
    models = [model | {"autoscaling": {"min_replicas": 0}} for model in ({"id": str(tiny_folder)}, broken)]
    path, port = write_config(tmp_path, *models)
    config = ServeConfig.read(path)
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        config.localise()
    path.write_text(yaml.safe_dump(config.document))
    command = [Path(sys.executable).with_name("serve"), "run", "--address", "local", path]
    with running(command, port, tmp_path / "log", env=os.environ | quiet_environment(tmp_path)) as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0, timeout=120)
        with pytest.raises(openai.BadRequestError, match="no chat template"):
            client.chat.completions.create(model="broken", messages=[{"role": "user", "content": "hi"}])
        assert "model" not in {replica["role"] for replica in server.stats()["replicas"]}
        assert_answers(server)
        with pytest.raises(openai.InternalServerError, match=r"503.*cannot serve BloomForCausalLM"):
            client.completions.create(model="broken", prompt="one")
        assert "haproxy" not in {child.name() for child in server.process.children(recursive=True)}


def test_a_killed_launcher_leaves_no_haproxy_and_no_home_whatever_tmpdir_is(tmp_path):
    (stand_in := tmp_path / "haproxy").symlink_to(shutil.which("tail"))
    (long_folder := tmp_path / ("x" * 90)).mkdir()
    script = "from endstop_cli.local_ray import quiet_home\nwith quiet_home({}) as home:\n print(home)\n input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with psutil.Popen(
        [sys.executable, "-uc", script], env=os.environ | {"TMPDIR": str(long_folder)}, **pipes
    ) as launcher:
        home = Path(launcher.stdout.readline().strip())
        (home / "haproxy.cfg").touch()
        with subprocess.Popen([stand_in, "-f", home / "haproxy.cfg"]) as haproxy:
            family = launcher.children(recursive=True)
            launcher.kill()
            assert haproxy.wait(60) == -signal.SIGKILL
    assert not home.exists()
    assert_no_survivor(family)


def test_a_copy_installed_from_git_serves_and_ends_when_ray_dies(tiny_folder, tmp_path):
    """tests/deployments has a copy installed from a wheel."""
    (port,) = free_ports(1)
    command = [install("git", tmp_path), "serve", os.path.relpath(tiny_folder, tmp_path), "--port", str(port)]
    with running([*command, "--cache-dir", "cache"], port, tmp_path / "log", cwd=tmp_path) as server:
        assert_answers(server)
        assert "<title>Endstop</title>" in httpx.get(server.url, trust_env=False).text
        said = eventually(lambda: "curl" in (text := server.log.read_text()) and text)
        assert re.search(r"Model .*: native engine on cpu, fused path, a context of 256 tokens, [\d.]+ GiB", said)
        log = Path(re.search(r"Log +(.*)", said)[1]).read_text()
        assert ("ServeController" in log, "ServeController" in said) == (True, False)
        pasted = subprocess.check_output(["bash", "-c", said[said.index("curl") :]], env={"PATH": os.environ["PATH"]})
        assert json.loads(pasted)["usage"]["completion_tokens"] > 0
        libraries = psutil.Process(server.replica("preprocess")["pid"]).memory_maps()
        assert not [each.path for each in libraries if "libtorch" in each.path]
        assert_is_forked_and_wants_rays_token(psutil.Process(server.replica("postprocess")["pid"]))
        family = server.process.children(recursive=True)
        next(child for child in family if child.name() == "raylet").kill()
        assert server.process.wait(120) == 1
        assert "Ray has died" in server.log.read_text()
        assert_no_survivor(family)
