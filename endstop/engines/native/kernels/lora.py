"""LoRA, with an adapter of its own for each row: a layer's output gains B (A x).

`shrink` computes A x before the layer's product, and `expand` adds B's part to each panel of that product. Each adapter
has one float32 buffer. For a layer, it holds A as [rank, depth], and then B as [panels, rank, WIDTH].
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numba import types
from numba.extending import intrinsic

from endstop.engines.native.batch import Floats, Indices
from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.simd import WIDTH, kernel
from endstop.engines.native.kernels.thread_pool import ThreadContext, parallel_for

MAX_MATRICES = 3  # that share one input: the query, the key and the value

_PREFETCH_AHEAD = 1024  # weights


class AdapterTable(NamedTuple):
    """The adapters of one step. Whoever makes it keeps their buffers alive."""

    of_row: Indices  # [rows]: an index into the next two
    ranks: Indices  # [adapters]
    addresses: Indices  # [adapters, matrices]: of each layer's A, by the matrix's number, or 0 if it is not adapted
    shrunk: Floats  # [MAX_MATRICES, rows, largest rank]: A x

    @classmethod
    def empty(cls) -> Self:
        none = np.zeros(0, np.int64)
        return cls(none, none, np.zeros((0, 0), np.int64), np.zeros((0, 0, 0), np.float32))


@intrinsic
def _floats_at(typing: Any, address: Any) -> Any:
    """Returns an array of no length at an address. The loads in `simd` look at nothing else."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        array = context.make_array(signature.return_type)(context, builder)
        array.data = builder.inttoptr(args[0], array.data.type)
        return array._getvalue()

    return types.float32[::1](types.int64), generate


@kernel
def shrink(thread: ThreadContext, x: Floats, num_rows: int, matrices: Any, adapters: AdapterTable) -> None:
    if not len(adapters.ranks):
        return
    for task in parallel_for(thread, len(matrices) * num_rows):
        row, index = divmod(task, len(matrices))
        adapter, depth = adapters.of_row[row], matrices[index].depth
        address = adapters.addresses[adapter, matrices[index].number]
        if address:
            down, out = _floats_at(address), adapters.shrunk[index, row]
            for k in range(adapters.ranks[adapter]):
                out[k] = _dot(x[row], down, k * depth, depth)


@kernel
def _dot(x: Floats, weights: Floats, start: int, depth: int) -> float:
    total = simd.splat(0.0)
    for column in range(0, depth, WIDTH):
        simd.prefetch(weights, start + column + _PREFETCH_AHEAD)
        total = total + simd.load(x, column) * simd.load(weights, start + column)
    return float(simd.sum_lanes(total))


@kernel
def expand(adapters: AdapterTable, index: int, matrix: Any, panel: int, start: int, end: int, sums: Floats) -> None:
    """Adds to one panel's `sums`, for the rows from `start` up to `end`. `index` is the matrix's place in `shrink`."""
    if not len(adapters.ranks):
        return
    for row in range(start, end):
        adapter = adapters.of_row[row]
        address = adapters.addresses[adapter, matrix.number]
        if address:
            rank, shrunk = adapters.ranks[adapter], adapters.shrunk[index, row]
            up, first = _floats_at(address), rank * (matrix.depth + panel * WIDTH)
            total = simd.load(sums, (row - start) * WIDTH)
            for k in range(rank):
                simd.prefetch(up, first + (rank + k) * WIDTH)  # the next panel's
                simd.prefetch(up, first + (rank + k) * WIDTH + WIDTH // 2)
                total = total + simd.splat(shrunk[k]) * simd.load(up, first + k * WIDTH)
            simd.store(sums, (row - start) * WIDTH, total)
