"""The launchers, each in a process of its own."""

import os
import shutil
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import openai
import psutil
import pytest
import yaml
from ray._common.usage import usage_lib

from benchmarks.server import running
from endstop.errors import ConfigError
from endstop_cli.environment import free_ports, quiet_environment
from endstop_cli.serve_config import ServeConfig
from tests.tiny import save_checkpoint, tiny_model

ROOT = Path(__file__).parents[2]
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


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_serves_without_a_checkout_and_leaves_no_process_behind(source, tiny_folder, tmp_path):
    checkout, home = tmp_path / "checkout", tmp_path / "venv"
    shutil.copytree(ROOT, checkout, ignore=shutil.ignore_patterns(".*", "__pycache__"))
    pip, offline = [sys.executable, "-m", "pip", "--quiet"], ["--no-deps", "--no-index", "--no-build-isolation"]
    if source == "wheel":
        subprocess.run([*pip, "wheel", *offline, "--wheel-dir", tmp_path, checkout], check=True)
        (target,) = tmp_path.glob("*.whl")
    else:
        git = ["git", "-C", checkout, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
        for step in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
            subprocess.run([*git, *step], check=True)
        target = f"git+file://{checkout}"
    venv.create(home, symlinks=True)
    # The dependencies are borrowed. The link to the checkout is a .pth file among them, which this does not follow.
    (next(home.glob("lib/*/site-packages")) / "borrowed.pth").write_text(sysconfig.get_path("purelib"))
    subprocess.run([home / "bin/python", *pip[1:], "install", "--ignore-installed", *offline, target], check=True)
    shutil.rmtree(checkout)
    where = subprocess.check_output([home / "bin/python", "-c", "import graphs; print(graphs.__file__)"], cwd=tmp_path)
    assert where.decode().startswith(str(home))

    (port,) = free_ports(1)
    # Each copy compiles the kernels afresh, so only one gets a model that needs them.
    model = tiny_folder if source == "wheel" else save_checkpoint(tmp_path / "gpt2", tiny_model("gpt2"))
    for stray in ("graphs.py", "deployments.py"):
        (tmp_path / stray).write_text("raise SystemExit('not ours')")
    command = [
        home / "bin/endstop",
        "serve",
        os.path.relpath(model, tmp_path),
        "--port",
        str(port),
        "--cache-dir",
        "cache",
    ]
    with running(command, port, tmp_path / "log", cwd=tmp_path) as server:
        assert_answers(server)
        libraries = psutil.Process(server.replica("preprocess")["pid"]).memory_maps()
        assert not [each.path for each in libraries if "libtorch" in each.path]
        family = server.process.children(recursive=True)
        if sys.platform == "linux":
            assert os.sched_getscheduler(server.replica("ingress")["pid"]) == os.SCHED_BATCH
        (dashboard,) = (child for child in family if any("dashboard.py" in word for word in child.cmdline()))
        assert Path(dashboard.environ()["HOME"]).name.startswith("endstop-")
        if source == "wheel":
            client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
            options = {"prompt": "one", "max_tokens": 250, "n": 32, "stream": True, "extra_body": {"ignore_eos": True}}
            stream = client.completions.create(model=client.models.list().data[0].id, **options)
            server.process.terminate()
            assert [chunk.choices[0].finish_reason for chunk in stream].count("length") == 32
            assert server.process.wait(120) == 0
            assert server.log.read_text().endswith("Shutting down.\n")
        else:
            next(child for child in family if child.name() == "raylet").kill()
            assert server.process.wait(120) == 1
            assert "Ray has died" in server.log.read_text()
        survivors = psutil.wait_procs(family, timeout=30)[1]
        assert [child for child in survivors if child.status() != psutil.STATUS_ZOMBIE] == []
