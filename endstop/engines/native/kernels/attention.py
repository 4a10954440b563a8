"""Causal attention that reads the KV pool in place.

A layer's keys and values are each [kv heads, slots, dim], with the head size padded to `dim`, a multiple of `WIDTH`.
Queries are [kv heads, rows * group, dim]: all those that read one kv head lie together, token by token, so a tile of
them shares each key and value that it loads.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from endstop.engines.native.batch import SHORT_SPAN, Batch, Floats, Indices
from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.heads import Heads, QueryTile
from endstop.engines.native.kernels.simd import SHORT_ROWS, TALL_ROWS, WIDTH, Stored, Tile, kernel
from endstop.engines.native.kernels.thread_pool import ThreadContext, parallel_for
from endstop.engines.native.kernels.wide_attention import WideScratch, attend_wide

_PREFETCH_POSITIONS = 8


class AttentionPlan(NamedTuple):
    """The query tiles and the scratch memory that every layer's attention uses in one step."""

    tile_starts: Indices  # [tiles + 1], in queries of one kv head. No tile crosses from one span to the next.
    scores: Floats  # [threads, TALL_ROWS, positions]: scratch
    wide: WideScratch


def plan_attention(batch: Batch, heads: Heads, threads: int, wide: WideScratch) -> AttentionPlan:
    """Cuts the batch's queries into tiles: `WIDTH` to a tile in a long span, and `TALL_ROWS` in a short one."""
    starts: list[int] = []
    for start, end in pairwise(batch.span_starts.tolist()):
        tile_size = WIDTH if end - start > SHORT_SPAN else TALL_ROWS
        starts += range(start * heads.group, end * heads.group, tile_size)
    return AttentionPlan(
        tile_starts=np.array([*starts, len(batch.positions) * heads.group], np.int64),
        scores=np.zeros((threads, TALL_ROWS, simd.padded(batch.slots.shape[1])), np.float32),
        wide=wide,
    )


@kernel
def _softmax(scores: Floats, start: int, end: int, length: int, scale: float) -> None:
    """Replaces scores[start:end] with their scaled softmax, and the rest of scores[:length] with zeros."""
    for index in range(start):
        scores[index] = -np.inf
    for index in range(end, -(-length // WIDTH) * WIDTH):
        scores[index] = -np.inf
    peaks = simd.splat(-np.inf)
    for index in range(0, length, WIDTH):
        peaks = simd.maximum(peaks, simd.load(scores, index))
    peak, total = simd.splat(simd.max_lanes(peaks)), simd.splat(0.0)
    for index in range(0, length, WIDTH):
        weights = simd.exp((simd.load(scores, index) - peak) * simd.splat(scale))
        simd.store(scores, index, weights)
        total = total + weights
    scaling = simd.splat(1.0 / simd.sum_lanes(total))
    for index in range(0, length, WIDTH):
        simd.store(scores, index, simd.load(scores, index) * scaling)


@kernel
def _attend_narrow(zeros: Tile, scores: Floats, task: QueryTile, heads: Heads, batch: Batch, out: Floats) -> None:
    """Computes attention for a few queries, as in decoding, with a vector's lanes along the head dimension.

    `zeros` is an empty tile with at least as many rows as there are queries.
    """
    queries, first, end, keys, values, window, out_column = task
    dim, stride = keys.shape[1], scores.shape[1]
    earliest = max(0, batch.positions[first // heads.group] + 1 - window)
    length = batch.positions[(end - 1) // heads.group] + 1 - earliest
    slots = batch.slots[batch.span_of_row[first // heads.group]][earliest:]

    for index in range(length):
        sums = zeros
        key, upcoming = slots[index] * dim, slots[min(index + _PREFETCH_POSITIONS, length - 1)] * dim
        for column in range(0, dim, WIDTH):
            simd.prefetch(keys, upcoming + column)
            simd.prefetch(values, key + column)
            sums = simd.add_products(sums, queries, first * dim + column, dim, simd.load(keys, key + column))
        simd.store_row_sums(sums, scores, index, stride)

    for query in range(first, end):
        visible = batch.positions[query // heads.group] + 1 - earliest
        _softmax(scores[query - first], max(0, visible - window), visible, length, heads.scale)

    for column in range(0, dim, WIDTH):
        sums = zeros
        for index in range(length):
            sums = simd.add_scaled(sums, scores, index, stride, simd.load(values, slots[index] * dim + column))
        for query in range(first, end):
            row, head = divmod(query, heads.group)
            simd.store(out[row], out_column + head * dim + column, sums[query - first])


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
    """Computes one layer's attention into `out`, which is [rows, query heads * dim].

    A token sees the last `window` positions, its own among them.
    """
    num_tiles = len(plan.tile_starts) - 1
    scores = plan.scores[thread.rank]
    for task in parallel_for(thread, heads.num_kv_heads * num_tiles):
        head, tile = divmod(task, num_tiles)
        first, end = plan.tile_starts[tile], plan.tile_starts[tile + 1]
        column = head * heads.group * queries.shape[2]
        work = QueryTile(queries[head], first, end, kv[0, head], kv[1, head], window, column), heads, batch, out
        if end - first > TALL_ROWS:
            attend_wide(plan.wide, thread.rank, *work)
        elif end - first > SHORT_ROWS:
            _attend_narrow(simd.tall_tile(), scores, *work)
        else:
            _attend_narrow(simd.short_tile(), scores, *work)
