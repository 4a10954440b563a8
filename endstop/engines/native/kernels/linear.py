"""Matrix products over packed weights: in float32 for float types, and in integers for quantised ones."""

from typing import Any, NamedTuple, Self

import numpy as np
from gguf import GGMLQuantizationType as WeightType
from numpy.typing import NDArray

from endstop.engines.native.batch import Floats
from endstop.engines.native.kernels import lora, simd
from endstop.engines.native.kernels.packing import GROUP, Bytes
from endstop.engines.native.kernels.quantised import RECORD_WORDS, add_panel_product, quantise_group
from endstop.engines.native.kernels.simd import HAS_FLOAT16, SHORT_ROWS, TALL_ROWS, WIDTH, Stored, Tile, Vector, kernel
from endstop.engines.native.kernels.thread_pool import ThreadContext, parallel_for

# The rows of input that stay in the L2 cache while the panels go by. Both are multiples of `TALL_ROWS`.
_FLOAT_BLOCK_ROWS = 12 * TALL_ROWS
_QUANTISED_BLOCK_ROWS = 48
_PREFETCH_AHEAD = 8192  # weights
_F32, _F16, _BF16 = int(WeightType.F32), int(WeightType.F16), int(WeightType.BF16)

# A linear layer, which computes `scale * (x @ weight.T + bias)`.
MATRIX = np.dtype(
    [
        ("weight_type", np.int64),
        ("offset", np.int64),  # of its first panel, in `Weights.bytes`
        ("num_panels", np.int64),
        ("panel_bytes", np.int64),
        ("depth", np.int64),  # its inputs, with padding
        ("bias_offset", np.int64),  # in `Weights.biases`
        ("number", np.int64),  # among all the model's matrices
        ("column", np.int64),  # where its output starts, when several layers write to one row
        ("scale", np.float64),
    ]
)
Matrices = NDArray[Any]  # of MATRIX


class Weights(NamedTuple):
    """All of a model's packed matrices in one buffer, with a view of it for each float type, and their biases."""

    bytes: Bytes
    float32: Floats
    float16: Stored
    bfloat16: Stored
    biases: Floats

    @classmethod
    def of(cls, packed: Bytes, biases: Floats) -> Self:
        packed = packed.view()
        packed.flags.writeable = False  # as a mapped file is. Numba would compile the kernels once for each kind.
        return cls(packed, packed.view(np.float32), packed.view(np.int16), packed.view(np.uint16), biases)


class LinearScratch(NamedTuple):
    records: NDArray[np.int32]  # the quantised inputs, as [row blocks, groups, rows of the block, RECORD_WORDS]
    sums: Floats  # [threads, 2, rows of a block, WIDTH]
    adapters: lora.AdapterTable


