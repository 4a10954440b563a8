"""Emits the code that decodes each of GGUF's block types into registers, one group of 32 weights at a time."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from gguf import GGMLQuantizationType as WeightType
from llvmlite import ir

from endstop.engines.native.kernels.packing import PANEL_BLOCKS
from endstop.engines.native.kernels.registers import FLOATS, I16, I64, INTS, LANES, TAKES_UNSIGNED_BYTES, Register
from endstop.engines.native.kernels.simd import HAS_FLOAT16, WIDTH

_EACH_BYTE = 0x01010101


class Group(NamedTuple):
    """32 weights for each lane. A weight's value is `scale * (quant - zero) + minimum`."""

    quads: list[Register]  # 8, each with four quants in a lane
    bits: int
    scales: list[Register]  # one, or one for each half of the group
    zero: int = 0  # 0 or a power of two
    minimum: Register | None = None


@dataclass(frozen=True)
class Block:
    """Reads the fields of one block of a panel, for a register's worth of its rows."""

    builder: Any
    weight_type: WeightType
    address: Any  # of the block's first byte
    first_lane: Any

    def word(self, field: str, index: int) -> Register:
        return Register.load(self.builder, self._address(field, index), INTS)

    def half(self, field: str) -> Register:
        """Returns a float16 field as float32."""
        address = self._address(field, 0)
        if HAS_FLOAT16:
            return Register.load(self.builder, address, ir.VectorType(ir.HalfType(), LANES)).convert("fpext", FLOATS)
        # With its bits in a float32's places, it is short only of the difference between the exponents' biases.
        bits = Register.load(self.builder, address, ir.VectorType(I16, LANES)).convert("sext", INTS)
        return ((bits << 13) & ~0x70000000).convert("bitcast", FLOATS) * 2.0**112

    def _address(self, field: str, index: int) -> Any:
        fields = PANEL_BLOCKS[self.weight_type].fields
        assert fields is not None
        words, offset = fields[field][:2]
        word = self.builder.add(self.first_lane, I64(index * WIDTH))
        return self.builder.gep(
            self.address, [self.builder.add(self.builder.mul(word, I64(words.base.itemsize)), I64(offset))]
        )


def _bits(word: Register, start: int, count: int, to: int = 0) -> Register:
    """Returns `count` bits of each byte, from bit `start` on, moved to begin at bit `to`."""
    return (word >> (start - to)) & (((1 << count) - 1) << to) * _EACH_BYTE


def _nibbles(block: Block) -> list[Register]:
    return [_bits(block.word("low", index), start, 4) for start in (0, 4) for index in range(4)]


def _five_bit_quads(block: Block) -> list[Register]:
    # The product puts four neighbouring bits at bit 4 of the four bytes.
    fifths = [((block.word("high", 0) >> 4 * index) & 15) * 0x02040810 & 0x10101010 for index in range(8)]
    return [low | fifth for low, fifth in zip(_nibbles(block), fifths, strict=True)]


def _q8_0(block: Block, group: int) -> Group:
    quads = [block.word("low", index) for index in range(8)]
    if TAKES_UNSIGNED_BYTES:
        return Group([quad ^ 128 * _EACH_BYTE for quad in quads], 8, [block.half("scale")], zero=128)
    return Group(quads, 8, [block.half("scale")])


def _q4_k(block: Block, group: int) -> Group:
    """A group's scale and minimum are the block's, each times a 6-bit factor. Two groups share their bytes."""

    def factor(index: int) -> Register:
        byte = 8 * (group % 4)
        if group < 4:
            return ((block.word("factors", index) >> byte) & 63).to_floats()
        low = (block.word("factors", 2) >> (byte + 4 * index)) & 15
        return (low | (block.word("factors", index) >> (byte + 2)) & 48).to_floats()

    quads = [_bits(block.word("low", group // 2 * 8 + index), group % 2 * 4, 4) for index in range(8)]
    return Group(quads, 4, [block.half("scale") * factor(0)], minimum=block.half("min") * -1.0 * factor(1))


def _q5_k(block: Block, group: int) -> Group:
    low = _q4_k(block, group)
    quads = [quad | _bits(block.word("high", index), group, 1, to=4) for index, quad in enumerate(low.quads)]
    return low._replace(quads=quads, bits=5)


def _q6_k(block: Block, group: int) -> Group:
    """Each 16 weights have a signed 8-bit factor. Two groups share their low bytes, and four their high ones."""
    half, quarter = divmod(group, 4)
    quads = [
        _bits(block.word("low", 16 * half + quarter % 2 * 8 + index), quarter // 2 * 4, 4)
        | _bits(block.word("high", 8 * half + index), 2 * quarter, 2, to=4)
        for index in range(8)
    ]
    factors = [
        (block.word("factors", index // 4) << (24 - index % 4 * 8)) >> 24 for index in (2 * group, 2 * group + 1)
    ]
    return Group(quads, 6, [block.half("scale") * factor.to_floats() for factor in factors], zero=32)


# Each takes a block and the index of a group within it.
DECODERS: dict[WeightType, Callable[[Block, int], Group]] = {
    WeightType.Q4_0: lambda block, _: Group(_nibbles(block), 4, [block.half("scale")], zero=8),
    WeightType.Q4_1: lambda block, _: Group(_nibbles(block), 4, [block.half("scale")], minimum=block.half("min")),
    WeightType.Q5_0: lambda block, _: Group(_five_bit_quads(block), 5, [block.half("scale")], zero=16),
    WeightType.Q5_1: lambda block, _: Group(
        _five_bit_quads(block), 5, [block.half("scale")], minimum=block.half("min")
    ),
    WeightType.Q8_0: _q8_0,
    WeightType.Q4_K: _q4_k,
    WeightType.Q5_K: _q5_k,
    WeightType.Q6_K: _q6_k,
}
