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
    thread: ThreadContext, x: Floats, num_rows: int, weight: Floats, size: int, epsilon: float, y: Floats
) -> None:
    for row in parallel_for(thread, num_rows):
        normalise_row(x[row], weight, size, epsilon, y[row])


@kernel
def add_rms_norm(
    thread: ThreadContext, x: Floats, num_rows: int, weight: Floats, size: int, epsilon: float, y: Floats
) -> None:
    """Normalises x in place, and adds it to y."""
    for row in parallel_for(thread, num_rows):
        normalise_row(x[row], weight, size, epsilon, x[row])
        for column in range(0, len(weight), WIDTH):
            simd.store(y[row], column, simd.load(y[row], column) + simd.load(x[row], column))


@kernel
def keep_rows(thread: ThreadContext, rows: Indices, first: Floats, second: Floats, labels: Indices) -> None:
    """Moves the given rows of three arrays to their tops. `rows` must be in increasing order. `labels` may be empty."""
    for task in parallel_for(thread, 2):
        x = second if task else first
        for index in range(len(rows)):
            copy_row(x[rows[index]], x[index])
            if task and len(labels):
                labels[index] = labels[rows[index]]
