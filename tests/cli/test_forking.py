"""The fork servers, with a script in the place of Ray's worker. tests/deployments has them under real Ray."""

import json
import os
import subprocess
import sys

import psutil
import pytest

from endstop_cli.forking import launch, start_worker
from graphs.environment import CPU_MODEL_VARIABLES, REPLICA_VARIABLES
from tests.waiting import eventually

APPLICATION = {"OF_THE_APPLICATION": "1"}
EXPANDING = {"OF_THE_APPLICATION": "${OF_THE_RAYLET}"}
WORKER = """
import json, os, random, sys
report = {
    "preloaded": [name for name in ("colorsys", "wave") if name in sys.modules],
    "variables": [os.environ.get(name) for name in ("OF_THE_APPLICATION", "OF_THE_RAYLET")],
    "leads_its_group": os.getpgid(0) == os.getpid(),
    "pid": os.getpid(),
    "random": random.random(),
}
open(sys.argv[-1] + ".partial", "w").write(json.dumps(report))
os.rename(sys.argv[-1] + ".partial", sys.argv[-1])
"""


@pytest.fixture
def start(tmp_path_factory, monkeypatch, request):
    """Starts a worker as the raylet does, and returns its report."""
    from deployments.ray_internals import SETUP_WORKER_SCRIPT

    home = tmp_path_factory.mktemp("home")
    (home / "worker.py").write_text(WORKER)
    monkeypatch.setattr(os, "environ", os.environ | {start_worker.FALLBACK_VARIABLE: SETUP_WORKER_SCRIPT})
    monkeypatch.setattr(launch, "_FOR_EVERY_WORKER", ["colorsys", "random"])
    monkeypatch.setattr(launch, "_FOR_CPU_MODELS", ["wave"])

    def start(**context):
        report = home / "report.json"
        report.unlink(missing_ok=True)
        options = [f"--serialized-runtime-env-context={json.dumps(context)}", "--language=PYTHON"]
        command = [sys.executable, start_worker.__file__, home / "worker.py", *options, report]
        subprocess.run(command, env=os.environ | {"OF_THE_RAYLET": "2"}, check=True)
        eventually(report.exists)
        return json.loads(report.read_text())

    with launch.fork_servers(home, getattr(request, "param", APPLICATION)):
        yield start


def test_a_worker_is_forked_from_the_server_that_has_its_variables(start):
    stage = start(env_vars=APPLICATION | REPLICA_VARIABLES, py_executable=sys.executable)
    controller = start(env_vars=APPLICATION)
    model = start(env_vars=APPLICATION | REPLICA_VARIABLES | CPU_MODEL_VARIABLES)
    assert [each["preloaded"] for each in (stage, controller, model)] == [["colorsys"]] * 2 + [["colorsys", "wave"]]
    assert stage["variables"] == model["variables"] == ["1", "2"]
    assert stage["leads_its_group"]
    assert stage["random"] != controller["random"]
    eventually(lambda: not psutil.pid_exists(stage["pid"]))  # a zombie would still exist


@pytest.mark.parametrize(
    "context",
    [
        {"env_vars": {"OF_THE_APPLICATION": "changed"}},
        {"env_vars": APPLICATION | {"ANOTHER": "1"}},
        {"env_vars": APPLICATION, "command_prefix": ["true", "&&"]},
        {"env_vars": APPLICATION, "py_executable": f"{sys.executable} -B"},
    ],
)
def test_any_other_runtime_env_starts_in_rays_own_way(start, context):
    report = start(**context)
    assert "colorsys" not in report["preloaded"]
    assert report["variables"] == [context["env_vars"]["OF_THE_APPLICATION"], "2"]


@pytest.mark.parametrize("start", [EXPANDING], indirect=True)
def test_a_value_that_names_another_variable_is_expanded(start):
    assert start(env_vars=EXPANDING)["variables"] == ["2", "2"]


def test_workers_still_start_once_the_servers_have_died(start):
    start(env_vars=APPLICATION | CPU_MODEL_VARIABLES)
    family = psutil.Process().children(recursive=True)
    servers = [each for each in family if each.status() != "zombie" and launch.server.__file__ in each.cmdline()]
    assert len(servers) >= 2
    assert "OF_THE_APPLICATION" not in " ".join(servers[0].cmdline())  # its value may be a secret
    for server in servers:
        server.kill()
    assert start(env_vars=APPLICATION)["preloaded"] == []
