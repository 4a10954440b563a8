"""The Triton kernel beside its plain torch twin: on a GPU, or on the CPU with TRITON_INTERPRET=1."""

import logging
import os
import random
import subprocess
import sys

import numpy as np
import pytest
import torch

from endstop.engines.native.batch import Batch, Span
from endstop.engines.native.kv.allocator import KVLayout, LayerShape, PageAllocator
from endstop.engines.native.runners import paged_attention
from endstop.engines.native.runners.check import paged_logits
from endstop.engines.native.runners.general import GeneralRunner
from endstop.engines.native.runners.paged_attention import PagedAttention, attend_folded, has_kernel
from endstop.engines.native.sequence import Sequence
from tests.engines.driving import request
from tests.engines.native.test_architectures import GENERAL
from tests.tiny import reference_logits, tiny_model

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CPU = torch.device("cpu")
DEVICE = CPU if IS_INTERPRETED else torch.device("cuda")
# Decoding beside whole prompts and a later chunk of one, with contexts on both sides of a tile's edge.
BOUNDS = [(0, 1), (63, 64), (0, 37), (64, 65), (100, 170), (149, 150), (5, 7)]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def needs_triton(test):
    return pytest.mark.gpu(pytest.mark.triton(test))


def attend(device, heads=(4, 2), dims=(32, 32), page_size=16, dtype=torch.float32, window=None, **options):
    """Runs one layer over shuffled pages, in a pool whose unwritten slots hold NaN. Its inputs are always the same."""
    generator = torch.Generator().manual_seed(0)

    def normal(*shape):
        return torch.randn(shape, generator=generator).to(device, dtype)

    counts = [-(-end // page_size) for _, end in BOUNDS]
    pool = PageAllocator(KVLayout((LayerShape(heads[1], *dims),), dtype), sum(counts) + 1, page_size, device)
    pool.storage.fill_(torch.nan)
    pages, spans = random.Random(0).sample(range(1, pool.num_pages), sum(counts)), []
    for (start, end), count in zip(BOUNDS, counts, strict=True):
        spans.append(Span(Sequence(request([1] * end, 1)), start, end))
        spans[-1].sequence.pages = [pages.pop() for _ in range(count)]
    batch = Batch.pack(spans, page_size)
    earlier = np.concatenate([slots[:start] for slots, (start, _) in zip(batch.slots, BOUNDS, strict=True)])
    for part, dim in zip((pool.keys[0], pool.values[0]), dims, strict=True):
        part[:, earlier] = normal(heads[1], len(earlier), dim)

    num_rows = len(batch.positions)
    inputs = normal(heads[0], num_rows, dims[0]), *(normal(heads[1], num_rows, dim) for dim in dims)
    sinks = 3 * normal(heads[0]) if options.pop("has_sinks", False) else None
    return PagedAttention(batch, pool)(*inputs, window, **{"scale": None, "softcap": None, "sinks": sinks} | options)


def use_only_the_kernel(monkeypatch):
    monkeypatch.setattr(paged_attention, "has_kernel", lambda device: True)
    monkeypatch.setattr(paged_attention, "_gather", lambda *args: pytest.fail("a context was copied"))


@needs_triton
@pytest.mark.parametrize(
    "case",
    [
        {},
        {"heads": (2, 2), "page_size": 1},
        {"heads": (7, 1), "page_size": 5},
        {"heads": (32, 1), "dims": (6, 6)},
        {"heads": (2, 1), "dims": (192, 128)},
        {"heads": (2, 1), "dims": (80, 256)},
        {"window": 1},
        {"heads": (1, 1), "dims": (128, 128), "window": 3},
        {"window": 70, "scale": 0.5},
        {"softcap": 2.0},
        {"has_sinks": True, "window": 8},
        {"dtype": torch.float16},
        pytest.param(
            {"dtype": torch.bfloat16}, marks=pytest.mark.skipif(IS_INTERPRETED, reason="numpy has no bfloat16")
        ),
    ],
    ids=str,
)
def test_the_kernel_gives_what_plain_torch_does_and_copies_no_context(case, monkeypatch):
    expected = attend(CPU, **case)
    use_only_the_kernel(monkeypatch)
    tolerance = TOLERANCE[expected.dtype]
    torch.testing.assert_close(attend(DEVICE, **case).cpu(), expected, atol=tolerance, rtol=tolerance)


@needs_triton
@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mistral", "gemma2", "gpt_oss"])
def test_a_model_on_the_kernel_has_the_logits_of_transformers(model_type, monkeypatch):
    model, prompts = tiny_model(model_type, **GENERAL[model_type]), [list(range(5, 17)), list(range(40, 28, -1))]
    expected = np.stack([reference_logits(model, prompt) for prompt in prompts])
    use_only_the_kernel(monkeypatch)
    np.testing.assert_allclose(paged_logits(GeneralRunner(model.to(DEVICE)), prompts, DEVICE), expected, atol=1e-3)


@needs_triton
@pytest.mark.parametrize("capability", [89, 90])
def test_the_kernel_compiles_within_the_shared_memory_of_an_l4(capability, tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.engines.native.runners.compile_kernel", str(capability)]
    sizes = subprocess.check_output(command, env=environment, text=True).split()
    assert len(sizes) == 5  # to decode and to prefill, for three layers, the last of which has one tile for both
    assert all(0 < int(size) <= 99 * 1024 for size in sizes)


@pytest.mark.gpu
def test_this_gpu_takes_the_kernel():
    assert has_kernel(torch.device("cuda")) == (torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.parametrize("case", [{"dims": (512, 512)}, {"heads": (33, 1)}], ids=str)
def test_heads_that_are_too_large_for_the_kernel_are_gathered(case, monkeypatch):
    expected = attend(CPU, **case)
    monkeypatch.setattr(paged_attention, "has_kernel", lambda device: True)
    monkeypatch.setattr(PagedAttention, "_kernel", None)
    assert torch.equal(attend(CPU, **case), expected)


@pytest.mark.parametrize(("capability", "cause"), [((7, 5), "compute capability 8.0"), ((9, 0), "triton")])
def test_a_gpu_without_a_working_triton_says_why(capability, cause, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setitem(sys.modules, "triton", None)
    with caplog.at_level(logging.WARNING):
        assert not has_kernel.__wrapped__(torch.device("cuda"))
    assert cause in caplog.text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("num_tokens", [1, 5])
def test_folding_the_heads_is_grouped_attention_on_a_fused_kernel(num_tokens, device):
    torch.manual_seed(0)
    query, keys, values = torch.randn(3, 6, num_tokens, 32), torch.randn(3, 2, 19, 32), torch.randn(3, 2, 19, 32)
    visible = torch.rand(3, 1, num_tokens, 19) < 0.7
    expected = torch.nn.functional.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION]):
        actual = attend_folded(*(each.to(device) for each in (query, keys, values, visible)), None)
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-4)
