"""The fused CUDA runner beside transformers."""

import os
import subprocess
import sys

import numpy as np
import pytest
import torch

from endstop.engines.native.runners.check import paged_logits
from tests.engines.native.runners.cuda.devices import BFLOAT16, DEVICE, NEEDS_TRITON
from tests.engines.native.test_architectures import FUSED
from tests.tiny import reference_logits, tiny_model

pytestmark = NEEDS_TRITON

PROMPTS = [list(range(5, 17)), list(range(40, 28, -1))]


def fused_runner(model):
    from endstop.engines.native.runners.cuda.llama import FusedCudaRunner

    return FusedCudaRunner(model.to(DEVICE))


@pytest.mark.parametrize(("model_type", "settings"), FUSED)
def test_each_family_has_the_logits_of_transformers(model_type, settings):
    model = tiny_model(model_type, **settings).float()
    if model_type == "llama":  # whose own attention ignores the window, though its mask does not
        model.config.sliding_window = None
    expected = np.stack([reference_logits(model, prompt) for prompt in PROMPTS])
    np.testing.assert_allclose(paged_logits(fused_runner(model), PROMPTS, DEVICE), expected, atol=1e-3)


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=BFLOAT16)], ids=str)
def test_in_16_bits_it_is_as_close_to_float32_as_transformers_is(dtype):
    model = tiny_model("qwen3", dtype, head_dim=32)
    theirs = np.stack([reference_logits(model, prompt) for prompt in PROMPTS])
    exact = np.stack([reference_logits(model.float(), prompt) for prompt in PROMPTS])
    ours = paged_logits(fused_runner(model.to(dtype)), PROMPTS, DEVICE)
    assert 0 < np.linalg.norm(ours - exact) < 1.2 * np.linalg.norm(theirs - exact)


def test_the_stacked_weights_are_held_once():
    model = tiny_model("llama")
    runner, mlp = fused_runner(model), model.model.layers[0].mlp
    weights = runner._layers[0].gate_and_up.weight, mlp.gate_proj.weight, mlp.up_proj.weight
    assert len({weight.untyped_storage().data_ptr() for weight in weights}) == 1


@pytest.mark.parametrize("capability", [89, 90])
def test_the_kernels_compile_once_and_within_the_shared_memory_of_an_l4(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.engines.native.runners.cuda.compile_kernels", str(capability)]
    lines = [line.split() for line in subprocess.check_output(command, env=environment, text=True).splitlines()]
    names = [name for name, _ in lines]
    # For each of three models: attention to prefill, to decode, and to decode in splits.
    assert (names.count("attention_kernel"), names.count("merge_kernel"), len(set(names))) == (9, 3, 6)
    assert max(int(size) for _, size in lines) <= 99 * 1024
