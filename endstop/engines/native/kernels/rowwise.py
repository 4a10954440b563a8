"""Kernels that treat each token's row by itself. Rows are padded with zeros to a multiple of `WIDTH`."""

import numpy as np

from endstop.engines.native.batch import Floats, Indices
from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.simd import WIDTH, Stored, kernel
from endstop.engines.native.kernels.thread_pool import ThreadContext, parallel_for


@kernel
def copy_row(x: Stored, y: Stored) -> None:
    """Fills y from the start of x, whatever their dtypes."""
    for column in range(0, len(y), WIDTH):
        simd.store(y, column, simd.load(x, column))


@kernel
def normalise_row(x: Floats, weight: Floats, size: int, epsilon: float, y: Floats) -> None:
    """Writes the RMS norm of the row x to y, which may be x. Elements past `size` are padding."""
    squares = simd.splat(0.0)
    for column in range(0, len(weight), WIDTH):
        values = simd.load(x, column)
        squares = squares + values * values
    scale = simd.splat(1.0 / np.sqrt(simd.sum_lanes(squares) / size + epsilon))
    for column in range(0, len(weight), WIDTH):
        simd.store(y, column, simd.load(x, column) * scale * simd.load(weight, column))


@kernel
def rms_norm(
    thread: ThreadContext, x: Floats, rows: Indices, weight: Floats, size: int, epsilon: float, y: Floats
) -> None:
    """Sets y[i] to the RMS norm of x[rows[i]]."""
    for task in parallel_for(thread, len(rows)):
        normalise_row(x[rows[task]], weight, size, epsilon, y[task])


@kernel
def swiglu(thread: ThreadContext, gate_up: Floats, num_rows: int, y: Floats) -> None:
    """Computes y = silu(gate) * up, where a row of `gate_up` is the two side by side."""
    width = y.shape[1]
    for row in parallel_for(thread, num_rows):
        for column in range(0, width, WIDTH):
            gate = simd.load(gate_up, 2 * row * width + column)
            up = simd.load(gate_up, (2 * row + 1) * width + column)
            simd.store(y, row * width + column, gate * up / (simd.splat(1.0) + simd.exp(simd.splat(0.0) - gate)))
