import contextlib
import os
from unittest import mock

import pytest
import pytest_asyncio

from endstop.config.model import ModelConfig
from endstop.engines.native import loader
from endstop.stages.engine_loader import ReplicaResources, start_engine
from tests.engines.driving import VLLM_ARGS
from tests.local import new_store
from tests.tiny import save_checkpoint, tiny_model

PAGE_SIZE, POOL_TOKENS = 32, 192
ENGINES = {
    "native": {"engine": "native", "engine_args": {}},
    "native-batched": {"engine": "native", "engine_args": {"fused": False, "prompt_lookup": True}},  # a GPU's sampler
    "vllm-sync": {"engine": "vllm", "engine_args": VLLM_ARGS | {"async_scheduling": False}},
    "vllm-async": {"engine": "vllm", "engine_args": VLLM_ARGS | {"async_scheduling": True}},
    "vllm-split": {"engine": "vllm", "engine_args": VLLM_ARGS, "tensor_parallel_size": 2},
}
ENGINES |= {f"{name}-cuda": ENGINES[name] | {"device": "cuda"} for name in ("native", "vllm-sync", "vllm-async")}
GPU_SHARE = 0.4  # a test may start an engine while its package's is open
# A process that has asked for CUDA cannot fork, and TF32 would round float32 too coarsely to match the reference.
CUDA_ENVIRONMENT = {"VLLM_WORKER_MULTIPROC_METHOD": "spawn", "TRITON_F32_DEFAULT": "ieee"}


def engine_param(name):
    marks = [pytest.mark.vllm] if name.startswith("vllm") else []
    if name.endswith("-cuda"):
        marks.append(pytest.mark.gpu)
    return pytest.param(name, marks=marks)


@contextlib.contextmanager
def starting(name):
    """Gives the resources for an engine, which must be started inside it."""
    with contextlib.ExitStack() as patches:
        if name == "native-batched":
            patches.enter_context(mock.patch.object(loader, "_BATCH_SAMPLING_DEVICES", ("cpu",)))
        if name.endswith("-cuda"):
            patches.enter_context(mock.patch.dict(os.environ, CUDA_ENVIRONMENT))
        yield ReplicaResources(2, 1 << 30, GPU_SHARE if name.endswith("-cuda") else 0)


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
        settings = {"id": str(folder), "device": "cpu", "kv_cache_tokens": POOL_TOKENS} | ENGINES[name]
        settings |= {"page_size": PAGE_SIZE, "dtype": "float32"}
        settings["engine_args"] = settings["engine_args"] | {"max_num_batched_tokens": 24, "max_num_seqs": 8}
        with starting(name) as resources:
            return contextlib.closing(await start_engine(ModelConfig(**settings), registry, resources))

    return start


@pytest_asyncio.fixture(
    scope="package",
    loop_scope="package",
    params=[engine_param(name) for name in ENGINES if name != "vllm-split"],
)
async def engine(request, start):
    with await start(request.param) as engine:
        stats = engine.stats()
        assert request.param.startswith("native" if stats.engine == "native" else f"{stats.engine}-{stats.path}")
        assert stats.device.startswith(ENGINES[request.param].get("device", "cpu"))
        yield engine


@pytest.fixture(scope="package")
def text_of(tiny_vocabulary):
    return lambda result: b"".join(tiny_vocabulary.content_bytes[index] for index in result.token_ids).decode()
