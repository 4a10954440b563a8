import os
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from endstop.config.model import ModelConfig
from endstop.engines.vllm.arguments import vllm_arguments
from endstop.engines.vllm.loader import load_backend
from endstop.engines.vllm.startup import gpu_lock
from endstop.models.recipes import load_model_info
from endstop.protocol.errors import ConfigError
from tests.local import new_store
from tests.tiny import save_checkpoint, tiny_model


@pytest.fixture
async def model_info(tmp_path, shared_cache):
    folder = save_checkpoint(tmp_path / "model", tiny_model("llama", head_dim=32))
    registry = new_store(shared_cache).client
    return await load_model_info(registry, ModelConfig(id=str(folder)))


@pytest.mark.parametrize(
    ("settings", "gpus", "expected"),
    [
        ({}, 1, {"gpu_memory_utilization": None, "max_model_len": -1, "block_size": None}),
        ({"gpus": 0.5}, 0.5, {"gpu_memory_utilization": 0.45}),
        ({"tensor_parallel_size": 4}, 4, {"gpu_memory_utilization": None, "distributed_executor_backend": "mp"}),
        ({"kv_cache_tokens": 100}, 1, {"num_gpu_blocks_override": 8, "block_size": 16, "max_model_len": 100}),
        ({"prefix_cache": False, "page_size": 64}, 1, {"enable_prefix_caching": False, "block_size": 64}),
        (
            {"engine_args": {"quantization": "fp8", "gpu_memory_utilization": 0.5, "fused": False}},
            1,
            {"quantization": "fp8", "gpu_memory_utilization": 0.5, "fused": None, "max_num_seqs": None},
        ),
    ],
)
def test_our_keys_in_vllms_terms(model_info, settings, gpus, expected):
    arguments = vllm_arguments(ModelConfig(id="a", **settings), model_info.architecture, Path("target"), None, gpus)
    assert {key: arguments.get(key) for key in expected} == expected


@pytest.mark.vllm
def test_vllm_caches_every_page_of_a_sliding_window(model_info):
    """Under its own default, a token that a guide refuses would have the whole reply computed again."""
    from vllm import AsyncEngineArgs

    folder = model_info.checkpoint.weights_folder()
    arguments = vllm_arguments(ModelConfig(id="a", max_model_len=128), model_info.architecture, folder, None, 0)
    assert AsyncEngineArgs(**arguments).create_engine_config().cache_config.prefix_cache_retention_interval is None
    assert AsyncEngineArgs.prefix_cache_retention_interval is not None


def test_vllm_gets_the_draft_that_the_registry_saw(model_info):
    speculation = {"method": "eagle3", "model": "org/draft", "revision": "main", "num_speculative_tokens": 3}
    config = ModelConfig(id="a", engine_args={"speculative_config": speculation})
    arguments = vllm_arguments(config, model_info.architecture, Path("target"), Path("pinned"), 1)
    assert arguments["speculative_config"] == speculation | {"model": "pinned", "revision": None}


def test_replicas_that_share_a_gpu_load_in_turn(monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    loading = []

    def load(_):
        with gpu_lock(0.25):
            loading.append(None)
            time.sleep(0.02)
            return len(loading), loading.pop()

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(load, range(4))) == [(1, None)] * 4


@pytest.mark.vllm
@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"device": "cuda"}, "vLLM finds no GPU on this node. Install"),
        ({"engine_args": {"quantisation": "fp8"}}, "engine_args.quantisation is not .* Did you mean quantization"),
        ({"engine_args": {"quantization": "fp3"}}, "vLLM could not start a: .*fp3"),
        (
            {"engine_args": {"kv_cache_memory_bytes": 1 << 50, "enforce_eager": True}},
            "Decrease --kv-cache-memory",
        ),  # in its own process
    ],
)
def test_what_vllm_cannot_do_is_said_plainly(model_info, settings, message):
    with pytest.raises(ConfigError, match=message):
        load_backend(ModelConfig(id="a", engine="vllm", **{"device": "cpu"} | settings), model_info, 0)


@pytest.mark.vllm
def test_the_published_wheel_is_not_let_loose_on_a_cpu():
    code = (
        "from endstop.config.model import ModelConfig; from endstop.engines.vllm.loader import load_backend;"
        "load_backend(ModelConfig(id='a', engine='vllm', device='cpu'), None, 0)"
    )
    result = subprocess.run([sys.executable, "-c", code], env=os.environ | {"VLLM_ON_CPU": "0"}, capture_output=True)
    assert b"this build of vLLM does not run on a CPU. Set engine to native" in result.stderr
