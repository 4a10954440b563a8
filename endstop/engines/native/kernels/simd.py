"""A vector type for numba, as wide as suits the CPU, and the few operations that the kernels need.

A `Vector` is `WIDTH` float32 lanes, which LLVM spreads over several registers. A tile is a tuple of vectors that
stays in registers through a loop. Offsets count elements from the start of a C-contiguous array of any shape, and
nothing is bounds-checked: callers pad their rows to a multiple of `WIDTH`.
"""

import hashlib
import math
import operator
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import njit, types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic, models, overload, register_model
from numpy.typing import NDArray

_TRIPLE, _, FEATURES = cpu_target.target_context.codegen().magic_tuple()
IS_X86: bool = _TRIPLE.startswith("x86")
IS_ARM: bool = _TRIPLE.startswith(("aarch64", "arm64"))
HAS_FLOAT16: bool = not IS_X86 or "+f16c" in FEATURES

# A tall tile and its operands must fit the register file: 32 x 16 lanes with AVX-512, 16 x 8 with AVX2, 32 x 4 on Arm.
WIDTH, TALL_ROWS = (32, 8) if "+avx512f" in FEATURES else (16, 6)
SHORT_ROWS = 4  # fewer would be no faster: each sum would wait on its own previous step

# Kernels allocate nothing, so they run without numba's reference counts, which threads would contend for.
kernel = njit(nogil=True, error_model="numpy", _nrt=False, no_cpython_wrapper=True, no_cfunc_wrapper=True)

# Numba's disk cache notices edits to an entry point's own file alone, but it also keys on what a function closes over.
# So each entry point closes over this, and an edit to any kernel recompiles it.
SOURCES_DIGEST = hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()

Vector = Any
Tile = Any
Stored = NDArray[Any]  # of any dtype that `load` reads

_I32, _F32 = ir.IntType(32), ir.FloatType()
_FLOATS, _INTS = ir.VectorType(_F32, WIDTH), ir.VectorType(_I32, WIDTH)
_HALVES = ir.VectorType(ir.HalfType(), WIDTH)
_LARGEST_HALF = 65504.0


class _VectorType(types.Type):  # type: ignore[misc]
    def __init__(self) -> None:
        super().__init__(name=f"Vector{WIDTH}")


_VECTOR = _VectorType()
register_model(_VectorType)(lambda manager, numba_type: models.PrimitiveModel(manager, numba_type, _FLOATS))


def padded(size: int, multiple: int = WIDTH) -> int:
    """Returns `size` rounded up to a multiple."""
    return -(-size // multiple) * multiple


def aligned_zeros(shape: tuple[int, ...], dtype: Any = np.float32) -> Stored:
    """Returns an array of zeros that starts on a cache line, so that no vector straddles two.

    Numpy allocates it because numpy, unlike torch, asks for huge pages.
    """
    raw = np.zeros(math.prod(shape) * np.dtype(dtype).itemsize + 64, np.uint8)
    return np.ndarray(shape, dtype, raw, -raw.ctypes.data % 64)


def element_address(context: Any, builder: Any, array_type: Any, array: Any, offset: Any) -> Any:
    """Emits the address of the element at a flat `offset` in an array."""
    return builder.gep(context.make_array(array_type)(context, builder, array).data, [offset])


def call_llvm(builder: Any, name: str, result: Any, *args: Any, **options: Any) -> Any:
    """Emits a call to the LLVM intrinsic `name`, whose return type is `result`."""
    signature = ir.FunctionType(result, [arg.type for arg in args])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), args, **options)


def emit_prefetch(builder: Any, address: Any) -> None:
    """Emits a request for a line to come to the L2 cache, which can wait for more lines at once than the L1 can."""
    call_llvm(builder, "llvm.prefetch.p0", ir.VoidType(), address, _I32(0), _I32(2), _I32(1))


def _read(builder: Any, address: Any, value_type: Any) -> Any:
    return builder.load(builder.bitcast(address, value_type.as_pointer()), align=1)


def _shuffle(builder: Any, first: Any, second: Any, lanes: Any) -> Any:
    return builder.shuffle_vector(first, second, ir.VectorType(_I32, len(lanes))(list(lanes)))


def _splat(builder: Any, scalar: Any) -> Any:
    seed = builder.insert_element(_FLOATS(None), scalar, _I32(0))
    return _shuffle(builder, seed, seed, [0] * WIDTH)


def _multiply_add(builder: Any, left: Any, right: Any, addend: Any) -> Any:
    return call_llvm(builder, f"llvm.fmuladd.v{WIDTH}f32", _FLOATS, left, right, addend)


