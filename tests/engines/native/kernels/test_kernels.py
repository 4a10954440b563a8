"""Each kernel against its twin in plain torch."""

import os
import platform
import subprocess
import sys
from itertools import pairwise

import gguf
import numba
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as WeightType
from torch.nn import functional

from endstop.engines.native.batch import Batch, Span
from endstop.engines.native.kernels import registers, simd
from endstop.engines.native.kernels.attention import attend, plan_attention
from endstop.engines.native.kernels.heads import Heads, rotate_and_store
from endstop.engines.native.kernels.linear import MATRIX, Weights, gated_linear, linear, linear_scratch
from endstop.engines.native.kernels.packing import FLOAT_TYPES, QUANTISED_TYPES, pack, unpack
from endstop.engines.native.kernels.rowwise import copy_row, rms_norm
from endstop.engines.native.kernels.thread_pool import ThreadContext, ThreadPool, parallel_for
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


def random_rows(weight_type, num_rows, depth):
    """Any bytes are a block, so long as its float16 fields are numbers. Random ones reach every bit and extreme."""
    rng = np.random.default_rng(0)
    if weight_type in FLOAT_TYPES:
        return gguf.quantize(rng.standard_normal((num_rows, depth), np.float32), weight_type).view(np.uint8)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[weight_type]
    blocks = rng.integers(256, size=(num_rows, depth // block_size, block_bytes), dtype=np.uint8)
    blocks[0], blocks[1], blocks[2] = 255, 128, 127
    has_minimum = weight_type.name in ("Q4_1", "Q5_1", "Q4_K", "Q5_K")
    halves = blocks[..., -2:] if weight_type == WeightType.Q6_K else blocks[..., : 4 if has_minimum else 2]
    halves[:] = (rng.standard_normal(halves[..., ::2].shape) * 1e-3).astype(np.float16).view(np.uint8)
    return blocks.reshape(num_rows, -1)


def layers_of(*layers):
    """Returns the `Weights` and the matrices of (rows, type, bias, scale) layers, whose outputs lie side by side."""
    matrices, packed, column = [], [], 0
    for rows, weight_type, _, scale in layers:
        panels, depth = pack(rows, weight_type), gguf.dequantize(rows[:1], weight_type).shape[1]
        matrices.append(
            (weight_type, sum(map(len, packed)), *panels.shape, depth, column, len(matrices), column, scale)
        )
        packed.append(panels.ravel())
        column += len(rows)
    return Weights.of(np.concatenate(packed), np.concatenate([each[2] for each in layers])), np.array(matrices, MATRIX)


def rounded_to_int8(x):
    groups = x.unflatten(1, (-1, 32))
    peaks = groups.abs().amax(2, keepdim=True)
    return ((groups * (torch.tensor(127.0) / (peaks + 1e-30))).round() * peaks / 127).flatten(1)


@pytest.mark.parametrize("weight_type", [*FLOAT_TYPES, *QUANTISED_TYPES], ids=lambda each: each.name)
def test_linear(run, weight_type):
    if weight_type == WeightType.F16 and not simd.HAS_FLOAT16:
        pytest.skip("this CPU gets float16 weights as float32")
    torch.manual_seed(0)
    x, bias, before = torch.randn(203, 512), torch.randn(96), torch.randn(204, 128)
    x[0], x[1], x[2, :32] = 1, -1, 0  # the largest sums, and an empty group
    rows, other = random_rows(weight_type, 96, 512), random_rows(WeightType.F32, 32, 512)
    np.testing.assert_array_equal(unpack(pack(rows, weight_type), weight_type, np.arange(96)[::-1]), rows[::-1])
    weights, matrices = layers_of((rows, weight_type, bias, 0.5), (other, WeightType.F32, torch.zeros(32), 1))
    inputs = x if weight_type in FLOAT_TYPES else rounded_to_int8(x)
    own = functional.linear(inputs, torch.from_numpy(gguf.dequantize(rows, weight_type)), bias) * 0.5
    expected = torch.cat([own, x @ torch.from_numpy(other.view(np.float32)).T], dim=1)

    def product(start, end, accumulate=False):
        y, scratch = before.numpy().copy(), linear_scratch(THREADS, 203, 512)
        run(linear, padded(x[start:end], simd.TALL_ROWS), end - start, weights, matrices, scratch, y, accumulate)
        np.testing.assert_array_equal(y[end - start :], before[end - start :])
        return y[: end - start]

    whole = product(0, 203)
    np.testing.assert_allclose(whole, expected, atol=2e-4, rtol=1e-5)
    np.testing.assert_allclose(product(0, 203, accumulate=True), expected + before[:203], atol=2e-4, rtol=1e-5)
    for start, end in [(7, 8), (0, 4), (100, 105), (1, 50)]:
        np.testing.assert_array_equal(product(start, end), whole[start:end])


@pytest.mark.parametrize("is_gelu", [False, True])
def test_a_gated_linear_over_the_whole_range(run, is_gelu):
    gate = torch.cat([torch.linspace(-120, 120, 1022), torch.tensor([-1e10, 1e10])]).view(4, 256)
    up, y, identity = torch.randn(256), np.zeros((4, 256), np.float32), np.eye(256, dtype=np.float32)
    layers = [(identity, torch.zeros(256)), (0 * identity, up)]
    weights, matrices = layers_of(*((rows.view(np.uint8), WeightType.F32, bias, 1) for rows, bias in layers))
    run(gated_linear, padded(gate, simd.TALL_ROWS), 4, weights, matrices, linear_scratch(THREADS, 4, 256), y, is_gelu)
    activated = functional.gelu(gate.double(), approximate="tanh") if is_gelu else functional.silu(gate)
    np.testing.assert_allclose(y, activated * up, rtol=2e-5 if is_gelu else 2e-6, atol=1e-13)


def test_a_value_too_large_for_float16_is_stored_as_the_largest():
    values, halves = torch.linspace(-9e4, 9e4, 64), np.zeros(64, np.float16)
    numba.njit(lambda x, y: copy_row(x, y))(values.numpy(), halves.view(np.int16))
    np.testing.assert_array_equal(halves, values.clamp(-65504, 65504).half())


def test_rms_norm(run):
    x, weight, y = torch.randn(3, 75), torch.randn(75), padded(torch.zeros(3, 75))
    run(rms_norm, padded(x), 3, padded(weight), 75, 1e-3, y)
    np.testing.assert_allclose(y[:, :75], functional.rms_norm(x, [75], weight, 1e-3), atol=1e-5)


@pytest.mark.parametrize(("group", "size", "window"), [(1, 64, 999), (3, 64, 999), (7, 10, 5), (16, 80, 33)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_attention_gives_the_same_bits_however_a_sequence_is_cut_and_paged(run, group, size, window, dtype):
    torch.manual_seed(0)
    heads, dim, length = Heads(2, group, size, 0.3, 0.0), simd.padded(size), 150
    qkv, no_norms = torch.randn(length, 2 * group + 4, size), np.zeros((2, 0), np.float32)

    def attended(cuts, page_size):
        sequence, out = Sequence(request([0] * length, 1)), np.zeros((length, 2 * group * size), np.float32)
        pages = torch.randperm(400 // page_size).tolist()
        kv = torch.full((2, 2, 400, dim), torch.nan, dtype=dtype).numpy()
        kv = kv.view(np.int16 if dtype == torch.float16 else np.float32)
        for start, end in pairwise([0, *cuts, length]):
            sequence.pages = pages[: -(-end // page_size)]
            batch, angles = Batch.pack([Span(sequence, start, end)], page_size), np.zeros((end - start, 0), np.float32)
            rows = padded(qkv[start:end]).reshape(end - start, -1)
            queries = np.zeros((2, (end - start + simd.TALL_ROWS) * group, dim), np.float32)
            run(rotate_and_store, rows, no_norms, heads, batch, angles, angles, queries, kv, page_size)
            plan = plan_attention(batch, heads, page_size, kv.dtype, THREADS)
            run(attend, queries, kv, heads, window, batch, plan, out[start:end])
        return out

    queries, keys, values = qkv.transpose(0, 1).split([2 * group, 2, 2])
    distances = torch.arange(length)[:, None] - torch.arange(length)
    mask, stored = (distances >= 0) & (distances < window), [each.to(dtype).float() for each in (keys, values)]
    expected = functional.scaled_dot_product_attention(queries, *stored, mask, scale=0.3, enable_gqa=True)
    whole = attended([], 16)
    np.testing.assert_allclose(whole, expected.transpose(0, 1).flatten(1), atol=1e-4)
    for cuts, page_size in [([1, 37, 38, 41, 69, 70], 16), (range(1, length), 48), ([20, 23], 4), ([99], 1)]:
        np.testing.assert_array_equal(attended(cuts, page_size), whole)


@pytest.mark.skipif(platform.machine() != "x86_64" or registers.LANES < 16, reason="this already is a narrow build")
def test_the_kernels_are_right_with_avx2_too():
    narrow = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx,+avx2,+fma,+f16c"}
    result = subprocess.run([sys.executable, "-m", "pytest", "-q", __file__], env=os.environ | narrow, check=False)
    assert result.returncode == 0
