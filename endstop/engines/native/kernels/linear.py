"""Matrix products with weights kept in the checkpoint's dtype or in int8, and sums in float32.

A weight [out, in] is packed as [panels, in, WIDTH]: a panel is `WIDTH` output features, in the order in which the
kernel reads them. Both sizes are padded with zeros to a multiple of `WIDTH`.
"""

from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.functional import pad

from endstop.engines.native.batch import Floats, Indices
from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.simd import SHORT_ROWS, TALL_ROWS, WIDTH, Stored, Tile, kernel, padded
from endstop.engines.native.kernels.thread_pool import ThreadContext, parallel_for

_BLOCK_ROWS = 12 * TALL_ROWS  # the rows of input that stay in cache while the panels go by
_PREFETCH_AHEAD = 128 * WIDTH
_LARGEST_INT8 = 127
# Numba has no 16-bit floats, so integer types of the same size hold their bits.
_STORAGE: dict[torch.dtype, Any] = {
    torch.float32: np.float32,
    torch.float16: np.int16,
    torch.bfloat16: np.uint16,
    torch.int8: np.int8,
}


class Projection(NamedTuple):
    """The packed weights of one linear layer, such as the MLP's down projection, stacked over a model's layers."""

    weight: Stored  # [layers, panels, in, WIDTH]
    scale: Floats  # [layers, out]; ones unless the weight is int8
    bias: Floats  # [layers, out]; zeros where the model has none


def pack(weight: torch.Tensor, bias: torch.Tensor, quantise: bool) -> Projection:
    """Returns a linear layer in the packed layout, as a `Projection` with one layer.

    With `quantise` the weight becomes int8, scaled so that each output feature's largest weight is 127 or -127.
    """
    num_out, num_in = weight.shape
    scale = torch.ones(num_out)
    if quantise:
        scale = weight.abs().amax(1).float().clamp(min=1e-30) / _LARGEST_INT8
        weight = (weight / scale[:, None]).round_().to(torch.int8)
    elif weight.dtype == torch.float16 and not simd.HAS_FLOAT16:
        weight = weight.float()
    spare_out = padded(num_out) - num_out
    panels = pad(weight, (0, padded(num_in) - num_in, 0, spare_out)).view(-1, WIDTH, padded(num_in)).transpose(1, 2)
    if weight.dtype == torch.bfloat16:  # `simd.load` expects its lanes interleaved
        panels = panels.unflatten(2, (2, WIDTH // 2)).transpose(2, 3)
    out = simd.aligned_zeros((1, len(panels), padded(num_in), WIDTH), _STORAGE[weight.dtype])
    torch.from_numpy(out).view(weight.dtype).view(panels.shape).copy_(panels)
    return Projection(out, *(pad(each.float(), (0, spare_out))[None].numpy() for each in (scale, bias)))


def unpack_rows(projection: Projection, rows: Indices) -> Floats:
    """Returns rows of the original weight in float32. Embeddings, tied or not, are looked up this way."""
    packed, (panels, lanes) = projection.weight[0], np.divmod(rows, WIDTH)
    if packed.dtype == np.uint16:
        upper, lanes = np.divmod(lanes, WIDTH // 2)
        values = (packed[panels, :, 2 * lanes + upper].astype(np.uint32) << 16).view(np.float32)
    else:
        values = packed[panels, :, lanes].view(np.float16 if packed.dtype == np.int16 else packed.dtype)
    scaled: Floats = values * projection.scale[0, rows, None]
    return scaled


@kernel
def _tile_product(
    sums: Tile,
    x: Floats,
    row: int,
    end: int,
    projection: Projection,
    layer: int,
    panel: int,
    y: Floats,
    accumulate: bool,
) -> None:
    """Computes one panel of output features for one tile of rows, from `row` on. `sums` starts as zeros."""
    weight, depth, column = projection.weight[layer], projection.weight.shape[2], panel * WIDTH
    for k in range(depth):
        offset = (panel * depth + k) * WIDTH
        simd.prefetch(weight, offset + _PREFETCH_AHEAD)
        sums = simd.add_scaled(sums, x, row * depth + k, depth, simd.load(weight, offset))
    scale, bias = simd.load(projection.scale[layer], column), simd.load(projection.bias[layer], column)
    for index in range(min(len(sums), end - row)):
        offset = (row + index) * y.shape[1] + column
        result = sums[index] * scale + bias
        simd.store(y, offset, result + simd.load(y, offset) if accumulate else result)


@kernel
def linear(
    thread: ThreadContext, x: Floats, num_rows: int, projection: Projection, layer: int, y: Floats, accumulate: bool
) -> None:
    """Computes y = x @ weight.T + bias for the first `num_rows`, or adds that to y if `accumulate`.

    Whole tiles are read, so x needs `TALL_ROWS` rows to spare. A row's result does not depend on the rows beside it.
    """
    num_panels = projection.weight.shape[1]
    for task in parallel_for(thread, -(-num_rows // _BLOCK_ROWS) * num_panels):
        block, panel = divmod(task, num_panels)
        end = min(num_rows, (block + 1) * _BLOCK_ROWS)
        for row in range(block * _BLOCK_ROWS, end, TALL_ROWS):
            if end - row > SHORT_ROWS:
                _tile_product(simd.tall_tile(), x, row, end, projection, layer, panel, y, accumulate)
            else:
                _tile_product(simd.short_tile(), x, row, end, projection, layer, panel, y, accumulate)
