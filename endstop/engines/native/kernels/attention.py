"""Causal attention that reads the KV pool in place.

A layer's keys and values are each [kv heads, slots, dim], with the head size padded to `dim`, a multiple of `WIDTH`.
Queries are [kv heads, rows * group, dim]: all those that read one kv head lie together, token by token, so a tile of
them shares each key and value that it loads.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from endstop.engines.native.batch import Batch, Floats, Indices
from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.rowwise import copy_row, normalise_row
from endstop.engines.native.kernels.simd import SHORT_ROWS, TALL_ROWS, WIDTH, Stored, Tile, kernel
from endstop.engines.native.kernels.team import Member, share
from endstop.engines.native.kernels.wide_attention import WideScratch, attend_wide

_PREFETCH_POSITIONS = 8
_LONGEST_NARROW_SPAN = 16  # in tokens. A draft stays within it, so that it is rounded just as single tokens are.


class Heads(NamedTuple):
    num_kv_heads: int
    group: int  # query heads for each kv head
    size: int  # before padding
    scale: float
    norm_epsilon: float


class AttentionPlan(NamedTuple):
    """What every layer's attention needs in one step."""

    cos: Floats  # [rows, size / 2]
    sin: Floats
    tile_starts: Indices  # [tiles + 1], in queries of one kv head. No tile crosses from one span to the next.
    scores: Floats  # [threads, TALL_ROWS, positions]: scratch
    wide: WideScratch


class _Task(NamedTuple):
    """One tile of the queries that read one kv head."""

    queries: Floats
    first: int
    end: int
    keys: Stored
    values: Stored
    window: int
    out_column: int


def plan_attention(
    batch: Batch, heads: Heads, frequencies: Floats, amplitude: float, wide: WideScratch
) -> AttentionPlan:
    angles = batch.positions[:, None].astype(np.float32) * frequencies
    starts: list[int] = []
    for start, end in pairwise(batch.span_starts.tolist()):
        tile_size = WIDTH if end - start > _LONGEST_NARROW_SPAN else TALL_ROWS
        starts += range(start * heads.group, end * heads.group, tile_size)
    return AttentionPlan(
        cos=np.cos(angles) * np.float32(amplitude),
        sin=np.sin(angles) * np.float32(amplitude),
        tile_starts=np.array([*starts, len(angles) * heads.group], np.int64),
        scores=np.zeros((len(wide.sums), TALL_ROWS, simd.padded(batch.slots.shape[1])), np.float32),
        wide=wide,
    )


@kernel
def _rotate(head: Floats, norm: Floats, heads: Heads, cos: Floats, sin: Floats) -> None:
    if len(norm):
        normalise_row(head, norm, heads.size, heads.norm_epsilon, head)
    second_half = head[len(cos) :]
    for index in range(len(cos)):
        first, second = head[index], second_half[index]
        head[index] = first * cos[index] - second * sin[index]
        second_half[index] = second * cos[index] + first * sin[index]


@kernel
def rotate_and_store(
    member: Member,
    qkv: Floats,
    head_norms: Floats,
    heads: Heads,
    batch: Batch,
    plan: AttentionPlan,
    queries: Floats,
    kv: Stored,
) -> None:
    """Splits rows of projected, padded heads (queries, keys, values) into `queries` and the layer's pool `kv`.

    `head_norms` is the query and the key norm's weights, [2, dim], or [2, 0] for a model that has none.
    """
    dim = queries.shape[2]
    num_query_heads = heads.num_kv_heads * heads.group
    for row in share(member, len(batch.positions)):
        projected, cos, sin = qkv[row], plan.cos[row], plan.sin[row]
        slot = batch.slots[batch.span_of_row[row], batch.positions[row]]
        for head in range(num_query_heads):
            query = projected[head * dim :]
            _rotate(query, head_norms[0], heads, cos, sin)
            copy_row(query, queries[head // heads.group, row * heads.group + head % heads.group])
        for head in range(heads.num_kv_heads):
            key = projected[(num_query_heads + head) * dim :]
            _rotate(key, head_norms[1], heads, cos, sin)
            copy_row(key, kv[0, head, slot])
            copy_row(key[heads.num_kv_heads * dim :], kv[1, head, slot])


@kernel
def _softmax(scores: Floats, start: int, end: int, length: int, scale: float) -> None:
    """Turns scores[start:end] into weights, and the rest of scores[:length] into zeros."""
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
def _attend_narrow(zeros: Tile, scores: Floats, task: _Task, heads: Heads, batch: Batch, out: Floats) -> None:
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
def _attend_in_lanes(scratch: WideScratch, rank: int, task: _Task, heads: Heads, batch: Batch, out: Floats) -> None:
    queries, first, end, keys, values, window, out_column = task
    dim, lanes, sums = keys.shape[1], scratch.queries[rank], scratch.sums[rank]
    for lane in range(WIDTH):
        query = min(first + lane, end - 1)
        scratch.positions[rank, lane] = batch.positions[query // heads.group]
        for column in range(dim):
            lanes[column, lane] = queries[query, column] * np.float32(heads.scale)
    slots = batch.slots[batch.span_of_row[first // heads.group]][: batch.positions[(end - 1) // heads.group] + 1]
    attend_wide(scratch, rank, keys, values, slots, max(0, batch.positions[first // heads.group] + 1 - window), window)
    for query in range(first, end):
        row, head = divmod(query, heads.group)
        target = out[row][out_column + head * dim :]
        for column in range(dim):
            target[column] = sums[column, query - first]


@kernel
def attend(
    member: Member,
    queries: Floats,
    kv: Stored,
    heads: Heads,
    window: int,
    batch: Batch,
    plan: AttentionPlan,
    out: Floats,
) -> None:
    """Fills `out`, [rows, query heads * dim]. A token sees the last `window` positions, its own among them."""
    num_tiles = len(plan.tile_starts) - 1
    scores = plan.scores[member.rank]
    for task in share(member, heads.num_kv_heads * num_tiles):
        head, tile = divmod(task, num_tiles)
        first, end = plan.tile_starts[tile], plan.tile_starts[tile + 1]
        column = head * heads.group * queries.shape[2]
        work = _Task(queries[head], first, end, kv[0, head], kv[1, head], window, column), heads, batch, out
        if end - first > TALL_ROWS:
            _attend_in_lanes(plan.wide, member.rank, *work)
        elif end - first > SHORT_ROWS:
            _attend_narrow(simd.tall_tile(), scores, *work)
        else:
            _attend_narrow(simd.short_tile(), scores, *work)
