"""Each kernel against its twin in plain torch."""

import os
import platform
import subprocess
import sys

import numba
import numpy as np
import pytest
import torch
from torch.nn import functional

from endstop.engines.native.batch import Batch, Span
from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.attention import attend, plan_attention
from endstop.engines.native.kernels.heads import Heads
from endstop.engines.native.kernels.linear import linear, pack, unpack_rows
from endstop.engines.native.kernels.rowwise import copy_row, rms_norm, swiglu
from endstop.engines.native.kernels.thread_pool import ThreadContext, ThreadPool, parallel_for
from endstop.engines.native.kernels.wide_attention import wide_scratch
from endstop.engines.native.sequence import Sequence
from tests.engines.driving import request

THREADS = 5  # more than there may be cores, so that threads get descheduled in the middle of a phase


@pytest.fixture(scope="module")
def run():
    threads, entries = ThreadPool(THREADS), {}

    def run(kernel, *args):
        if kernel not in entries:
            entries[kernel] = numba.njit(nogil=True)(
                lambda counters, rank, args: kernel(ThreadContext(counters, rank), *args)
            )
        threads.run(entries[kernel], 100, args)

    yield run
    threads.close()


def padded(tensor, spare_rows=0):
    padding = (0, simd.padded(tensor.shape[-1]) - tensor.shape[-1], 0, spare_rows)
    return functional.pad(tensor, padding[: 2 * tensor.dim()]).contiguous().numpy()


@simd.kernel
def _add_neighbours(thread, values):
    for phase in range(1, len(values)):
        for task in parallel_for(thread, values.shape[1]):
            values[phase, task] += values[phase - 1, task] + values[phase - 1, (task + 7) % values.shape[1]]


@pytest.mark.parametrize("num_tasks", [1, 3, 50])
def test_each_task_runs_once_and_after_the_whole_phase_before_it(run, num_tasks):
    for _ in range(200):
        values = np.zeros((40, num_tasks), np.int64)
        values[0] = 1
        run(_add_neighbours, values)
        assert (values[-1] == 2**39).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16, torch.int8])
@pytest.mark.parametrize("num_rows", [1, 4, 5, 9, 16, 203])
def test_linear(run, dtype, num_rows):
    torch.manual_seed(0)
    x, weight, bias = torch.randn(num_rows, 75), torch.randn(101, 75), torch.randn(101)
    weight[7] = 0
    weight = weight if dtype == torch.int8 else weight.to(dtype)
    projection = pack(weight, bias, quantise=dtype == torch.int8)
    stored = torch.from_numpy(unpack_rows(projection, np.arange(101))[:, :75])
    half_step = weight.abs().amax(1, keepdim=True) / 253.9 if dtype == torch.int8 else 0
    assert ((stored - weight).abs() <= half_step).all()
    assert projection.weight.itemsize == dtype.itemsize
    before = torch.randn(num_rows + 1, 101)
    for accumulate in (False, True):
        y = padded(before)
        run(linear, padded(x, simd.TALL_ROWS), num_rows, projection, 0, y, accumulate)
        expected = functional.linear(x, stored, bias) + accumulate * before[:-1]
        np.testing.assert_allclose(y[:, :101], torch.cat([expected, before[-1:]]), atol=1e-4)


def test_a_value_too_large_for_float16_is_stored_as_the_largest():
    values, halves = torch.linspace(-9e4, 9e4, 64), np.zeros(64, np.float16)
    numba.njit(lambda x, y: copy_row(x, y))(values.numpy(), halves.view(np.int16))
    np.testing.assert_array_equal(halves, values.clamp(-65504, 65504).half())


def test_rms_norm(run):
    x, weight, rows = torch.randn(5, 75), torch.randn(75), np.array([4, 0, 2])
    y = padded(torch.zeros(3, 75))
    run(rms_norm, padded(x), rows, padded(weight), 75, 1e-3, y)
    np.testing.assert_allclose(y[:, :75], functional.rms_norm(x[rows], [75], weight, 1e-3), atol=1e-5)


def test_swiglu_over_the_whole_range(run):
    gate = torch.cat([torch.linspace(-120, 120, 1022), torch.tensor([-1e30, 1e30])]).view(4, 256)
    up, y = torch.randn(4, 256), np.zeros((4, 256), np.float32)
    run(swiglu, torch.cat([gate, up], dim=1).numpy(), 4, y)
    np.testing.assert_allclose(y[:, :-2], (functional.silu(gate) * up)[:, :-2], rtol=2e-6, atol=1e-20)
    assert np.isfinite(y).all()


@pytest.mark.parametrize(("group", "size", "window"), [(1, 64, 999), (3, 64, 999), (7, 10, 5), (16, 80, 33)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention(run, group, size, window, dtype):
    torch.manual_seed(0)
    bounds, pages = [(0, 37), (69, 70), (20, 23), (0, 1), (71, 150)], iter(torch.randperm(80).tolist())
    spans = [Span(Sequence(request([0] * end, 1)), start, end) for start, end in bounds]
    for span in spans:
        span.sequence.pages = [next(pages) for _ in range(-(-span.end // 4))]
    batch, heads = Batch.pack(spans, 4), Heads(2, group, size, 0.3, 0.0)
    num_rows = len(batch.positions)
    queries, kv = torch.randn(2, num_rows, group, size), torch.full((2, 2, 320, size), torch.nan, dtype=dtype)
    for slots, span in zip(batch.slots, spans, strict=True):
        kv[:, :, slots[: span.end]] = torch.randn(2, 2, span.end, size).to(dtype)

    out = np.zeros((num_rows, 2 * group * simd.padded(size)), np.float32)
    plan = plan_attention(batch, heads, THREADS, wide_scratch(THREADS, simd.padded(size)))
    pool = padded(kv).view(np.int16 if dtype == torch.float16 else np.float32)
    run(attend, padded(queries.flatten(1, 2), simd.TALL_ROWS), pool, heads, window, batch, plan, out)

    for row, (span, position) in enumerate(zip(batch.span_of_row, batch.positions, strict=True)):
        keys, values = kv[:, :, batch.slots[span, max(0, position + 1 - window) : position + 1]].float()
        expected = functional.scaled_dot_product_attention(queries[:, row], keys, values, scale=0.3)
        np.testing.assert_allclose(out[row].reshape(2, group, -1)[..., :size], expected, atol=1e-4)


@pytest.mark.skipif(platform.machine() != "x86_64" or simd.WIDTH == 16, reason="this already is the narrow build")
def test_the_kernels_are_right_at_avx2s_width_too():
    narrow = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    result = subprocess.run([sys.executable, "-m", "pytest", "-q", __file__], env=os.environ | narrow, check=False)
    assert result.returncode == 0