def linear_scratch(num_threads: int, max_rows: int, max_depth: int) -> LinearScratch:
    return LinearScratch(
        records=simd.aligned_zeros((max_rows * max_depth // GROUP * RECORD_WORDS,), np.int32),
        sums=simd.aligned_zeros((num_threads, 2, _FLOAT_BLOCK_ROWS, WIDTH)),
        adapters=lora.AdapterTable.empty(),
    )


@kernel
def _is_quantised(matrix: Any) -> bool:
    return bool(matrix.weight_type != _F32 and matrix.weight_type != _F16 and matrix.weight_type != _BF16)


@kernel
def _prepare(thread: ThreadContext, x: Floats, num_rows: int, matrices: Matrices, scratch: LinearScratch) -> int:
    """Shrinks x for adapters, quantises it if any of the matrices needs that, and returns the rows in a block."""
    lora.shrink(thread, x, num_rows, matrices, scratch.adapters)
    num_quantised = 0
    for index in range(len(matrices)):
        num_quantised += _is_quantised(matrices[index])
    if not num_quantised:
        return _FLOAT_BLOCK_ROWS
    num_groups = x.shape[1] // GROUP
    for row in parallel_for(thread, num_rows):
        start = row - row % _QUANTISED_BLOCK_ROWS
        count = min(_QUANTISED_BLOCK_ROWS, num_rows - start)
        for group in range(num_groups):
            record = start * num_groups + group * count + row - start
            quantise_group(x, (row * num_groups + group) * GROUP, scratch.records, record * RECORD_WORDS)
    return _QUANTISED_BLOCK_ROWS


@kernel
def _tile_product(tile: Tile, x: Floats, row: int, weight: Stored, first: int, sums: Floats) -> None:
    """Multiplies the panel at `weight[first]` by one tile of rows, from `row` on. `tile` starts as zeros."""
    depth = x.shape[1]
    for k in range(depth):
        simd.prefetch(weight, first + k * WIDTH + _PREFETCH_AHEAD)
        tile = simd.add_scaled(tile, x, row * depth + k, depth, simd.load(weight, first + k * WIDTH))
    for index in range(len(tile)):
        simd.store(sums, index * WIDTH, tile[index])


@kernel
def _float_product(x: Floats, start: int, end: int, weight: Stored, first: int, sums: Floats) -> None:
    for row in range(start, end, TALL_ROWS):
        if end - row > SHORT_ROWS:
            _tile_product(simd.tall_tile(), x, row, weight, first, sums[row - start])
        else:
            _tile_product(simd.short_tile(), x, row, weight, first, sums[row - start])


@kernel
def _product(
    x: Floats,
    scratch: LinearScratch,
    start: int,
    end: int,
    weights: Weights,
    matrices: Matrices,
    index: int,
    panel: int,
    sums: Floats,
) -> None:
    """Sets `sums` to one panel of a linear layer's output, for the rows from `start` up to `end`."""
    matrix = matrices[index]
    offset, count = matrix.offset + panel * matrix.panel_bytes, end - start
    if matrix.weight_type == _F32:
        _float_product(x, start, end, weights.float32, offset // 4, sums)
    elif matrix.weight_type == _BF16:
        _float_product(x, start, end, weights.bfloat16, offset // 2, sums)
    elif HAS_FLOAT16 and matrix.weight_type == _F16:
        _float_product(x, start, end, weights.float16, offset // 2, sums)
    else:
        for row in range(count):
            simd.store(sums, row * WIDTH, simd.splat(0.0))
        own_records = scratch.records[start * (matrix.depth // GROUP) * RECORD_WORDS :]
        add_panel_product(matrix.weight_type, weights.bytes[offset:], matrix.depth, own_records, count, sums)
    lora.expand(scratch.adapters, index, matrix, panel, start, end, sums)
    bias, scale = simd.load(weights.biases, matrix.bias_offset + panel * WIDTH), simd.splat(matrix.scale)
    for row in range(count):
        simd.store(sums, row * WIDTH, (simd.load(sums, row * WIDTH) + bias) * scale)


@kernel
def linear(
    thread: ThreadContext,
    x: Floats,
    num_rows: int,
    weights: Weights,
    matrices: Matrices,
    scratch: LinearScratch,
    y: Floats,
    accumulate: bool,
) -> None:
    """Applies linear layers to the first `num_rows` of x, and writes their outputs to y, or adds them if `accumulate`.

    Whole tiles are read, so x needs `TALL_ROWS` rows to spare. A row's result does not depend on the rows beside it.
    """
    block_rows, sums, num_panels = _prepare(thread, x, num_rows, matrices, scratch), scratch.sums[thread.rank, 0], 0
    for index in range(len(matrices)):
        num_panels += matrices[index].num_panels
    for task in parallel_for(thread, -(-num_rows // block_rows) * num_panels):
        (block, panel), index = divmod(task, num_panels), 0
        while panel >= matrices[index].num_panels:
            panel, index = panel - matrices[index].num_panels, index + 1
        start, end = block * block_rows, min(num_rows, (block + 1) * block_rows)
        column = matrices[index].column + panel * WIDTH
        _product(x, scratch, start, end, weights, matrices, index, panel, sums)
        for row in range(start, end):
            offset, result = row * y.shape[1] + column, simd.load(sums, (row - start) * WIDTH)
            simd.store(y, offset, result + simd.load(y, offset) if accumulate else result)


@kernel
def _activate(x: Vector, is_gelu: bool) -> Vector:
    """Returns SiLU of x, or GELU in its tanh form. Each is x times the sigmoid of something."""
    inner = x
    if is_gelu:
        inner = x * (simd.splat(1.0) + simd.splat(0.044715) * x * x) * simd.splat(2 * np.sqrt(2 / np.pi))
    return x / (simd.splat(1.0) + simd.exp(simd.splat(0.0) - inner))


@kernel
def gated_linear(
    thread: ThreadContext,
    x: Floats,
    num_rows: int,
    weights: Weights,
    matrices: Matrices,
    scratch: LinearScratch,
    y: Floats,
    is_gelu: bool,
) -> None:
    """Computes y = activation(gate(x)) * up(x), where `matrices` are the gate and the up projection."""
    block_rows, sums = _prepare(thread, x, num_rows, matrices, scratch), scratch.sums[thread.rank]
    for task in parallel_for(thread, -(-num_rows // block_rows) * matrices[0].num_panels):
        block, panel = divmod(task, matrices[0].num_panels)
        start, end = block * block_rows, min(num_rows, (block + 1) * block_rows)
        for index in range(2):
            _product(x, scratch, start, end, weights, matrices, index, panel, sums[index])
        for row in range(end - start):
            gate, up = simd.load(sums[0], row * WIDTH), simd.load(sums[1], row * WIDTH)
            simd.store(y, (start + row) * y.shape[1] + panel * WIDTH, _activate(gate, is_gelu) * up)
