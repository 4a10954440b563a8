"""Emits LLVM code on single registers of 32-bit lanes, and the CPU's integer dot product on them.

A lane holds a quad: four consecutive 8-bit weights of one output feature, or the four inputs that they multiply.
"""

from dataclasses import dataclass
from functools import reduce
from typing import Any, Self

from llvmlite import ir

from endstop.engines.native.kernels.simd import FEATURES, IS_ARM, call_llvm

if "+avx512bw" in FEATURES:
    LANES, _HAS_VNNI = 16, "+avx512vnni" in FEATURES
elif "+avx2" in FEATURES:
    LANES, _HAS_VNNI = 8, "+avxvnni" in FEATURES
else:
    LANES, _HAS_VNNI = 4, False

I8, I16, I32, I64 = (ir.IntType(bits) for bits in (8, 16, 32, 64))
INTS, FLOATS = ir.VectorType(I32, LANES), ir.VectorType(ir.FloatType(), LANES)
_BYTES, _SHORTS = ir.VectorType(I8, 4 * LANES), ir.VectorType(I16, 2 * LANES)
_LARGEST_INPUT, _LARGEST_SHORT = 127, 32767
_LONGEST_CHAIN = 4  # of dot products that each wait for the one before. The CPU overlaps short chains better.

# VNNI alone takes 8-bit weights as unsigned. Weights of fewer bits read the same either way.
TAKES_UNSIGNED_BYTES = _HAS_VNNI


@dataclass(frozen=True)
class Register:
    """A register of integers or floats. Its operators emit the instruction, and a number stands for a constant."""

    builder: Any
    value: Any

    @classmethod
    def load(cls, builder: Any, address: Any, value_type: Any) -> Self:
        return cls(builder, builder.load(builder.bitcast(address, value_type.as_pointer()), align=1))

    @classmethod
    def broadcast(cls, builder: Any, address: Any, value_type: Any) -> Self:
        """Loads one element into every lane."""
        element = cls.load(builder, address, value_type.element).value
        seed = builder.insert_element(value_type(None), element, I32(0))
        return cls(builder, builder.shuffle_vector(seed, seed, INTS(None)))

    def store(self, address: Any) -> None:
        self.builder.store(self.value, self.builder.bitcast(address, self.value.type.as_pointer()), align=1)

    def __add__(self, other: Self | int) -> Self:
        return self._emit("fadd" if self.value.type == FLOATS else "add", other)

    def __sub__(self, other: Self) -> Self:
        return self._emit("fsub" if self.value.type == FLOATS else "sub", other)

    def __mul__(self, other: Self | float) -> Self:
        return self._emit("fmul" if self.value.type == FLOATS else "mul", other)

    def __and__(self, other: Self | int) -> Self:
        return self._emit("and_", other)

    def __or__(self, other: Self | int) -> Self:
        return self._emit("or_", other)

    def __xor__(self, other: Self | int) -> Self:
        return self._emit("xor", other)

    def __lshift__(self, bits: int) -> Self:
        return self._emit("shl", bits)

    def __rshift__(self, bits: int) -> Self:
        """Shifts right and keeps the sign, or shifts left if `bits` is negative."""
        return self._emit("ashr", bits) if bits >= 0 else self << -bits

    def to_floats(self) -> Self:
        return self.convert("sitofp", FLOATS)

    def convert(self, instruction: str, value_type: Any) -> Self:
        return type(self)(self.builder, getattr(self.builder, instruction)(self.value, value_type))

    def multiply_add(self, factor: Self, addend: Self) -> Self:
        return self.call(f"llvm.fmuladd.v{LANES}f32", FLOATS, factor, addend)

    def call(self, name: str, result: Any, *others: Self) -> Self:
        """Calls an LLVM intrinsic with this register as its first argument."""
        return type(self)(self.builder, call_llvm(self.builder, name, result, *(it.value for it in (self, *others))))

    def _emit(self, instruction: str, other: Self | float) -> Self:
        operand = other.value if isinstance(other, Register) else self.value.type(other)
        return type(self)(self.builder, getattr(self.builder, instruction)(self.value, operand))


def dot(start: Register, weights: list[Register], inputs: list[Register], bits: int) -> Register:
    """Returns `start` plus, in each lane, the sum of each weight's product with its input. It is exact on every CPU.

    The inputs are signed, from -127 to 127. Weights of 8 bits are signed too, unless `TAKES_UNSIGNED_BYTES`.
    """
    if LANES > 4 and not _HAS_VNNI:
        return _dot_through_shorts(start, weights, inputs, bits)
    if len(weights) > _LONGEST_CHAIN:
        rest = dot(start * 0, weights[_LONGEST_CHAIN:], inputs[_LONGEST_CHAIN:], bits)
        return dot(start, weights[:_LONGEST_CHAIN], inputs[:_LONGEST_CHAIN], bits) + rest
    for weight, value in zip(weights, inputs, strict=True):
        if _HAS_VNNI:
            start = start.call(f"llvm.x86.avx512.vpdpbusd.{32 * LANES}", INTS, weight, value)
        elif IS_ARM and "+dotprod" in FEATURES:
            start = start.call("llvm.aarch64.neon.sdot.v4i32.v16i8", INTS, _as_bytes(weight), _as_bytes(value))
        else:
            for shift in (0, 8, 16, 24):
                start += ((weight << shift) >> 24) * ((value << shift) >> 24)
    return start


def _dot_through_shorts(start: Register, weights: list[Register], inputs: list[Register], bits: int) -> Register:
    """Does `dot` without VNNI: `vpmaddubsw` sums pairs in 16 bits, and `vpmaddwd` widens them before they overflow."""
    sum_pairs, widen = "llvm.x86.avx2.pmadd.ub.sw", "llvm.x86.avx2.pmadd.wd"
    if LANES == 16:
        sum_pairs, widen = "llvm.x86.avx512.pmaddubs.w.512", "llvm.x86.avx512.pmaddw.d.512"
    products = []
    for weight, value in zip(map(_as_bytes, weights), map(_as_bytes, inputs), strict=True):
        if bits == 8:  # a pair of unsigned bytes' products would saturate, so each weight's sign moves to its input
            weight, value = _with_sign_of(weight, weight), _with_sign_of(value, weight)
        products.append(weight.call(sum_pairs, _SHORTS, value))
    run = _LARGEST_SHORT // (2 * _LARGEST_INPUT * min(2**bits - 1, 128))
    ones = Register(start.builder, _SHORTS(1))
    for first in range(0, len(products), run):
        shorts = reduce(Register.__add__, products[first : first + run])
        start += shorts.call(widen, INTS, ones)
    return start


def _as_bytes(register: Register) -> Register:
    return register.convert("bitcast", _BYTES)


def _with_sign_of(values: Register, signs: Register) -> Register:
    """Negates each byte of `values` whose byte of `signs` is negative."""
    if LANES == 8:
        return values.call("llvm.x86.avx2.psign.b", _BYTES, signs)
    builder = values.builder
    is_negative = builder.icmp_signed("<", signs.value, _BYTES(0))
    return Register(builder, builder.select(is_negative, builder.neg(values.value), values.value))
