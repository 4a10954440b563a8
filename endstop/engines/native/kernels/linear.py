"""Matrix products with weights kept in the checkpoint's dtype and sums in float32.

A weight [out, in] is packed as [panels, in, WIDTH]: a panel is `WIDTH` output features, in the order in which the
kernel reads them. Both sizes are padded with zeros to a multiple of `WIDTH`.
"""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from endstop.engines.native.batch import Floats, Indices
from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.simd import SHORT_ROWS, TALL_ROWS, WIDTH, Tile, kernel, padded
from endstop.engines.native.kernels.team import Member, share

Packed = NDArray[Any]

_BLOCK_ROWS = 12 * TALL_ROWS  # the rows of input that stay in cache while the panels go by
_PREFETCH_AHEAD = 48 * WIDTH
_STORAGE: dict[torch.dtype, Any] = {torch.float32: np.float32, torch.float16: np.int16, torch.bfloat16: np.uint16}


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> NDArray[Any]:
    """Starts on a cache line, so that no vector straddles two. Numpy, unlike torch, asks for huge pages."""
    size = int(np.prod(shape)) * np.dtype(dtype).itemsize
    raw = np.zeros(size + 64, np.uint8)
    start = -raw.ctypes.data % 64
    return np.ndarray(shape, dtype, raw, start)


def pack(weight: torch.Tensor) -> Packed:
    if weight.dtype == torch.float16 and not simd.HAS_FLOAT16:
        weight = weight.float()
    num_out, num_in = weight.shape
    weight = torch.nn.functional.pad(weight, (0, padded(num_in) - num_in, 0, padded(num_out) - num_out))
    panels = weight.view(-1, WIDTH, padded(num_in)).transpose(1, 2)
    if weight.dtype == torch.bfloat16:
        panels = panels.unflatten(2, (2, WIDTH // 2)).transpose(2, 3)
    out = aligned_zeros((len(panels), padded(num_in), WIDTH), _STORAGE[weight.dtype])
    torch.from_numpy(out).view(weight.dtype).view(panels.shape).copy_(panels)
    return out


def unpack_rows(packed: Packed, rows: Indices) -> Floats:
    """Rows of the weight that was packed. Tied embeddings are looked up in the output head this way."""
    panels, lanes = np.divmod(rows, WIDTH)
    if packed.dtype == np.uint16:
        upper, lanes = np.divmod(lanes, WIDTH // 2)
        return (packed[panels, :, 2 * lanes + upper].astype(np.uint32) << 16).view(np.float32)
    values = packed[panels, :, lanes]
    return (values.view(np.float16) if packed.dtype == np.int16 else values).astype(np.float32)


@kernel
def _tile_product(sums: Tile, x: Floats, row: int, weight: Packed, panel: int) -> Tile:
    depth = weight.shape[1]
    for k in range(depth):
        offset = (panel * depth + k) * WIDTH
        simd.prefetch(weight, offset + _PREFETCH_AHEAD)
        sums = simd.add_scaled(sums, x, row * depth + k, depth, simd.load(weight, offset))
    return sums


@kernel
def _write_tile(sums: Tile, num_rows: int, bias: Floats, y: Floats, row: int, column: int, accumulate: bool) -> None:
    for index in range(min(len(sums), num_rows)):
        offset = (row + index) * y.shape[1] + column
        result = sums[index] + simd.load(bias, column)
        simd.store(y, offset, result + simd.load(y, offset) if accumulate else result)


@kernel
def linear(member: Member, x: Floats, num_rows: int, weight: Packed, bias: Floats, y: Floats, accumulate: bool) -> None:
    """y = x @ weight.T + bias over the first `num_rows`, added to y if `accumulate`.

    Whole tiles are read, so x needs `TALL_ROWS` rows to spare. A row's result does not depend on the rows beside it.
    """
    num_panels = weight.shape[0]
    for task in share(member, -(-num_rows // _BLOCK_ROWS) * num_panels):
        block, panel = divmod(task, num_panels)
        end = min(num_rows, (block + 1) * _BLOCK_ROWS)
        for row in range(block * _BLOCK_ROWS, end, TALL_ROWS):
            if end - row > SHORT_ROWS:
                tall = _tile_product(simd.tall_tile(), x, row, weight, panel)
                _write_tile(tall, end - row, bias, y, row, panel * WIDTH, accumulate)
            else:
                short = _tile_product(simd.short_tile(), x, row, weight, panel)
                _write_tile(short, end - row, bias, y, row, panel * WIDTH, accumulate)
