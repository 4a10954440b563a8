"""Prepares attention's inputs: applies the rotary embedding (RoPE), and writes keys and values to the KV pool."""

from typing import NamedTuple

import numpy as np

from endstop.engines.native.batch import Batch, Floats, Indices
from endstop.engines.native.kernels.rowwise import copy_row, normalise_row
from endstop.engines.native.kernels.simd import Stored, kernel
from endstop.engines.native.kernels.thread_pool import ThreadContext, parallel_for


class Heads(NamedTuple):
    """The shape and the constants of a model's attention heads."""

    num_kv_heads: int
    group: int  # query heads for each kv head
    size: int  # before padding
    scale: float
    norm_epsilon: float


class QueryTile(NamedTuple):
    """One attention task: the queries from `first` up to `end`, and the kv head that they all read."""

    queries: Floats
    first: int
    end: int
    keys: Stored
    values: Stored
    window: int
    out_column: int  # where this kv head's query heads start in a row of the output


class Rotation(NamedTuple):
    """The rotary embedding's cosines and sines for each row of a batch."""

    cos: Floats  # [rows, size / 2]
    sin: Floats


def rotation_at(positions: Indices, frequencies: Floats, amplitude: float) -> Rotation:
    angles = positions[:, None].astype(np.float32) * frequencies
    return Rotation(np.cos(angles) * np.float32(amplitude), np.sin(angles) * np.float32(amplitude))


@kernel
def _rotate(head: Floats, norm: Floats, heads: Heads, cos: Floats, sin: Floats) -> None:
    """Applies the head's RMS norm, if the model has one, and then the rotary embedding, in place."""
    if len(norm):
        normalise_row(head, norm, heads.size, heads.norm_epsilon, head)
    second_half = head[len(cos) :]
    for index in range(len(cos)):
        first, second = head[index], second_half[index]
        head[index] = first * cos[index] - second * sin[index]
        second_half[index] = second * cos[index] + first * sin[index]


@kernel
def rotate_and_store(
    thread: ThreadContext,
    qkv: Floats,
    head_norms: Floats,
    heads: Heads,
    batch: Batch,
    rotation: Rotation,
    queries: Floats,
    kv: Stored,
) -> None:
    """Rotates the queries and keys in `qkv`, and copies its heads to `queries` and to the layer's KV pool `kv`.

    A row of `qkv` is one token's padded heads: the queries, then the keys, then the values.

    `head_norms` is the query and the key norm's weights, [2, dim], or [2, 0] for a model that has none.
    """
    dim = queries.shape[2]
    num_query_heads = heads.num_kv_heads * heads.group
    for row in parallel_for(thread, len(batch.positions)):
        projected, cos, sin = qkv[row], rotation.cos[row], rotation.sin[row]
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
