"""Chooses the type in which each weight matrix is kept, and converts and packs it piece by piece."""

import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as WeightType

from endstop.engines.native.batch import Floats
from endstop.engines.native.kernels.linear import MATRIX, Matrices, Weights
from endstop.engines.native.kernels.packing import FLOAT_TYPES, GROUP, QUANTISED_TYPES, Bytes, pack
from endstop.engines.native.kernels.simd import HAS_FLOAT16, WIDTH, padded
from endstop.engines.native.runners.fused.cache import in_memory
from endstop.engines.native.runners.fused.sources import TensorSource
from endstop.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

# Returns the packed weights, given a description of their layout, their size, and a way to make them.
Store = Callable[[str, int, Callable[[], Iterable[Bytes]]], Bytes]

_PIECE_WEIGHTS = 1 << 19  # small enough for a conversion's temporaries to stay in the caches
# float32 is not here: sums are float32 whatever the weights are stored as, so widening them would change nothing.
_DTYPES = {"float16": WeightType.F16, "bfloat16": WeightType.BF16, "int8": WeightType.Q8_0, "int4": WeightType.Q4_0}


def kept_type(stored: WeightType, dtype: str) -> WeightType:
    """Returns the type for a matrix. `dtype` changes only float weights, since rounding twice would add two errors."""
    if stored in QUANTISED_TYPES:
        return stored
    if stored not in FLOAT_TYPES:
        return WeightType.Q8_0
    kept = _DTYPES.get(dtype, stored)
    return WeightType.F32 if kept == WeightType.F16 and not HAS_FLOAT16 else kept


@dataclass(frozen=True, slots=True)
class MatrixPlan:
    """Some rows of a checkpoint's tensor, which make one linear layer."""

    name: str  # without ".weight"
    start: int
    num_rows: int
    num_columns: int
    run: int  # each run of this many rows, such as a head, is padded with zeros to a multiple of `WIDTH`
    weight_type: WeightType
    has_bias: bool

    @property
    def depth(self) -> int:
        return padded(self.num_columns, GROUP)

    @property
    def num_panels(self) -> int:
        return self.num_rows // self.run * padded(self.run) // WIDTH

    @property
    def panel_bytes(self) -> int:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[self.weight_type]
        return WIDTH * self.depth // block_size * block_bytes

    def bias(self, source: TensorSource) -> Floats:
        """Returns the layer's padded bias, which is zeros if it has none."""
        if not self.has_bias:
            return np.zeros(self.num_panels * WIDTH, np.float32)
        runs = source.read_vector(f"{self.name}.bias")[self.start : self.start + self.num_rows].reshape(-1, self.run)
        return np.pad(runs, ((0, 0), (0, padded(self.run) - self.run))).ravel()

    def pieces(self, source: TensorSource) -> Iterator[Bytes]:
        """Yields the packed panels in order, a few at a time."""
        name, step = f"{self.name}.weight", padded(max(1, _PIECE_WEIGHTS // self.depth))
        run = self.run if self.run % WIDTH else self.num_rows
        for run_start in range(self.start, self.start + self.num_rows, run):
            for start in range(run_start, run_start + run, step):
                rows = source.read_rows(name, start, min(start + step, run_start + run))
                rows = self._convert(rows, source.type(name))
                # In every type, a block of zero bytes has zero weights.
                spare_rows, spare_bytes = -len(rows) % WIDTH, self.panel_bytes // WIDTH - rows.shape[1]
                if spare_rows or spare_bytes:
                    rows = np.pad(rows, ((0, spare_rows), (0, spare_bytes)))
                yield pack(rows, self.weight_type)

    def _convert(self, rows: Bytes, stored: WeightType) -> Bytes:
        if stored == self.weight_type:
            return rows
        try:
            values = gguf.dequantize(rows, stored)
        except NotImplementedError:
            raise ConfigError(
                f"The weights of {self.name} have the type {stored.name}, which cannot be read."
            ) from None
        values = np.pad(values, ((0, 0), (0, self.depth - self.num_columns)))
        if self.weight_type == WeightType.BF16:  # torch is several times as fast at this one
            return torch.from_numpy(values).bfloat16().view(torch.uint8).numpy()
        return gguf.quantize(values, self.weight_type).view(np.uint8)


def pack_matrices(plans: list[MatrixPlan], source: TensorSource, store: Store | None) -> tuple[Matrices, Weights]:
    """Packs the matrices into one buffer, in the order of their plans. With no `store`, it is in private memory."""
    stored_types = {source.type(f"{plan.name}.weight") for plan in plans}
    if widened := sorted(each.name for each in stored_types - {*FLOAT_TYPES, *QUANTISED_TYPES}):
        logger.warning("The kernels lack %s, so those weights are widened to Q8_0.", " and ".join(widened))

    matrices, offset, bias_offset = np.zeros(len(plans), MATRIX), 0, 0
    for index, plan in enumerate(plans):
        sizes = plan.num_panels, plan.panel_bytes, plan.depth
        matrices[index] = (plan.weight_type, offset, *sizes, bias_offset, index, 0, 1)
        offset += plan.num_panels * plan.panel_bytes
        bias_offset += plan.num_panels * WIDTH

    def pieces() -> Iterator[Bytes]:
        for plan in plans:
            yield from plan.pieces(source)

    packed = store(repr((WIDTH, plans)), offset, pieces) if store else in_memory(offset, pieces())
    return matrices, Weights.of(packed, np.concatenate([plan.bias(source) for plan in plans]))
