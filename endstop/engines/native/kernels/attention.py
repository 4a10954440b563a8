"""Causal attention that reads the KV pool in place.

A layer's keys and values are each [kv heads, slots, dim], with the head size padded to `dim`, a multiple of `WIDTH`.
Within a page the keys are transposed, to [dim, page size], so that a vector holds one feature of many positions.
Queries are [kv heads, rows * group, dim]: all those that read one kv head lie together, token by token, so a tile of
them shares each key and value that it loads.

Every sum runs in an order that depends on positions alone. So a token gets the same bits in prefill as in decoding,
wherever its prompt was cut into chunks. Rounding the result to int8 would magnify any difference.
"""

from itertools import pairwise
from typing import Any, NamedTuple

import numpy as np

from endstop.engines.native.batch import Batch, Floats, Indices
from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.heads import Heads
from endstop.engines.native.kernels.simd import SHORT_ROWS, TALL_ROWS, WIDTH, Stored, Tile, aligned_zeros, kernel
from endstop.engines.native.kernels.thread_pool import ThreadContext, parallel_for

_HALF = WIDTH // 2


class AttentionPlan(NamedTuple):
    """The query tiles that every layer's attention uses in one step, and each thread's scratch memory."""

    tile_starts: Indices  # [tiles + 1], in queries of one kv head. No tile crosses from one span to the next.
    slots: Indices  # [spans, positions]
    page_size: int
    scores: Floats  # [threads, TALL_ROWS, positions]
    sums: Floats  # [threads, TALL_ROWS, dim]
    totals: Floats  # [threads, TALL_ROWS]: each softmax's denominator
    keys: Stored  # [threads, dim, WIDTH]


def plan_attention(batch: Batch, heads: Heads, page_size: int, kv_dtype: Any, num_threads: int) -> AttentionPlan:
    starts: list[int] = []
    for start, end in pairwise(batch.span_starts.tolist()):
        starts += range(start * heads.group, end * heads.group, TALL_ROWS)
    dim, slots = simd.padded(heads.size), batch.context_slots(page_size)
    # An odd number of vectors, so that the rows of scores fall in different sets of the cache.
    num_positions = simd.padded(slots.shape[1], 2 * WIDTH) + WIDTH
    return AttentionPlan(
        tile_starts=np.array([*starts, len(batch.positions) * heads.group], np.int64),
        slots=slots,
        page_size=page_size,
        scores=aligned_zeros((num_threads, TALL_ROWS, num_positions)),
        sums=aligned_zeros((num_threads, TALL_ROWS, dim)),
        totals=aligned_zeros((num_threads, WIDTH)),
        keys=aligned_zeros((num_threads, dim, WIDTH), kv_dtype),
    )


@kernel
def _key_offset(slots: Indices, position: int, page_size: int, dim: int) -> int:
    """Returns where a position's first feature is among a head's keys. Past the last slot, it gives any valid one."""
    slot = slots[position if position < len(slots) else 0]
    return int(slot * dim - slot % page_size * (dim - 1))


