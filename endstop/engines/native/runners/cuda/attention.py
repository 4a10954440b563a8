"""Triton kernels for attention that reads the KV pool in place, through each span's pages.

A program takes one tile of queries, walks their context with a running softmax, and stores no scores. A prefill tile
has a lane for each of many tokens, under one head. A decode tile has a lane for each query head that shares a KV head,
so a key is loaded once for all of them. When there are too few decode tiles to fill the GPU, each one's context is
split among several programs, and a second kernel merges their results (flash-decoding).
"""

from functools import cache

import torch
import triton
import triton.language as tl
from torch import Tensor

from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.runners.cuda.tables import StepTables, tile_length

_LEAST_DOT_SIZE = 16  # the fewest rows or columns that `tl.dot` takes
_MAX_SPLITS = 32
_PROGRAMS_PER_PROCESSOR = 2
_NO_WINDOW = 2**30
_LAUNCH_OPTIONS = {"num_warps": 4, "num_stages": 2}


class KernelAttention:
    """Computes one step's attention. Its launches depend only on the tables' sizes, so a CUDA graph can hold them."""

    def __init__(self, tables: StepTables, pool: PageAllocator) -> None:
        self._layers = zip(pool.keys, pool.values, strict=True)
        self._tables = tables
        self._page_size = pool.page_size
        self._tile_length = tile_length(pool)

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        window: int | None,
        scale: float | None,
        softcap: float | None,
        sinks: Tensor | None,
    ) -> Tensor:
        """Does as `GatheredAttention`, for a transformers model's next layer."""
        keys, values = next(self._layers)
        query, key, value = (part.transpose(0, 1).contiguous() for part in (query, key, value))
        dims = key.shape[2], value.shape[2]
        store_kernel[len(key), len(keys)](
            keys, values, key, value, self._tables.slots, keys.shape[1], *dims, *map(_width, dims), num_warps=1
        )
        return self.attend(query, keys, values, window, scale, softcap, sinks)

    def attend(
        self,
        query: Tensor,
        keys: Tensor,
        values: Tensor,
        window: int | None,
        scale: float | None,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """Takes a query of [rows, heads, dim] and a layer of the pool, and returns [rows, heads, value dim]."""
        (_, num_heads, key_dim), (num_kv_heads, num_slots, value_dim) = query.shape, values.shape
        group_size = num_heads // num_kv_heads
        out = query.new_empty(len(query), num_heads, value_dim)

        def launch(tiles: Tensor, target: Tensor, tile_heads: int, num_lanes: int, num_splits: int) -> None:
            attention_kernel[len(tiles), num_heads // tile_heads, num_splits](
                *(target, query, keys, values, query if sinks is None else sinks, tiles, self._tables.pages),
                *(num_slots, window or _NO_WINDOW, float(scale or key_dim**-0.5), float(softcap or 1)),
                *(self._page_size, num_heads, group_size, key_dim, value_dim, _width(key_dim), _width(value_dim)),
                *(tile_heads, num_lanes, self._tile_length, softcap is not None, sinks is not None, num_splits > 1),
                **_LAUNCH_OPTIONS,
            )

        if len(tiles := self._tables.prefill_tiles):
            launch(tiles, out, 1, self._tile_length, 1)
        if len(tiles := self._tables.decode_tiles):
            num_splits = min(_MAX_SPLITS, _num_programs(query.device) // (len(tiles) * num_kv_heads))
            if num_splits > 1:
                parts = query.new_empty(len(tiles), num_heads, num_splits, value_dim + 1, dtype=torch.float32)
                launch(tiles, parts, group_size, _width(group_size), num_splits)
                merge_kernel[len(tiles), num_heads](
                    out, parts, tiles, num_splits, value_dim, _width(value_dim), _MAX_SPLITS
                )
            else:
                launch(tiles, out, group_size, _width(group_size), 1)
        return out


def _width(size: int) -> int:
    return max(_LEAST_DOT_SIZE, 1 << (size - 1).bit_length())


@cache
def _num_programs(device: torch.device) -> int:
    """Returns how many programs keep the device busy. On a CPU, Triton's interpreter runs them one by one."""
    if device.type != "cuda":
        return 1
    return _PROGRAMS_PER_PROCESSOR * int(torch.cuda.get_device_properties(device).multi_processor_count)


# Triton would otherwise compile again, in the middle of serving, whenever such a number became 1 or a multiple of 16.
@triton.jit(do_not_specialize=["num_slots"])
def store_kernel(
    keys: tl.tensor,  # [kv heads, slots, key dim]
    values: tl.tensor,  # [kv heads, slots, value dim]
    key: tl.tensor,  # [rows, kv heads, key dim]
    value: tl.tensor,  # [rows, kv heads, value dim]
    slots: tl.tensor,  # [rows]
    num_slots: tl.int32,
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_width: tl.constexpr,  # the dims, rounded up to powers of two
    value_width: tl.constexpr,
) -> None:
    row, kv_head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    slot = tl.load(slots + row)
    if slot < 0:
        return
    source, target = row * tl.num_programs(1) + kv_head, kv_head * num_slots + slot
    key_features, value_features = tl.arange(0, key_width), tl.arange(0, value_width)
    is_key, is_value = key_features < key_dim, value_features < value_dim
    tl.store(keys + target * key_dim + key_features, tl.load(key + source * key_dim + key_features, is_key), is_key)
    new_value = tl.load(value + source * value_dim + value_features, is_value)
    tl.store(values + target * value_dim + value_features, new_value, is_value)


@triton.jit(do_not_specialize=["num_slots", "window"])
def attention_kernel(
    out: tl.tensor,  # [rows, heads, value dim], or if the context is split, the `parts` of `merge_kernel`
    query: tl.tensor,  # [rows, heads, key dim]
    keys: tl.tensor,  # [kv heads, slots, key dim]
    values: tl.tensor,  # [kv heads, slots, value dim]
    sinks: tl.tensor,  # [heads]
    tiles: tl.tensor,  # [tiles, 4]
    pages: tl.tensor,
    num_slots: tl.int32,
    window: tl.int32,
    scale: tl.float32,
    softcap: tl.float32,
    page_size: tl.constexpr,
    num_heads: tl.constexpr,
    group_size: tl.constexpr,  # the query heads for each KV head
    key_dim: tl.constexpr,
    value_dim: tl.constexpr,
    key_width: tl.constexpr,
    value_width: tl.constexpr,
    tile_heads: tl.constexpr,
    num_lanes: tl.constexpr,
    tile_keys: tl.constexpr,
    has_softcap: tl.constexpr,
    has_sinks: tl.constexpr,
    is_split: tl.constexpr,
) -> None:
    tile, first_head, split = tiles + 4 * tl.program_id(0), tl.program_id(1) * tile_heads, tl.program_id(2)
    page_table = pages + tl.load(tile)
    first_row = tl.load(tile + 1)
    first_position = tl.load(tile + 2)
    num_tokens = tl.load(tile + 3)
    if num_tokens == 0:
        return

    # Spare lanes repeat the last token, so that every lane sees a key. They are not stored.
    lanes = tl.arange(0, num_lanes)
    tokens = tl.minimum(lanes // tile_heads, num_tokens - 1)
    heads = first_head + lanes % tile_heads
    vectors = (first_row + tokens).to(tl.int64) * num_heads + heads
    key_features = tl.arange(0, key_width)[None, :]
    value_features = tl.arange(0, value_width)[None, :]
    queries = tl.load(query + vectors[:, None] * key_dim + key_features, mask=key_features < key_dim, other=0.0)

    # The peak is finite, or a lane whose window has not begun would subtract infinity from itself.
    peak = tl.full([num_lanes], -1e30, tl.float32)
    total = tl.full([num_lanes], 0.0, tl.float32)
    sums = tl.full([num_lanes, value_width], 0.0, tl.float32)
    if has_sinks:  # a sink takes a share of the softmax and adds no value
        peak = tl.where(split == 0, tl.load(sinks + heads).to(tl.float32), peak)
        total = tl.where(split == 0, 1.0, total)

    begin, end = tl.maximum(first_position - window + 1, 0), first_position + num_tokens
    if is_split:
        split_length = tl.cdiv(end - begin, tl.num_programs(2) * tile_keys) * tile_keys
        begin += split * split_length
        end = tl.minimum(end, begin + split_length)
    first_slot = (first_head // group_size).to(tl.int64) * num_slots
    for start in range(begin, end, tile_keys):
        context = start + tl.arange(0, tile_keys)
        page = tl.load(page_table + context // page_size, mask=context < end, other=0)
        slots = (first_slot + page * page_size + context % page_size)[:, None]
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
        sums = tl.dot(weights.to(queries.dtype), value, sums * decay[:, None], input_precision="ieee")

    is_real = lanes < num_tokens * tile_heads
    is_stored = is_real[:, None] & (value_features < value_dim)
    if is_split:
        total = tl.maximum(total, 1.0)  # it is less only in a split that lies past the context's end
        parts = out + ((tl.program_id(0) * num_heads + heads) * tl.num_programs(2) + split) * (value_dim + 1)
        tl.store(parts[:, None] + value_features, sums / total[:, None], mask=is_stored)
        tl.store(parts + value_dim, peak + tl.log(total), mask=is_real)
    else:
        tl.store(out + vectors[:, None] * value_dim + value_features, sums / total[:, None], mask=is_stored)


@triton.jit(do_not_specialize=["num_splits"])
def merge_kernel(
    out: tl.tensor,  # [rows, heads, value dim]
    parts: tl.tensor,  # [tiles, heads, splits, value dim + 1]: each split's result, and the log of its softmax's total
    tiles: tl.tensor,  # [tiles, 4]
    num_splits: tl.int32,
    value_dim: tl.constexpr,
    value_width: tl.constexpr,
    max_splits: tl.constexpr,
) -> None:
    tile, head, num_heads = tl.program_id(0), tl.program_id(1), tl.num_programs(1)
    if tl.load(tiles + 4 * tile + 3) == 0:
        return
    splits, features = tl.arange(0, max_splits), tl.arange(0, value_width)
    is_split, is_feature = splits < num_splits, features < value_dim
    starts = parts + ((tile * num_heads + head) * num_splits + splits) * (value_dim + 1)
    log_totals = tl.load(starts + value_dim, mask=is_split, other=float("-inf"))
    weights = tl.exp(log_totals - tl.max(log_totals, 0))
    results = tl.load(starts[:, None] + features[None, :], mask=is_split[:, None] & is_feature[None, :], other=0.0)
    vector = tl.load(tiles + 4 * tile + 1).to(tl.int64) * num_heads + head
    merged = tl.sum(results * weights[:, None], 0) / tl.sum(weights, 0)
    tl.store(out + vector * value_dim + features, merged, is_feature)
