"""The life of `endstop serve --in-process`. tests/end_to_end has its routes."""

import os
import subprocess
import sys

import httpx

from benchmarks.server import endstop_serve
from tests.cli.stopping import check_a_signal_lets_streams_finish
from tests.tiny import HANG, save_with_own_code


def test_it_has_keys_and_top_but_no_ray_and_ends_cleanly(tiny_folder, tmp_path, monkeypatch):
    monkeypatch.setenv("ENDSTOP_API_KEY", "key")
    with endstop_serve(tmp_path, "--in-process", str(tiny_folder), "--set", "name=tiny") as server:
        assert httpx.get(f"{server.url}/v1/models", trust_env=False).status_code == 401
        assert "tiny" in subprocess.check_output(
            [sys.executable, "-m", "endstop_cli", "top", "--url", server.url], text=True
        )
        assert not [each.path for each in server.process.memory_maps() if f"{os.sep}ray{os.sep}" in each.path]
        check_a_signal_lets_streams_finish(server, "tiny")


def test_a_hung_engine_ends_the_process_with_the_cause(tmp_path):
    settings = ["--set", "trust_remote_code=true", "--set", "step_timeout_s=2"]
    with endstop_serve(tmp_path, "--in-process", str(save_with_own_code(tmp_path / "own")), *settings) as server:
        response = httpx.post(f"{server.url}/v1/completions", json={"prompt": [HANG] * 3}, timeout=120, trust_env=False)
        assert (response.status_code, response.json()["error"]["code"]) == (503, "unavailable")
        assert server.process.wait(120) == 1
        assert "The engine has not ended a step in 2 s" in server.log.read_text()
