"""The packed layout of a weight matrix, in each of the types that the kernels multiply.

The types are GGUF's. A row of a matrix is a run of blocks, and a block is a few fields of 2-byte or 4-byte words. A
panel is `WIDTH` rows, interleaved word by word, so that one load gives the same word of every row, and each lane of a
vector then sums one output feature. Packing only moves bytes: a matrix keeps its size and its values.
"""

from typing import Any

import numpy as np
from gguf import GGMLQuantizationType as WeightType
from numpy.typing import NDArray

from endstop.engines.native.batch import Indices
from endstop.engines.native.kernels.simd import WIDTH

Bytes = NDArray[np.uint8]

GROUP = 32  # the inputs that share one scale when they are rounded to int8. A matrix's rows are padded to this.

_HALF, _WORD = "<u2", "<u4"
_SCALE, _MIN = ("scale", _HALF, 1), ("min", _HALF, 1)
# Each field's name, word type and number of words.
_FIELDS = {
    WeightType.F32: [("value", _WORD, 1)],
    WeightType.F16: [("value", _HALF, 1)],
    WeightType.BF16: [("value", _HALF, 1)],
    WeightType.Q4_0: [_SCALE, ("low", _WORD, 4)],
    WeightType.Q4_1: [_SCALE, _MIN, ("low", _WORD, 4)],
    WeightType.Q5_0: [_SCALE, ("high", _WORD, 1), ("low", _WORD, 4)],
    WeightType.Q5_1: [_SCALE, _MIN, ("high", _WORD, 1), ("low", _WORD, 4)],
    WeightType.Q8_0: [_SCALE, ("low", _WORD, 8)],
    WeightType.Q4_K: [_SCALE, _MIN, ("factors", _WORD, 3), ("low", _WORD, 32)],
    WeightType.Q5_K: [_SCALE, _MIN, ("factors", _WORD, 3), ("high", _WORD, 8), ("low", _WORD, 32)],
    WeightType.Q6_K: [("low", _WORD, 32), ("high", _WORD, 16), ("factors", _WORD, 4), _SCALE],
}
FLOAT_TYPES = WeightType.F32, WeightType.F16, WeightType.BF16
QUANTISED_TYPES = tuple(each for each in _FIELDS if each not in FLOAT_TYPES)

_ROW_BLOCKS = {
    weight_type: np.dtype([(name, word, (count,)) for name, word, count in fields])
    for weight_type, fields in _FIELDS.items()
}
PANEL_BLOCKS: dict[WeightType, np.dtype[Any]] = {
    weight_type: np.dtype([(name, word, (count, WIDTH)) for name, word, count in fields])
    for weight_type, fields in _FIELDS.items()
}
# The row in each lane of a bfloat16 panel, in the order that `simd.load` expects.
_BFLOAT16_ROWS = np.arange(WIDTH).reshape(2, -1).T.ravel()
_BFLOAT16_LANES = _BFLOAT16_ROWS.argsort()


def pack(rows: Bytes, weight_type: WeightType) -> Bytes:
    """Returns a multiple of `WIDTH` rows as panels, [panels, bytes]."""
    blocks = rows.view(_ROW_BLOCKS[weight_type]).reshape(len(rows) // WIDTH, WIDTH, -1)
    panels = np.empty((len(blocks), blocks.shape[2]), PANEL_BLOCKS[weight_type])
    for name, _, _ in _FIELDS[weight_type]:
        words = blocks[name][:, _BFLOAT16_ROWS] if weight_type == WeightType.BF16 else blocks[name]
        panels[name] = words.transpose(0, 2, 3, 1)
    return panels.view(np.uint8)


def unpack(panels: Bytes, weight_type: WeightType, rows: Indices) -> Bytes:
    """Returns some of the rows that `pack` was given."""
    indices, lanes = np.divmod(rows, WIDTH)
    if weight_type == WeightType.BF16:
        lanes = _BFLOAT16_LANES[lanes]
    packed = panels.view(PANEL_BLOCKS[weight_type])
    blocks = np.empty((len(rows), packed.shape[1]), _ROW_BLOCKS[weight_type])
    for name, _, _ in _FIELDS[weight_type]:
        blocks[name] = packed[name][indices, :, :, lanes]
    return blocks.view(np.uint8)
