"""One model over two Ray nodes, through vLLM's own Ray executor. Its workers compute on the CPU."""

import contextlib
import json
import os
import sys
import tempfile
from pathlib import Path

import httpx
import psutil
import pytest
import yaml

from benchmarks.server import running
from endstop_cli.environment import free_ports, quiet_environment
from endstop_cli.serve_config import ServeConfig
from tests.engines.driving import VLLM_ARGS
from tests.tiny import reference_greedy, save_checkpoint, sentencepiece_tokenizer, tiny_model

pytestmark = [pytest.mark.vllm, pytest.mark.slow]

MODEL = tiny_model("llama", vocab_size=len(sentencepiece_tokenizer()), head_dim=32)
BODY = {"prompt": [5, 6, 7], "max_tokens": 240, "temperature": 0, "ignore_eos": True, "return_token_ids": True}


@pytest.fixture(scope="module")
def server():
    with tempfile.TemporaryDirectory() as path:  # short, since Ray's sockets go in it
        folder, document, (port,) = Path(path), ServeConfig.read(None).document, free_ports(1)
        model = {"id": str(save_checkpoint(folder / "model", MODEL)), "name": "split", "dtype": "float32"}
        model |= {"page_size": 32, "engine_args": VLLM_ARGS | {"pipeline_parallel_size": 2}}
        document |= {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": port}}
        document["applications"][0]["args"] = {"cache_dir": path, "models": [model]}
        (folder / "config.yaml").write_text(yaml.safe_dump(document))
        environment = os.environ | quiet_environment(folder) | {"RAY_TMPDIR": path, "VLLM_ON_CPU": "as-gpu"}
        environment |= {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "RAY_health_check_period_ms": "1000"}
        environment |= {"RAY_health_check_timeout_ms": "3000", "RAY_health_check_failure_threshold": "3"}
        command = [sys.executable, "-P", Path(__file__).with_name("nodes.py"), folder / "config.yaml"]
        with running(command, port, folder / "log", env=environment) as server:
            yield server


def raylet_of(process):
    return next(each for each in process.parents() if each.name() == "raylet")


def workers(server):
    family = server.process.children(recursive=True)
    return [each for each in family if "RayWorkerProc" in " ".join(each.as_dict(["cmdline"], ad_value=[])["cmdline"])]


def test_two_stages_on_two_nodes_give_the_unsplit_models_tokens(server):
    reply = httpx.post(f"{server.url}/v1/completions", json=BODY, timeout=120, trust_env=False).json()
    assert reply["choices"][0]["token_ids"] == reference_greedy(MODEL, BODY["prompt"], 240)
    assert len({raylet_of(each).pid for each in workers(server)}) == 2


def test_losing_the_other_node_replaces_the_replica_and_its_stream_resumes(server):
    replica, old_workers = psutil.Process(server.replica("split")["pid"]), workers(server)
    (other,) = {raylet_of(each) for each in old_workers} - {raylet_of(replica)}
    token_ids, body = [], BODY | {"stream": True}
    with httpx.stream("POST", f"{server.url}/v1/completions", json=body, timeout=400, trust_env=False) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                for process in () if token_ids else (*other.children(recursive=True), other):
                    with contextlib.suppress(psutil.NoSuchProcess):
                        process.kill()
                token_ids += json.loads(line[6:])["choices"][0]["token_ids"]
    assert token_ids == reference_greedy(MODEL, BODY["prompt"], 240)
    assert server.metric("endstop_resumes_total") >= 1
    assert server.replica("split")["pid"] != replica.pid
    assert not set(old_workers) & set(workers(server))
