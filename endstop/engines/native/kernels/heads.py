"""Prepares attention's inputs: applies the rotary embedding (RoPE), and writes keys and values to the KV pool."""

from typing import NamedTuple

import numpy as np

from endstop.engines.native.batch import Batch, Floats, Indices
from endstop.engines.native.kernels.rowwise import copy_row, normalise_row
from endstop.engines.native.kernels.simd import Stored, kernel
from endstop.engines.native.kernels.thread_pool import ThreadContext, parallel_for

_TASK_ROWS = 16


class Heads(NamedTuple):
    """The shape and the constants of a model's attention heads."""

    num_kv_heads: int
    group: int  # query heads for each kv head
    size: int  # before padding
    scale: float
    norm_epsilon: float


class Rotation(NamedTuple):
    """The rotary embedding's cosines and sines for each row of a batch, in each of a model's kinds of layer."""

    cos: Floats  # [kinds, rows, rotated features / 2]
    sin: Floats


def rotation_at(positions: Indices, frequencies: Floats, amplitudes: Floats) -> Rotation:
    """`frequencies` is [kinds, rotated features / 2], and `amplitudes` is [kinds]."""
    angles = positions[:, None].astype(np.float32) * frequencies[:, None]
    return Rotation(np.cos(angles) * amplitudes[:, None, None], np.sin(angles) * amplitudes[:, None, None])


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
    cos: Floats,
    sin: Floats,
    queries: Floats,
    kv: Stored,
    page_size: int,
) -> None:
    """Rotates the queries and keys in `qkv`, and copies its heads to `queries` and to the layer's KV pool `kv`.

    A row of `qkv` is one token's padded heads: the queries, then the keys, then the values.

    `head_norms` is the query and the key norm's weights, [2, dim], or [2, 0] for a model that has none.
    """
    dim, num_rows = queries.shape[2], len(batch.positions)
    num_query_heads, num_runs = heads.num_kv_heads * heads.group, -(-num_rows // _TASK_ROWS)
    for task in parallel_for(thread, heads.num_kv_heads * num_runs):
        head, run = divmod(task, num_runs)
        for row in range(run * _TASK_ROWS, min(num_rows, (run + 1) * _TASK_ROWS)):
            for member in range(heads.group):
                query = qkv[row][(head * heads.group + member) * dim :]
                _rotate(query, head_norms[0], heads, cos[row], sin[row])
                copy_row(query, queries[head, row * heads.group + member])
            key = qkv[row][(num_query_heads + head) * dim :]
            _rotate(key, head_norms[1], heads, cos[row], sin[row])

            slot = batch.new_slots[row]
            value, place = kv[1, head, slot], slot % page_size
            copy_row(key, value)  # converts it to the pool's dtype, on its way to a column of its page
            page = kv[0, head, slot - place]
            for feature in range(dim):
                page[feature * page_size + place] = value[feature]
            copy_row(key[heads.num_kv_heads * dim :], value)
