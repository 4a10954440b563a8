"""Lays a batch out on the device as a few tables of integers, which travel together in one copy."""

from itertools import accumulate
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endstop.engines.native.batch import Batch, Indices
from endstop.engines.native.kv.allocator import PageAllocator

LONGEST_DECODE = 8  # each token of a span this short attends by itself, as a decoding one does
NO_SLOT = -1  # for a row that is only padding

_TILE_BYTES = 16384  # of queries, keys or values, so that a program fits the 99 KiB of shared memory on an L4
_MAX_TILE_LENGTH = 64
_TILE_FIELDS = 4
_ALIGNMENT = 4  # integers. Triton compiles a kernel again if a pointer is not a multiple of 16 bytes.


class TableSizes(NamedTuple):
    num_rows: int
    num_logit_rows: int
    num_decode_tiles: int
    num_prefill_tiles: int

    @classmethod
    def for_any_batch(cls, num_rows: int, max_logit_rows: int, pool: PageAllocator) -> Self:
        """Returns sizes that hold every batch of up to so many rows and logit rows."""
        num_prefill_tiles = num_rows // (LONGEST_DECODE + 1) + num_rows // tile_length(pool)
        return cls(num_rows, min(num_rows, max_logit_rows), num_rows, num_prefill_tiles)

    @property
    def starts(self) -> list[int]:
        """Where each of `StepTables`' fields begins in their buffer."""
        return list(accumulate((length + -length % _ALIGNMENT for length in self.lengths), initial=0))

    @property
    def lengths(self) -> list[int]:
        tiles = _TILE_FIELDS * self.num_decode_tiles, _TILE_FIELDS * self.num_prefill_tiles
        return [self.num_rows, self.num_rows, self.num_rows, self.num_logit_rows, *tiles]


class StepTables(NamedTuple):
    """What a step's kernels read, as views of one int32 buffer. The tables may be padded, as a CUDA graph needs.

    A tile is some consecutive rows of one span, given by four numbers: where the span's pages begin in `pages`, the
    first row, that row's position, and the number of rows. A tile of no rows is padding.
    """

    token_ids: Tensor  # [rows]
    positions: Tensor  # [rows]
    slots: Tensor  # [rows]: where each row's key and value go in the KV pool
    logit_rows: Tensor
    decode_tiles: Tensor  # [tiles, 4], of one row each
    prefill_tiles: Tensor  # [tiles, 4], of up to `tile_length` rows each
    pages: Tensor

    @classmethod
    def of(cls, batch: Batch, pool: PageAllocator) -> Self:
        """Copies a batch to the pool's device, with no padding."""
        tiles = _tiles(batch, tile_length(pool))
        sizes = TableSizes(len(batch.positions), len(batch.logit_rows), *map(len, tiles))
        return cls.viewing(upload(_pack(batch, tiles, sizes), pool.device), sizes)

    @classmethod
    def viewing(cls, buffer: Tensor, sizes: TableSizes) -> Self:
        *starts, pages_start = sizes.starts
        bounds = zip(starts, sizes.lengths, strict=True)
        *by_row, decode, prefill = (buffer[start : start + length] for start, length in bounds)
        return cls._make([*by_row, decode.view(-1, _TILE_FIELDS), prefill.view(-1, _TILE_FIELDS), buffer[pages_start:]])


def write_tables(buffer: Tensor, sizes: TableSizes, batch: Batch, pool: PageAllocator) -> None:
    """Copies a batch into a buffer that `StepTables.viewing` has been given, padded to the same sizes."""
    packed = _pack(batch, _tiles(batch, tile_length(pool)), sizes)
    buffer[: len(packed)].copy_(_staged(packed, buffer.device), non_blocking=True)


def tile_length(pool: PageAllocator) -> int:
    """Returns how many queries, or keys, the attention kernel takes at a time."""
    width = 1 << (pool.layout.max_dim - 1).bit_length()
    return min(_MAX_TILE_LENGTH, _TILE_BYTES // (width * pool.layout.dtype.itemsize))


def upload(array: NDArray[Any], device: torch.device) -> Tensor:
    """Copies an array to a device, without waiting for the work that is queued there."""
    return _staged(array, device).to(device, non_blocking=True)


def _staged(array: NDArray[Any], device: torch.device) -> Tensor:
    tensor = torch.from_numpy(array)
    return tensor.pin_memory() if device.type == "cuda" else tensor


def _tiles(batch: Batch, length: int) -> tuple[Indices, Indices]:
    """Returns the decode tiles and the prefill tiles."""
    rows, spans = np.arange(len(batch.positions)), batch.span_of_row
    starts, ends = batch.span_starts[spans], batch.span_starts[spans + 1]
    is_decode = ends - starts <= LONGEST_DECODE
    counts = np.where(is_decode, 1, np.minimum(length, ends - rows))
    tiles = np.stack([batch.page_starts[spans], rows, batch.positions, counts], axis=1)
    return tiles[is_decode], tiles[~is_decode & ((rows - starts) % length == 0)]


def _pack(batch: Batch, tiles: tuple[Indices, Indices], sizes: TableSizes) -> NDArray[np.int32]:
    starts = sizes.starts
    packed = np.zeros(starts[-1] + len(batch.pages), np.int32)
    packed[starts[2] : starts[3]] = NO_SLOT
    tables = batch.token_ids.clip(0), batch.positions, batch.new_slots, batch.logit_rows, *tiles, batch.pages
    for start, table in zip(starts, tables, strict=True):
        packed[start : start + table.size] = table.ravel()
    return packed