def _larger(builder: Any, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", left, right), left, right)


def _clamp(builder: Any, lanes: Any, floor: float, ceiling: float) -> Any:
    lanes = _larger(builder, _FLOATS(floor), lanes)
    return builder.select(builder.fcmp_ordered(">", lanes, _FLOATS(ceiling)), _FLOATS(ceiling), lanes)


@intrinsic
def splat(typing: Any, scalar: Any) -> Any:
    """Returns a vector with `scalar` in every lane."""
    return _VECTOR(types.float32), lambda context, builder, signature, args: _splat(builder, args[0])


@intrinsic
def load(typing: Any, array: Any, offset: Any) -> Any:
    """Returns `WIDTH` elements of the array as a float32 vector.

    Numba has no 16-bit floats, so int16 stands for float16 and uint16 for bfloat16. bfloat16 lanes are stored
    interleaved (0, WIDTH/2, 1, WIDTH/2 + 1, ...): one shift and one mask then widen them.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = element_address(context, builder, array, *args)
        if array.dtype == types.float32:
            return _read(builder, address, _FLOATS)
        if array.dtype == types.int16:
            return builder.fpext(_read(builder, address, _HALVES), _FLOATS)
        pair_type = ir.VectorType(_I32, WIDTH // 2)
        pairs = _read(builder, address, pair_type)
        low, high = builder.shl(pairs, pair_type(16)), builder.and_(pairs, pair_type(-1 << 16))
        return builder.bitcast(_shuffle(builder, low, high, range(WIDTH)), _FLOATS)

    return _VECTOR(array, types.int64), generate


@intrinsic
def load_halves(typing: Any, array: Any, first: Any, second: Any) -> Any:
    """Returns a vector whose halves start at two offsets of a float32 or float16 array."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        half_type = ir.VectorType(_F32 if array.dtype == types.float32 else ir.HalfType(), WIDTH // 2)
        halves = [_read(builder, element_address(context, builder, array, args[0], at), half_type) for at in args[1:]]
        if array.dtype != types.float32:
            halves = [builder.fpext(half, ir.VectorType(_F32, WIDTH // 2)) for half in halves]
        return _shuffle(builder, halves[0], halves[1], range(WIDTH))

    return _VECTOR(array, types.int64, types.int64), generate


@intrinsic
def store(typing: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Writes a vector to a float32 array, or to a float16 one (held as int16), clamped to float16's range."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        address, lanes = element_address(context, builder, array, args[0], args[1]), args[2]
        if array.dtype == types.int16:
            lanes = builder.fptrunc(_clamp(builder, lanes, -_LARGEST_HALF, _LARGEST_HALF), _HALVES)
        builder.store(lanes, builder.bitcast(address, lanes.type.as_pointer()), align=1)

    return types.void(array, types.int64, _VECTOR), generate


@intrinsic
def prefetch(typing: Any, array: Any, offset: Any) -> Any:
    """Asks for the cache lines that `load(array, offset)` would read. The offset may lie outside the array."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        start = builder.bitcast(element_address(context, builder, array, *args), cgutils.voidptr_t)
        for line in range(0, WIDTH * array.dtype.bitwidth // 8, 64):
            emit_prefetch(builder, builder.gep(start, [_I32(line)]))

    return types.void(array, types.int64), generate


def _lanewise(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """Returns an intrinsic that applies a binary operation to two vectors, lane by lane."""

    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        return _VECTOR(_VECTOR, _VECTOR), lambda context, builder, signature, args: emit(builder, *args)

    return apply


def _define_operator(python_operator: Any, emit: Callable[[Any, Any, Any], Any]) -> None:
    apply = _lanewise(emit)
    overload(python_operator)(lambda a, b: (lambda a, b: apply(a, b)) if a == b == _VECTOR else None)


maximum = _lanewise(_larger)
_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)


def _reduction(emit: Callable[[Any, Any, Any], Any]) -> Any:
    """Returns an intrinsic that folds a vector's lanes into one scalar with a binary operation."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        (lanes,) = args
        while (half := lanes.type.count // 2) > 0:
            halves = [_shuffle(builder, lanes, lanes, range(start, start + half)) for start in (0, half)]
            lanes = emit(builder, *halves)
        return builder.extract_element(lanes, _I32(0))

    return intrinsic(lambda typing, vector: (types.float32(_VECTOR), generate))


sum_lanes = _reduction(ir.IRBuilder.fadd)
max_lanes = _reduction(_larger)


@intrinsic
def exp(typing: Any, vector: Any) -> Any:
    """Returns e to the power of each lane, to float32's precision.

    Below -60 it gives 0, which keeps denormals out of sums.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        floor = -60.0
        x = _clamp(builder, args[0], floor, 87.0)
        # e^x = 2^n * e^r with |r| <= ln(2) / 2. ln(2) is taken off in two parts, so that the first is exact.
        n = call_llvm(builder, f"llvm.rint.v{WIDTH}f32", _FLOATS, builder.fmul(x, _FLOATS(1 / math.log(2))))
        coarse_ln2 = 355 / 512
        r = _multiply_add(builder, n, _FLOATS(-coarse_ln2), x)
        r = _multiply_add(builder, n, _FLOATS(coarse_ln2 - math.log(2)), r)
        series = _FLOATS(1 / math.factorial(7))
        for degree in reversed(range(7)):
            series = _multiply_add(builder, series, r, _FLOATS(1 / math.factorial(degree)))
        power = builder.shl(builder.add(builder.fptosi(n, _INTS), _INTS(127)), _INTS(23))
        result = builder.fmul(series, builder.bitcast(power, _FLOATS))
        return builder.select(builder.fcmp_ordered("<", args[0], _FLOATS(floor)), _FLOATS(0.0), result)

    return _VECTOR(_VECTOR), generate


def _zero_tile(num_rows: int) -> Any:
    tile_type = types.UniTuple(_VECTOR, num_rows)
    return intrinsic(lambda typing: (tile_type(), lambda context, *_: context.get_constant_null(tile_type)))


tall_tile = _zero_tile(TALL_ROWS)
short_tile = _zero_tile(SHORT_ROWS)
single_tile = _zero_tile(1)


@intrinsic
def add_scaled(typing: Any, tile: Any, array: Any, offset: Any, stride: Any, vector: Any) -> Any:
    """Returns the tile with `vector * array[offset + r * stride]` added to each row r."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        sums, address = args[0], element_address(context, builder, array, args[1], args[2])
        for row in range(tile.count):
            factor = _splat(builder, builder.load(address))
            total = _multiply_add(builder, factor, args[4], builder.extract_value(sums, row))
            sums = builder.insert_value(sums, total, row)
            address = builder.gep(address, [args[3]])
        return sums

    return tile(tile, array, types.int64, types.int64, _VECTOR), generate
