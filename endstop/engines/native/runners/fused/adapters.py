"""Lays LoRA adapters out for the fused kernels."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from gguf import GGMLQuantizationType as WeightType

from endstop.engines.native.adapters import NO_ADAPTER, Factors, LoadedAdapters
from endstop.engines.native.batch import Indices
from endstop.engines.native.kernels.lora import MAX_MATRICES, RANK_MULTIPLE, AdapterTable
from endstop.engines.native.kernels.simd import HAS_FLOAT16, WIDTH, Stored, aligned_zeros, padded
from endstop.engines.native.runners.fused.matrices import MatrixPlan


class PackedAdapter(NamedTuple):
    rank: int
    buffer: Stored
    addresses: Indices  # as a row of `AdapterTable.addresses`


def pack_adapter(factors: Factors, plans: Sequence[MatrixPlan]) -> PackedAdapter:
    """`plans` are those of all the model's matrices, by number. The factors get the same padding as their layers."""
    own_rank = len(next(iter(factors.values()))[0])
    rank = padded(own_rank, RANK_MULTIPLE)
    sizes = [rank * (plan.depth + plan.num_panels * WIDTH) if plan.name in factors else 0 for plan in plans]
    buffer = aligned_zeros((sum(sizes),), np.float16 if _is_half(plans) else np.float32)
    addresses = np.zeros(len(plans), np.int64)
    for number, (plan, part) in enumerate(zip(plans, np.split(buffer, np.cumsum(sizes)), strict=False)):
        if plan.name in factors:
            down, up = (factor.numpy() for factor in factors[plan.name])
            part[: own_rank * plan.depth].reshape(own_rank, -1)[:, : plan.num_columns] = down
            runs = up[plan.start : plan.start + plan.num_rows].reshape(-1, plan.run, own_rank)
            runs = np.pad(runs, ((0, 0), (0, padded(plan.run) - plan.run), (0, rank - own_rank)))
            part[rank * plan.depth :] = runs.reshape(-1, WIDTH, rank).transpose(0, 2, 1).ravel()
            addresses[number] = part.ctypes.data
    return PackedAdapter(rank, buffer, addresses)


def _is_half(plans: Sequence[MatrixPlan]) -> bool:
    """Reading the adapters is most of their cost. float16 rounds less than merging into 16-bit weights would."""
    return HAS_FLOAT16 and plans[0].weight_type != WeightType.F32


def adapter_table(row_adapters: Indices, loaded: LoadedAdapters, plans: Sequence[MatrixPlan]) -> AdapterTable:
    """Returns the table for a batch whose rows have these adapters' numbers."""
    if not row_adapters.any():
        return AdapterTable.empty()
    numbers, of_row = np.unique(row_adapters, return_inverse=True)
    ranks, addresses = np.zeros(len(numbers), np.int64), np.zeros((len(numbers), len(plans)), np.int64)
    for index, number in enumerate(numbers.tolist()):
        if number != NO_ADAPTER:
            ranks[index], _, addresses[index] = loaded.weights(number)
    shrunk = np.empty((MAX_MATRICES, len(of_row), ranks.max()), np.float32)
    return AdapterTable(of_row, ranks, addresses, shrunk, _is_half(plans))
