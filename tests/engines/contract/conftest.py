import contextlib

import pytest
import pytest_asyncio

from endstop.config import ModelConfig
from endstop.stages.engine_loader import ReplicaResources, start_engine
from tests.engines.driving import VLLM_ARGS
from tests.local import new_store
from tests.tiny import save_checkpoint, tiny_model

PAGE_SIZE, POOL_TOKENS = 32, 192
ENGINES = {
    "native": {"engine": "native", "engine_args": {}},
    "vllm-sync": {"engine": "vllm", "engine_args": VLLM_ARGS | {"async_scheduling": False}},
    "vllm-async": {"engine": "vllm", "engine_args": VLLM_ARGS | {"async_scheduling": True}},
    "vllm-split": {"engine": "vllm", "engine_args": VLLM_ARGS, "tensor_parallel_size": 2},
}


@pytest.fixture(scope="package")
def model():
    """Its output layer is wider than the tokenizer's vocabulary."""
    return tiny_model("llama", vocab_size=400, head_dim=32)


@pytest.fixture(scope="package")
def folder(model, tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("contract"), model)


@pytest.fixture(scope="package")
def size(tiny_vocabulary):
    return tiny_vocabulary.size


@pytest_asyncio.fixture(scope="package", loop_scope="package")
async def start(folder, shared_cache):
    registry = new_store(shared_cache).client

    async def start(name):
        settings = ENGINES[name] | {"id": str(folder), "device": "cpu", "kv_cache_tokens": POOL_TOKENS}
        settings |= {"page_size": PAGE_SIZE, "dtype": "float32"}
        settings["engine_args"] = settings["engine_args"] | {"max_num_batched_tokens": 24, "max_num_seqs": 8}
        return contextlib.closing(
            await start_engine(ModelConfig(**settings), registry, ReplicaResources(2, 1 << 30, 0))
        )

    return start


@pytest_asyncio.fixture(
    scope="package",
    loop_scope="package",
    params=[pytest.param(name, marks=[pytest.mark.vllm] * (name != "native")) for name in list(ENGINES)[:3]],
)
async def engine(request, start):
    with await start(request.param) as engine:
        assert request.param in (engine.stats().engine, f"{engine.stats().engine}-{engine.stats().path}")
        yield engine


@pytest.fixture(scope="package")
def text_of(tiny_vocabulary):
    return lambda result: b"".join(tiny_vocabulary.content_bytes[index] for index in result.token_ids).decode()
