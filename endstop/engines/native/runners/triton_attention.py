"""A Triton kernel for attention that reads the KV pool in place, through each span's page table.

Only `paged_attention.py` imports this, and only when it is needed: Triton comes with torch's CUDA builds alone.

A program takes one KV head and one tile of a span's queries. The tile has a lane for each pair of a token and a query
head that shares the KV head, so a key is loaded once for all of them. The program walks the context with a running
softmax, and stores no scores.
"""

from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from endstop.engines.native.batch import Batch, Indices

_DECODE_LANES = 16  # the fewest rows that `tl.dot` takes
_TILE_BYTES = 16384  # of queries, keys or values, so that a program fits the 99 KiB of shared memory on an L4
_MAX_TILE_LENGTH = 64
_NO_WINDOW = 2**30
LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 2}


class TritonAttention:
    """Holds one step's page tables and tiles on the device, and launches the kernel for each layer."""

    def __init__(self, batch: Batch, page_size: int, device: torch.device) -> None:
        self._batch = batch
        self._page_size = page_size
        self._device = device
        self._pages = self._upload(batch.slots[:, ::page_size] // page_size)
        counts = np.diff(batch.span_starts)
        self._spans = {True: np.flatnonzero(counts == 1), False: np.flatnonzero(counts > 1)}  # by whether they decode
        self._tiles: dict[tuple[bool, int], Tensor] = {}

    def __call__(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Takes a query of [heads, rows, dim] and a layer of the pool, and returns [rows, heads, dim]."""
        query = query.transpose(0, 1).contiguous()
        out = query.new_empty(*query.shape[:2], values.shape[2])
        for is_decode, spans in self._spans.items():
            if not len(spans):
                continue
            constants = kernel_constants(query, keys, values, is_decode, softcap is not None, sinks is not None)
            tiles = self._tiles_of(is_decode, constants["num_lanes"] // constants["group_size"])
            attention_kernel[len(tiles), len(keys)](
                *(out, query, keys, values, query if sinks is None else sinks, tiles, self._pages),
                *(self._pages.shape[1], self._page_size, keys.shape[1], window or _NO_WINDOW),
                *(float(scale or query.shape[2] ** -0.5), float(softcap or 1)),
                **constants,
                **LAUNCH_OPTIONS,
            )
        return out

    def _tiles_of(self, is_decode: bool, tile_tokens: int) -> Tensor:
        """Returns [tiles, 4]: each tile's span, its first row, that row's position, and its number of tokens."""
        if (is_decode, tile_tokens) not in self._tiles:
            starts, positions = self._batch.span_starts.tolist(), self._batch.positions.tolist()
            tiles = [
                (span, row, positions[row], min(tile_tokens, starts[span + 1] - row))
                for span in self._spans[is_decode].tolist()
                for row in range(starts[span], starts[span + 1], tile_tokens)
            ]
            self._tiles[is_decode, tile_tokens] = self._upload(np.array(tiles))
        return self._tiles[is_decode, tile_tokens]

    def _upload(self, array: Indices) -> Tensor:
        return torch.from_numpy(np.ascontiguousarray(array, np.int32)).to(self._device)


def kernel_constants(
    query: Tensor, keys: Tensor, values: Tensor, is_decode: bool, has_softcap: bool, has_sinks: bool
) -> dict[str, Any]:
    """Returns what the kernel is compiled for. None of it depends on the batch or the pool's size."""
    num_heads, key_dim, value_dim = query.shape[1], keys.shape[2], values.shape[2]
    group_size = num_heads // len(keys)
    key_width, value_width = (max(16, triton.next_power_of_2(dim)) for dim in (key_dim, value_dim))
    tile_length = min(_MAX_TILE_LENGTH, _TILE_BYTES // (max(key_width, value_width) * query.element_size()))
    return {
        "num_heads": num_heads,
        "group_size": group_size,
        "key_dim": key_dim,
        "value_dim": value_dim,
        "key_width": key_width,
        "value_width": value_width,
        "num_lanes": max(_DECODE_LANES if is_decode else tile_length, triton.next_power_of_2(group_size)),
        "tile_keys": tile_length,
        "has_softcap": has_softcap,
        "has_sinks": has_sinks,
    }


# Triton would otherwise compile again, in the middle of serving, whenever one of these became 1 or a multiple of 16.
@triton.jit(do_not_specialize=["pages_per_span", "page_size", "num_slots", "window"])
def attention_kernel(
    out: tl.tensor,  # [rows, heads, value dim]
    query: tl.tensor,  # [rows, heads, key dim]
    keys: tl.tensor,  # [kv heads, slots, key dim]
    values: tl.tensor,  # [kv heads, slots, value dim]
    sinks: tl.tensor,  # [heads]
    tiles: tl.tensor,  # [tiles, 4]
    pages: tl.tensor,  # [spans, pages per span]
    pages_per_span: tl.int32,
    page_size: tl.int32,
    num_slots: tl.int32,
    window: tl.int32,
    scale: tl.float32,
    softcap: tl.float32,
    num_heads: tl.constexpr,
    group_size: tl.constexpr,  # the query heads for each KV head
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_width: tl.constexpr,  # the dims, rounded up to powers of two
    value_width: tl.constexpr,
    num_lanes: tl.constexpr,
    tile_keys: tl.constexpr,
    has_softcap: tl.constexpr,
    has_sinks: tl.constexpr,
) -> None:
    tile = tiles + 4 * tl.program_id(0)
    kv_head = tl.program_id(1)
    page_table = pages + tl.load(tile) * pages_per_span
    first_row = tl.load(tile + 1)
    first_position = tl.load(tile + 2)
    num_tokens = tl.load(tile + 3)

    # Spare lanes repeat the last token, so that every lane sees a key. They are not stored.
    lanes = tl.arange(0, num_lanes)
    tokens = tl.minimum(lanes // group_size, num_tokens - 1)
    heads = kv_head * group_size + lanes % group_size
    vectors = (first_row + tokens).to(tl.int64) * num_heads + heads
    key_features = tl.arange(0, key_width)[None, :]
    value_features = tl.arange(0, value_width)[None, :]
    queries = tl.load(query + vectors[:, None] * key_dim + key_features, mask=key_features < key_dim, other=0.0)

    if has_sinks:  # a sink takes a share of the softmax and adds no value
        peak = tl.load(sinks + heads).to(tl.float32)
        total = tl.full([num_lanes], 1.0, tl.float32)
    else:  # the peak is finite, or a lane whose window has not begun would subtract infinity from itself
        peak = tl.full([num_lanes], -1e30, tl.float32)
        total = tl.full([num_lanes], 0.0, tl.float32)
    sums = tl.full([num_lanes, value_width], 0.0, tl.float32)

    end = first_position + num_tokens
    for start in range(tl.maximum(first_position - window + 1, 0), end, tile_keys):
        context = start + tl.arange(0, tile_keys)
        page = tl.load(page_table + context // page_size, mask=context < end, other=0)
        slots = (kv_head.to(tl.int64) * num_slots + page * page_size + context % page_size)[:, None]
        is_written = context[:, None] < end  # any other slot may hold a NaN
        key = tl.load(keys + slots * key_dim + key_features, mask=is_written & (key_features < key_dim), other=0.0)
        scores = tl.dot(queries, tl.trans(key.to(queries.dtype)), input_precision="ieee") * scale
        if has_softcap:
            scores = softcap * (2 * tl.sigmoid(2 * scores / softcap) - 1)  # tanh
        distances = (first_position + tokens)[:, None] - context[None, :]
        scores = tl.where((distances >= 0) & (distances < window), scores, float("-inf"))

        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights = tl.exp(scores - new_peak[:, None])
        decay = tl.exp(peak - new_peak)
        peak = new_peak
        total = total * decay + tl.sum(weights, 1)
        is_value = is_written & (value_features < value_dim)
        value = tl.load(values + slots * value_dim + value_features, mask=is_value, other=0.0).to(queries.dtype)
        sums = sums * decay[:, None] + tl.dot(weights.to(queries.dtype), value, input_precision="ieee")

    is_stored = (lanes[:, None] < num_tokens * group_size) & (value_features < value_dim)
    result = (sums / total[:, None]).to(queries.dtype)
    tl.store(out + vectors[:, None] * value_dim + value_features, result, mask=is_stored)
