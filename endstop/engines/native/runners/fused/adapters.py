"""Lays LoRA adapters out for the fused kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from endstop.engines.native.adapters import NO_ADAPTER, Factors, LoadedAdapters
from endstop.engines.native.batch import Floats, Indices
from endstop.engines.native.kernels.lora import MAX_MATRICES, AdapterTable
from endstop.engines.native.kernels.simd import WIDTH, aligned_zeros, padded
from endstop.engines.native.runners.fused.matrices import MatrixPlan


class PackedAdapter(NamedTuple):
    rank: int
    buffer: Floats
    addresses: Indices  # as a row of `AdapterTable.addresses`


def pack_adapter(factors: Factors, plans: Sequence[MatrixPlan]) -> PackedAdapter:
    """`plans` are those of all the model's matrices, by number. The factors get the same padding as their layers."""
    rank = len(next(iter(factors.values()))[0])
    sizes = [rank * (plan.depth + plan.num_panels * WIDTH) if plan.name in factors else 0 for plan in plans]
    buffer, addresses = aligned_zeros((sum(sizes),)), np.zeros(len(plans), np.int64)
    for number, (plan, part) in enumerate(zip(plans, np.split(buffer, np.cumsum(sizes)), strict=False)):
        if plan.name in factors:
            down, up = (factor.numpy() for factor in factors[plan.name])
            part[: rank * plan.depth].reshape(rank, -1)[:, : plan.num_columns] = down
            runs = up[plan.start : plan.start + plan.num_rows].reshape(-1, plan.run, rank)
            panels = np.pad(runs, ((0, 0), (0, padded(plan.run) - plan.run), (0, 0))).reshape(-1, WIDTH, rank)
            part[rank * plan.depth :] = panels.transpose(0, 2, 1).ravel()
            addresses[number] = part.ctypes.data
    return PackedAdapter(rank, buffer, addresses)


def adapter_table(row_adapters: Indices, loaded: LoadedAdapters, num_matrices: int) -> AdapterTable:
    """Returns the table for a batch whose rows have these adapters' numbers."""
    if not row_adapters.any():
        return AdapterTable.empty()
    numbers, of_row = np.unique(row_adapters, return_inverse=True)
    ranks, addresses = np.zeros(len(numbers), np.int64), np.zeros((len(numbers), num_matrices), np.int64)
    for index, number in enumerate(numbers.tolist()):
        if number != NO_ADAPTER:
            ranks[index], _, addresses[index] = loaded.weights(number)
    return AdapterTable(of_row, ranks, addresses, np.empty((MAX_MATRICES, len(of_row), ranks.max()), np.float32))
