"""Causal attention that reads the KV pool in place.

A layer's keys and values are each [kv heads, slots, dim], with the head size padded to `dim`, a multiple of `WIDTH`.
Queries are [kv heads, rows * group, dim]: all those that read one kv head lie together, token by token, so a tile of
them shares each key and value that it loads.
"""

from typing import NamedTuple

import numpy as np

from endstop.engines.native.batch import Batch, Floats, Indices
from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.rowwise import normalise_row
from endstop.engines.native.kernels.simd import SHORT_ROWS, TALL_ROWS, WIDTH, Tile, kernel
from endstop.engines.native.kernels.team import Member, share

_PREFETCH_POSITIONS = 8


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


def plan_attention(batch: Batch, heads: Heads, frequencies: Floats, amplitude: float, threads: int) -> AttentionPlan:
    angles = batch.positions[:, None].astype(np.float32) * frequencies
    bounds = (batch.span_starts * heads.group).tolist()
    starts = [start for span in range(len(bounds) - 1) for start in range(bounds[span], bounds[span + 1], TALL_ROWS)]
    return AttentionPlan(
        cos=np.cos(angles) * np.float32(amplitude),
        sin=np.sin(angles) * np.float32(amplitude),
        tile_starts=np.array([*starts, bounds[-1]], np.int64),
        scores=np.zeros((threads, TALL_ROWS, simd.padded(batch.slots.shape[1])), np.float32),
    )


@kernel
def _rotate_head(head: Floats, norm: Floats, heads: Heads, cos: Floats, sin: Floats, out: Floats) -> None:
    for column in range(0, len(out), WIDTH):
        simd.store(out, column, simd.load(head, column))
    if len(norm):
        normalise_row(out, norm, heads.size, heads.norm_epsilon, out)
    second_half = out[len(cos) :]
    for index in range(len(cos)):
        first, second = out[index], second_half[index]
        out[index] = first * cos[index] - second * sin[index]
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
    kv: Floats,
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
            query = queries[head // heads.group, row * heads.group + head % heads.group]
            _rotate_head(projected[head * dim :], head_norms[0], heads, cos, sin, query)
        for head in range(heads.num_kv_heads):
            key_start = (num_query_heads + head) * dim
            _rotate_head(projected[key_start:], head_norms[1], heads, cos, sin, kv[0, head, slot])
            for column in range(0, dim, WIDTH):
                value = simd.load(projected, key_start + heads.num_kv_heads * dim + column)
                simd.store(kv[1, head, slot], column, value)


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
def _attend_tile(
    zeros: Tile,
    queries: Floats,
    first: int,
    end: int,
    keys: Floats,
    values: Floats,
    heads: Heads,
    window: int,
    batch: Batch,
    scores: Floats,
    out: Floats,
    out_column: int,
) -> None:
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
    member: Member,
    queries: Floats,
    kv: Floats,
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
        work = (queries[head], first, end, kv[0, head], kv[1, head], heads, window, batch, scores, out, column)
        if end - first > SHORT_ROWS:
            _attend_tile(simd.tall_tile(), *work)
        else:
            _attend_tile(simd.short_tile(), *work)
