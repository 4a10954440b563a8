"""The native engine on CUDA. Each test also runs on the CPU, so that a fault of the test's own shows anywhere.

These need only torch, transformers, numba, pytest and pytest-asyncio: `pytest --confcutdir tests/gpu tests/gpu`.
"""

import gc

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from endstop.engines.native.loader import NativeOptions, load_runner
from endstop.engines.native.runners.check import paged_logits
from endstop.models.architecture import resolve_architecture
from tests.engines.driving import complete_all, open_engine, request
from tests.tiny import reference_greedy, reference_logits, save_checkpoint, tiny_model

NEEDS_CUDA = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NEEDS_CUDA)])

PROMPTS = [list(range(5, 17)), list(range(40, 28, -1))]


def general_runner(folder, device, dtype="float32"):
    options = NativeOptions(dtype=dtype, fused=False)
    return load_runner(folder, resolve_architecture(folder), torch.device(device), options)[0]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-4), ("float16", 0.02), ("bfloat16", 0.1)])
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "gemma2"])
def test_logits_are_those_of_transformers_on_the_cpu(device, model_type, dtype, tolerance, tmp_path):
    model = tiny_model(model_type)
    actual = paged_logits(
        general_runner(save_checkpoint(tmp_path, model), device, dtype), PROMPTS, torch.device(device)
    )
    expected = np.stack([reference_logits(model, prompt) for prompt in PROMPTS])
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("prefix_cache", [True, False])
async def test_both_caches_give_the_references_tokens_under_preemption(device, prefix_cache, page_size, tmp_path):
    model = tiny_model("llama")
    prompts = [[*range(5, 40), last] for last in range(6)]
    options = {"prefix_cache": prefix_cache, "page_size": page_size, "kv_cache_tokens": 128, "fused": False}
    with open_engine(save_checkpoint(tmp_path, model), device=device, **options) as engine:
        results = await complete_all(engine, [request(prompt, 40) for prompt in prompts])
        stats = engine.stats()
    assert [list(result.token_ids) for result in results] == [reference_greedy(model, each, 40) for each in prompts]
    assert (torch.device(stats.device).type, stats.kv.used, stats.preemptions > 0) == (device, 0, True)
    assert any(result.num_cached_tokens for result in results) == prefix_cache


def test_every_tensor_that_the_engine_keeps_is_on_its_device(device, tmp_path):
    def tensors():
        gc.collect()
        return {id(each): each for each in gc.get_objects() if issubclass(type(each), torch.Tensor)}

    folder = save_checkpoint(tmp_path, tiny_model("llama"))
    before = tensors()
    with open_engine(folder, device=device, fused=False):
        kept = [tensor for key, tensor in tensors().items() if key not in before]
    assert len(kept) > 20
    assert {tensor.device.type for tensor in kept} == {device}


def test_a_step_computes_on_its_device_and_only_copies_elsewhere(device, tmp_path):
    devices = {}

    class Recorder(TorchDispatchMode):
        def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
            result = operator(*args, **kwargs or {})
            made = [each for each in tree_leaves(result) if isinstance(each, torch.Tensor) and each.numel() > 1]
            devices.setdefault(operator.overloadpacket.__name__, set()).update(each.device.type for each in made)
            return result

    runner = general_runner(save_checkpoint(tmp_path, tiny_model("llama")), device)
    with Recorder():
        paged_logits(runner, PROMPTS, torch.device(device))
    copies = {"to", "_to_copy", "lift_fresh", "detach", "pin_memory", "_pin_memory"}
    assert devices["linear"] == {device}
    assert {name for name, found in devices.items() if found - {device}} <= copies
