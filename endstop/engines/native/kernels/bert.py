"""The layers of a BERT encoder as one compiled call, over inputs that are packed with no padding."""

from typing import Any, NamedTuple

import numba
import numpy as np

from endstop.engines.native.batch import Batch, Floats, Indices
from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.attention import AttentionPlan, attend
from endstop.engines.native.kernels.heads import Heads, rotate_and_store
from endstop.engines.native.kernels.linear import LinearScratch, Matrices, Weights, linear
from endstop.engines.native.kernels.simd import SOURCES_DIGEST, WIDTH, kernel
from endstop.engines.native.kernels.thread_pool import ThreadContext, parallel_for

MAX_PHASES_PER_LAYER = 13  # a linear kernel has up to two, and every other kernel one

# Abramowitz and Stegun's 7.1.26: erfc(z) is a polynomial in 1 / (1 + p z), times exp(-z^2), to within 1.5e-7.
_ERFC_P = 0.3275911
_ERFC_COEFFICIENTS = 1.061405429, -1.453152027, 1.421413741, -0.284496736, 0.254829592


class BertWeights(NamedTuple):
    epsilon: float
    heads: Heads
    norms: Floats  # [layers, 2, 2, hidden]: after attention and after the MLP, each a weight and a bias
    matrices: Matrices  # [layers, 6]: query, key, value, output, up and down
    weights: Weights


class BertActivations(NamedTuple):
    """The working memory, with a row for each token and a tile's worth to spare."""

    states: Floats  # holds the embeddings when the call starts, and the result when it ends
    qkv: Floats
    queries: Floats
    kv: Floats  # one layer of a KV pool, which each layer overwrites
    attended: Floats
    widened: Floats
    empty: Floats  # [rows, 0], in place of the heads' norms and rotations
    linear: LinearScratch


@kernel
def _layer_norm(thread: ThreadContext, x: Floats, num_rows: int, norm: Floats, epsilon: float) -> None:
    size = x.shape[1]
    for row in parallel_for(thread, num_rows):
        values, total, squares = x[row], simd.splat(0.0), simd.splat(0.0)
        for column in range(0, size, WIDTH):
            total = total + simd.load(values, column)
        mean = simd.splat(simd.sum_lanes(total) / size)
        for column in range(0, size, WIDTH):
            centred = simd.load(values, column) - mean
            squares = squares + centred * centred
        scale = simd.splat(1.0 / np.sqrt(simd.sum_lanes(squares) / size + epsilon))
        for column in range(0, size, WIDTH):
            normalised = (simd.load(values, column) - mean) * scale
            simd.store(values, column, normalised * simd.load(norm[0], column) + simd.load(norm[1], column))


@kernel
def _gelu(thread: ThreadContext, x: Floats, num_rows: int) -> None:
    """Applies the exact GELU in place, as max(x, 0) - |x| erfc(|x| / sqrt(2)) / 2."""
    zero, one, half = simd.splat(0.0), simd.splat(1.0), simd.splat(0.5)
    for row in parallel_for(thread, num_rows):
        for column in range(0, x.shape[1], WIDTH):
            value = simd.load(x[row], column)
            size = simd.maximum(value, zero - value)
            t, series = one / (one + size * simd.splat(_ERFC_P / np.sqrt(2))), zero
            for coefficient in _ERFC_COEFFICIENTS:
                series = (series + simd.splat(coefficient)) * t
            tail = series * simd.exp(zero - half * size * size)
            simd.store(x[row], column, simd.maximum(value, zero) - half * size * tail)


def _entry_point(sources_digest: str) -> Any:
    @numba.njit(nogil=True, cache=True, no_cfunc_wrapper=True)
    def encode(
        counters: Indices,
        rank: int,
        model: BertWeights,
        batch: Batch,
        at_ends: Batch,
        plan: AttentionPlan,
        x: BertActivations,
    ) -> int:
        """Runs one thread's part of the call.

        `at_ends` is the batch with each token at the last position of its input, from which attention sees all of it.
        """
        thread, count, heads, weights = ThreadContext(counters, rank), len(batch.positions), model.heads, model.weights
        replace, add = np.bool_(False), np.bool_(True)  # numba would compile `linear` once for each literal
        for layer in range(len(model.matrices)):
            matrices = model.matrices[layer]
            linear(thread, x.states, count, weights, matrices[0:3], x.linear, x.qkv, replace)
            rotate_and_store(thread, x.qkv, x.empty, heads, batch, x.empty, x.empty, x.queries, x.kv, plan.page_size)
            attend(thread, x.queries, x.kv, heads, count, at_ends, plan, x.attended)
            linear(thread, x.attended, count, weights, matrices[3:4], x.linear, x.states, add)
            _layer_norm(thread, x.states, count, model.norms[layer, 0], model.epsilon)
            linear(thread, x.states, count, weights, matrices[4:5], x.linear, x.widened, replace)
            _gelu(thread, x.widened, count)
            linear(thread, x.widened, count, weights, matrices[5:6], x.linear, x.states, add)
            _layer_norm(thread, x.states, count, model.norms[layer, 1], model.epsilon)
        return len(sources_digest)

    return encode


encode = _entry_point(SOURCES_DIGEST)
