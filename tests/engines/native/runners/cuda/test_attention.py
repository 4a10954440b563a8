"""The attention kernel beside its plain torch twin."""

import random

import numpy as np
import pytest
import torch

from endstop.engines.native.batch import Batch, Span
from endstop.engines.native.kv.allocator import KVLayout, LayerShape, PageAllocator
from endstop.engines.native.runners import paged_attention
from endstop.engines.native.runners.check import paged_logits
from endstop.engines.native.runners.cuda.tables import StepTables
from endstop.engines.native.runners.general import GeneralRunner
from endstop.engines.native.runners.paged_attention import GatheredAttention
from endstop.engines.native.sequence import Sequence
from tests.engines.driving import request
from tests.engines.native.runners.cuda.devices import BFLOAT16, CPU, DEVICE, NEEDS_TRITON
from tests.engines.native.test_architectures import GENERAL
from tests.tiny import reference_logits, tiny_model

pytestmark = NEEDS_TRITON

# Decoding beside whole prompts and a later chunk of one, with contexts on both sides of a tile's edge.
BOUNDS = [(0, 1), (63, 64), (0, 37), (64, 65), (100, 170), (349, 350), (5, 7)]
TOLERANCE = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


def attend(new_attention, device, heads=(4, 2), dims=(32, 32), page_size=16, dtype=torch.float32, **options):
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
    contexts = zip(batch.context_slots(page_size), BOUNDS, strict=True)
    earlier = np.concatenate([slots[:start] for slots, (start, _) in contexts])
    for part, dim in zip((pool.keys[0], pool.values[0]), dims, strict=True):
        part[:, earlier] = normal(heads[1], len(earlier), dim)

    num_rows = len(batch.positions)
    inputs = normal(heads[0], num_rows, dims[0]), *(normal(heads[1], num_rows, dim) for dim in dims)
    sinks = 3 * normal(heads[0]) if options.pop("has_sinks", False) else None
    defaults = {"window": None, "scale": None, "softcap": None, "sinks": sinks}
    return new_attention(batch, pool)(*inputs, **defaults | options).cpu(), pool.storage.cpu()


@pytest.mark.parametrize("num_programs", [1, 40], ids=["whole", "split"])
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
        {"has_sinks": True},
        {"has_sinks": True, "window": 8},
        {"dtype": torch.float16},
        pytest.param({"dtype": torch.bfloat16}, marks=BFLOAT16),
    ],
    ids=str,
)
def test_the_kernel_gives_and_stores_what_plain_torch_does(case, num_programs, monkeypatch):
    from endstop.engines.native.runners.cuda import attention

    monkeypatch.setattr(attention, "_num_programs", lambda device: num_programs)
    expected, expected_pool = attend(GatheredAttention, CPU, **case)
    actual, pool = attend(
        lambda batch, pool: attention.KernelAttention(StepTables.of(batch, pool), pool), DEVICE, **case
    )
    torch.testing.assert_close(actual, expected, atol=TOLERANCE[expected.dtype], rtol=TOLERANCE[expected.dtype])
    torch.testing.assert_close(pool, expected_pool, atol=0, rtol=0, equal_nan=True)


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mistral", "gemma2", "gpt_oss"])
def test_a_model_on_the_kernel_has_the_logits_of_transformers(model_type, monkeypatch):
    model, prompts = tiny_model(model_type, **GENERAL[model_type]), [list(range(5, 17)), list(range(40, 28, -1))]
    expected = np.stack([reference_logits(model, prompt) for prompt in prompts])
    monkeypatch.setattr(paged_attention, "has_kernel", lambda device: True)
    monkeypatch.setattr(paged_attention, "_gather", lambda *args: pytest.fail("a context was copied"))
    np.testing.assert_allclose(paged_logits(GeneralRunner(model.to(DEVICE)), prompts, DEVICE), expected, atol=1e-3)