@kernel
def _score(
    zeros: Tile, queries: Floats, kv: Stored, head: int, slots: Indices, start: int, plan: AttentionPlan, rank: int
) -> None:
    """Sets the thread's scores to a tile of queries' products with the keys of the positions from `start` on."""
    keys, values, scores = kv[0, head], kv[1, head], plan.scores[rank]
    dim, page_size = keys.shape[1], plan.page_size
    for position in range(start, len(slots), WIDTH):
        sums = zeros
        if page_size % _HALF == 0:
            first = _key_offset(slots, position, page_size, dim)
            second = _key_offset(slots, position + _HALF, page_size, dim)
            for feature in range(dim):
                if len(zeros) <= SHORT_ROWS:  # a decoding step, which finds nothing in the caches
                    half = position + feature % 2 * _HALF
                    simd.prefetch(values, slots[min(half, len(slots) - 1)] * dim + feature // 2 * WIDTH)
                    simd.prefetch(keys, slots[min(half + WIDTH, len(slots) - 1)] * dim + feature // 2 * WIDTH)
                step = feature * page_size
                sums = simd.add_scaled(sums, queries, feature, dim, simd.load_halves(keys, first + step, second + step))
        else:  # half a vector would cross from one page to another
            gathered = plan.keys[rank]
            for lane in range(WIDTH):
                row, column = divmod(_key_offset(slots, position + lane, page_size, dim), dim)
                for feature in range(dim):
                    gathered[feature, lane] = keys[row, column + feature * page_size]
            for feature in range(dim):
                sums = simd.add_scaled(sums, queries, feature, dim, simd.load(gathered, feature * WIDTH))
        for index in range(len(sums)):
            simd.store(scores[index], position, sums[index])


@kernel
def _exponentiate(scores: Floats, start: int, first_seen: int, end_seen: int, end: int, scale: float) -> float:
    """Replaces scores[start:end] with their softmax's numerators, and returns its denominator.

    The positions outside `first_seen:end_seen` get zeros.
    """
    for position in range(start, first_seen):
        scores[position] = -np.inf
    for position in range(end_seen, -(-end // WIDTH) * WIDTH):
        scores[position] = -np.inf
    peaks = simd.splat(-np.inf)
    for position in range(start, end, WIDTH):
        peaks = simd.maximum(peaks, simd.load(scores, position))
    peak, total = simd.splat(simd.max_lanes(peaks)), simd.splat(0.0)
    for position in range(start, end, WIDTH):
        weights = simd.exp((simd.load(scores, position) - peak) * simd.splat(scale))
        simd.store(scores, position, weights)
        total = total + weights
    return float(simd.sum_lanes(total))


@kernel
def _add_values(zeros: Tile, values: Stored, slots: Indices, start: int, weights: Floats, out: Floats) -> None:
    """Sets each row of `out` to the sum of the values from position `start` on, under that row's weights."""
    dim, stride = values.shape[1], weights.shape[1]
    for column in range(0, dim, WIDTH):
        sums = zeros
        for position in range(np.uint64(start), np.uint64(len(slots))):
            sums = simd.add_scaled(sums, weights, position, stride, simd.load(values, slots[position] * dim + column))
        for index in range(len(sums)):
            simd.store(out[index], column, sums[index])


@kernel
def attend(
    thread: ThreadContext,
    queries: Floats,
    kv: Stored,
    heads: Heads,
    window: int,
    batch: Batch,
    plan: AttentionPlan,
    out: Floats,
) -> None:
    """Computes one layer's attention into `out`, whose rows have the query heads side by side, with no padding.

    A token sees the last `window` positions, its own among them.
    """
    rank, num_tiles = thread.rank, len(plan.tile_starts) - 1
    scores, sums, totals = plan.scores[rank], plan.sums[rank], plan.totals[rank]
    for task in parallel_for(thread, heads.num_kv_heads * num_tiles):
        head, tile = divmod(task, num_tiles)
        first, count = plan.tile_starts[tile], plan.tile_starts[tile + 1] - plan.tile_starts[tile]
        earliest = max(0, batch.positions[first // heads.group] + 1 - window)
        start, end = earliest - earliest % WIDTH, batch.positions[(first + count - 1) // heads.group] + 1
        slots = plan.slots[batch.span_of_row[first // heads.group]][:end]

        work = queries[head, first], kv, head, slots, start, plan, rank
        if count > SHORT_ROWS:
            _score(simd.tall_tile(), *work)
        elif count > 1:
            _score(simd.short_tile(), *work)
        else:
            _score(simd.single_tile(), *work)

        for index in range(count):
            seen = batch.positions[(first + index) // heads.group] + 1
            totals[index] = _exponentiate(scores[index], start, max(0, seen - window), seen, end, heads.scale)

        if count > SHORT_ROWS:
            _add_values(simd.tall_tile(), kv[1, head], slots, earliest, scores, sums)
        elif count > 1:
            _add_values(simd.short_tile(), kv[1, head], slots, earliest, scores, sums)
        else:
            _add_values(simd.single_tile(), kv[1, head], slots, earliest, scores, sums)

        for index in range(count):
            row, member = divmod(first + index, heads.group)
            target, inverse = out[row][(head * heads.group + member) * heads.size :], np.float32(1.0) / totals[index]
            for column in range(heads.size):
                target[column] = sums[index, column] * inverse
