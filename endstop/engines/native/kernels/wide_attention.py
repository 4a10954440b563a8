"""Attention for prefill, which takes `WIDTH` queries at once, one in each lane, so that no sum ever crosses lanes.

Keys and values are read in blocks, with an online softmax as in FlashAttention, so the scratch stays in the L1 cache.
"""

from typing import NamedTuple

import numpy as np

from endstop.engines.native.batch import Batch, Floats, Indices
from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.heads import Heads, QueryTile
from endstop.engines.native.kernels.rowwise import copy_row
from endstop.engines.native.kernels.simd import TALL_ROWS, WIDTH, Stored, Vector, aligned_zeros, kernel

_BLOCK = 4 * TALL_ROWS
_MASK_PENALTY = 1e30  # taken off a score for each position by which its key lies outside the query's window


class WideScratch(NamedTuple):
    """The working memory of `attend_wide`. Each array has a leading axis of threads, before the shape given here."""

    positions: Floats  # [WIDTH]
    queries: Floats  # [dim, WIDTH]
    block: Floats  # [keys and a spare, dim]: the keys, and then the values
    scores: Floats  # [keys, WIDTH]
    sums: Floats  # [dim and a tile to spare, WIDTH]


def wide_scratch(num_threads: int, dim: int) -> WideScratch:
    shapes = [(WIDTH,), (dim, WIDTH), (_BLOCK + 1, dim), (_BLOCK, WIDTH), (dim + TALL_ROWS, WIDTH)]
    return WideScratch(*(aligned_zeros((num_threads, *shape)) for shape in shapes))


@kernel
def _gather(pool: Stored, slots: Indices, start: int, count: int, block: Floats) -> None:
    """Copies the keys or values of `count` positions from the pool to `block`, and prefetches the next block's."""
    for index in range(count):
        upcoming = slots[min(start + index + _BLOCK, len(slots) - 1)]
        for column in range(0, pool.shape[1], WIDTH):
            simd.prefetch(pool, upcoming * pool.shape[1] + column)
        copy_row(pool[slots[start + index]], block[index])


@kernel
def _score(keys: Floats, count: int, queries: Floats, scores: Floats) -> None:
    dim = len(queries)
    for row in range(0, count, TALL_ROWS):
        tile = simd.tall_tile()
        for column in range(dim):
            tile = simd.add_scaled(tile, keys, row * dim + column, dim, simd.load(queries, column * WIDTH))
        for index in range(TALL_ROWS):
            simd.store(scores, (row + index) * WIDTH, tile[index])


@kernel
def _add_values(values: Floats, count: int, weights: Floats, decay: Vector, sums: Floats) -> None:
    """Scales the running `sums` by `decay`, and adds a block's weighted values to them."""
    dim = values.shape[1]
    for column in range(0, dim, TALL_ROWS):
        tile = simd.tall_tile()
        for row in range(count):
            tile = simd.add_scaled(tile, values, row * dim + column, 1, simd.load(weights, row * WIDTH))
        for index in range(TALL_ROWS):
            offset = (column + index) * WIDTH
            simd.store(sums, offset, simd.load(sums, offset) * decay + tile[index])


@kernel
def _attend_blocks(
    scratch: WideScratch, rank: int, keys: Stored, values: Stored, slots: Indices, start: int, window: int
) -> None:
    """Computes attention over the positions from `start` on, a block at a time.

    It reads the scratch's scaled `queries` and their `positions`, and leaves the result in the scratch's `sums`.
    """
    queries, block, scores, sums = scratch.queries[rank], scratch.block[rank], scratch.scores[rank], scratch.sums[rank]
    latest = simd.load(scratch.positions[rank], 0)
    earliest, zero = latest - simd.splat(window - 1), simd.splat(0.0)
    peak, total = simd.splat(-np.inf), zero
    for offset in range(0, sums.size, WIDTH):
        simd.store(sums, offset, zero)

    for first in range(start, len(slots), _BLOCK):
        count = min(_BLOCK, len(slots) - first)
        _gather(keys, slots, first, count, block)
        _score(block, count, queries, scores)
        old_peak = peak
        for row in range(count):
            position = simd.splat(first + row)
            distance = simd.maximum(simd.maximum(position - latest, earliest - position), zero)
            score = simd.load(scores, row * WIDTH) - distance * simd.splat(_MASK_PENALTY)
            simd.store(scores, row * WIDTH, score)
            peak = simd.maximum(peak, score)
        decay = simd.exp(old_peak - peak)
        total = total * decay
        for row in range(count):
            weight = simd.exp(simd.load(scores, row * WIDTH) - peak)
            simd.store(scores, row * WIDTH, weight)
            total = total + weight
        _gather(values, slots, first, count, block)
        _add_values(block, count, scores, decay, sums)

    for offset in range(0, sums.size, WIDTH):
        simd.store(sums, offset, simd.load(sums, offset) / total)


@kernel
def attend_wide(scratch: WideScratch, rank: int, task: QueryTile, heads: Heads, batch: Batch, out: Floats) -> None:
    """Computes attention for one tile of up to `WIDTH` queries, into their rows of `out`."""
    queries, first, end, keys, values, window, out_column = task
    dim, lanes, sums = keys.shape[1], scratch.queries[rank], scratch.sums[rank]
    for lane in range(WIDTH):
        query = min(first + lane, end - 1)
        scratch.positions[rank, lane] = batch.positions[query // heads.group]
        for column in range(dim):
            lanes[column, lane] = queries[query, column] * np.float32(heads.scale)
    slots = batch.slots[batch.span_of_row[first // heads.group]][: batch.positions[(end - 1) // heads.group] + 1]
    _attend_blocks(
        scratch, rank, keys, values, slots, max(0, batch.positions[first // heads.group] + 1 - window), window
    )
    for query in range(first, end):
        row, head = divmod(query, heads.group)
        target = out[row][out_column + head * dim :]
        for column in range(dim):
            target[column] = sums[column, query - first]
