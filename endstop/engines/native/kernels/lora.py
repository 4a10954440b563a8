"""LoRA, with an adapter of its own for each row: a layer's output gains B (A x).

`shrink` computes A x before the layer's product, and `expand` adds B's part to each panel of that product. Each adapter
has one buffer. For a layer, it holds A as [rank, depth], and then B as [panels, rank, WIDTH].
"""

from typing import Any, NamedTuple, Self

import numpy as np
from numba import types
from numba.extending import intrinsic

from endstop.engines.native.batch import Floats, Indices
from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.simd import HAS_FLOAT16, WIDTH, Stored, Vector, kernel
from endstop.engines.native.kernels.thread_pool import ThreadContext, parallel_for

RANK_MULTIPLE = 4  # a rank is padded with zeros to this, so that four sums can be under way at once
MAX_MATRICES = 3  # that share one input: the query, the key and the value


class AdapterTable(NamedTuple):
    """The adapters of one step. Whoever makes it keeps their buffers alive."""

    of_row: Indices  # [rows]: an index into the next two
    ranks: Indices  # [adapters]
    addresses: Indices  # [adapters, matrices]: of each layer's A, by the matrix's number, or 0 if it is not adapted
    shrunk: Floats  # [MAX_MATRICES, rows, largest rank]: A x
    is_half: bool  # whether the buffers are float16, or float32

    @classmethod
    def empty(cls) -> Self:
        none = np.zeros(0, np.int64)
        return cls(none, none, np.zeros((0, 0), np.int64), np.zeros((0, 0, 0), np.float32), False)


def _array_at(dtype: Any) -> Any:
    """Returns a function that makes an array of no length at an address. The loads in `simd` need no more."""

    @intrinsic
    def at(typing: Any, address: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            array = context.make_array(signature.return_type)(context, builder)
            array.data = builder.inttoptr(args[0], array.data.type)
            return array._getvalue()

        return dtype[::1](types.int64), generate

    return at


_floats_at, _halves_at = _array_at(types.float32), _array_at(types.int16)


@kernel
def shrink(thread: ThreadContext, x: Floats, num_rows: int, matrices: Any, adapters: AdapterTable) -> None:
    if not len(adapters.ranks):
        return
    for task in parallel_for(thread, len(matrices) * num_rows):
        index, row = divmod(task, num_rows)
        adapter, depth = adapters.of_row[row], matrices[index].depth
        address, out = adapters.addresses[adapter, matrices[index].number], adapters.shrunk[index, row]
        if address and HAS_FLOAT16 and adapters.is_half:
            _shrink_row(x[row], _halves_at(address), adapters.ranks[adapter], depth, out)
        elif address:
            _shrink_row(x[row], _floats_at(address), adapters.ranks[adapter], depth, out)


@kernel
def _shrink_row(x: Floats, down: Stored, rank: int, depth: int, out: Floats) -> None:
    for k in range(0, rank, RANK_MULTIPLE):
        first = second = third = fourth = simd.splat(0.0)
        for column in range(0, depth, WIDTH):
            inputs, start = simd.load(x, column), k * depth + column
            for step in range(RANK_MULTIPLE):  # the next four rows of A, in order
                simd.prefetch(down, (k + RANK_MULTIPLE) * depth + RANK_MULTIPLE * column + step * WIDTH)
            first = first + inputs * simd.load(down, start)
            second = second + inputs * simd.load(down, start + depth)
            third = third + inputs * simd.load(down, start + 2 * depth)
            fourth = fourth + inputs * simd.load(down, start + 3 * depth)
        out[k], out[k + 1] = simd.sum_lanes(first), simd.sum_lanes(second)
        out[k + 2], out[k + 3] = simd.sum_lanes(third), simd.sum_lanes(fourth)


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
            first, offset = rank * (matrix.depth + panel * WIDTH), (row - start) * WIDTH
            if HAS_FLOAT16 and adapters.is_half:
                added = _expand_row(shrunk, _halves_at(address), rank, first)
            else:
                added = _expand_row(shrunk, _floats_at(address), rank, first)
            simd.store(sums, offset, simd.load(sums, offset) + added)


@kernel
def _expand_row(shrunk: Floats, up: Stored, rank: int, first: int) -> Vector:
    even = odd = simd.splat(0.0)
    for k in range(0, rank, 2):
        start = first + k * WIDTH
        simd.prefetch(up, start + rank * WIDTH)  # the next panel's
        simd.prefetch(up, start + (rank + 1) * WIDTH)
        even = even + simd.splat(shrunk[k]) * simd.load(up, start)
        odd = odd + simd.splat(shrunk[k + 1]) * simd.load(up, start + WIDTH)
    return even + odd
