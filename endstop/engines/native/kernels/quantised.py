"""Multiplies quantised weights by inputs that are rounded to int8, with the CPU's integer dot product.

Each group of 32 inputs becomes a record of `RECORD_WORDS` words: eight quads, the group's scale, the total of its
rounded values, and the negated sums of its quants and of their first half. The total takes care of a weight type's
minimum, and the sums of its zero point.

A group of weights is decoded once and stays in registers while every row's record goes by. So one row takes the same
instructions, in the same order, as each of fifty, and its result does not depend on the rows beside it.
"""

from typing import Any

from gguf import GGML_QUANT_SIZES
from gguf import GGMLQuantizationType as WeightType
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

from endstop.engines.native.kernels.blocks import DECODERS, Block, Group
from endstop.engines.native.kernels.packing import GROUP, PANEL_BLOCKS
from endstop.engines.native.kernels.registers import FLOATS, I8, I32, I64, INTS, LANES, Register, dot
from endstop.engines.native.kernels.simd import WIDTH, call_llvm, element_address, emit_prefetch

RECORD_WORDS = 12
_SCALE, _TOTAL, _NEGATED_SUM, _NEGATED_FIRST_HALF = 8, 9, 10, 11  # their places in a record

# A group takes 8 registers for each register of output features, and AVX2 has only 16.
_REGISTERS_AT_ONCE = 1 if LANES == 8 else 2
_PREFETCH_BYTES = 16384
_CACHE_LINE_BYTES = 64


@intrinsic
def quantise_group(typing: Any, x: Any, offset: Any, records: Any, record_offset: Any) -> Any:
    """Writes the record of the 32 inputs at `offset`. The largest becomes 127 or -127."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        single, record = ir.FloatType(), element_address(context, builder, records, args[2], args[3])
        floats, ints = ir.VectorType(single, GROUP), ir.VectorType(I32, GROUP)
        values = Register.load(builder, element_address(context, builder, x, args[0], args[1]), floats)
        # Magnitudes are ordered as their bits are, and that way a NaN reaches the scale.
        magnitudes = values.convert("bitcast", ints) & 0x7FFFFFFF
        peak = magnitudes.call(f"llvm.vector.reduce.smax.v{GROUP}i32", I32).convert("bitcast", single).value
        inverse = builder.fdiv(single(127.0), builder.fadd(peak, single(1e-30)))
        seed = builder.insert_element(floats(None), inverse, I32(0))
        scaled = Register(builder, builder.fmul(values.value, builder.shuffle_vector(seed, seed, ints(None))))
        quants = scaled.call(f"llvm.rint.v{GROUP}f32", floats).convert("fptosi", ints)
        quants.convert("trunc", ir.VectorType(I8, GROUP)).store(record)

        sums = []
        for start in (0, GROUP // 2):
            lanes = ir.VectorType(I32, GROUP // 2)(list(range(start, start + GROUP // 2)))
            half = builder.shuffle_vector(quants.value, quants.value, lanes)
            sums.append(call_llvm(builder, f"llvm.vector.reduce.add.v{GROUP // 2}i32", I32, half))
        scale, whole = builder.fmul(peak, single(1 / 127)), builder.add(*sums)
        for place, word in {
            _SCALE: scale,
            _TOTAL: builder.fmul(scale, builder.sitofp(whole, single)),
            _NEGATED_SUM: builder.neg(whole),
            _NEGATED_FIRST_HALF: builder.neg(sums[0]),
        }.items():
            Register(builder, word).store(builder.gep(record, [I64(place)]))

    return types.void(x, types.int64, records, types.int64), generate


@intrinsic
def add_panel_product(
    typing: Any, weight_type: Any, panel: Any, depth: Any, records: Any, num_rows: Any, sums: Any
) -> Any:
    """Adds the product of a panel of quantised weights and some rows of `depth` inputs to `sums`, [rows, WIDTH].

    `records` is [groups, rows, RECORD_WORDS], flattened.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        panel_at, records_at, sums_at = (
            element_address(context, builder, signature.args[index], args[index], I64(0)) for index in (1, 3, 5)
        )
        end = builder.append_basic_block()
        switch = builder.switch(args[0], end)
        for each in DECODERS:
            switch.add_case(I64(int(each)), case := builder.append_basic_block())
            builder.position_at_end(case)
            _emit_panel(builder, each, panel_at, args[2], records_at, args[4], sums_at)
            builder.branch(end)
        builder.position_at_end(end)

    return types.void(types.int64, panel, types.int64, records, types.int64, sums), generate


def _emit_panel(
    builder: Any, weight_type: WeightType, panel: Any, depth: Any, records: Any, num_rows: Any, sums: Any
) -> None:
    block_size, block_bytes = GGML_QUANT_SIZES[weight_type][0], PANEL_BLOCKS[weight_type].itemsize
    num_groups, lanes_at_once = block_size // GROUP, _REGISTERS_AT_ONCE * LANES
    num_parts = WIDTH // lanes_at_once
    group_words = builder.mul(num_rows, I64(RECORD_WORDS))
    with (
        cgutils.for_range(builder, builder.udiv(depth, I64(block_size))) as blocks,
        cgutils.for_range(builder, I64(num_parts)) as parts,
    ):
        address = _step(builder, panel, blocks.index, block_bytes)
        first_lane = builder.mul(parts.index, I64(lanes_at_once))
        readers = [
            Block(builder, weight_type, address, builder.add(first_lane, I64(index * LANES)))
            for index in range(_REGISTERS_AT_ONCE)
        ]
        # Each pass over a group asks for its share of a later block, so that the requests are evenly spaced.
        share = block_bytes // (num_parts * num_groups)
        upcoming = _step(builder, builder.gep(address, [I64(_PREFETCH_BYTES)]), parts.index, share * num_groups)
        for group in range(num_groups):
            for line in range(0, share, _CACHE_LINE_BYTES):
                emit_prefetch(builder, builder.gep(upcoming, [I64(group * share + line)]))
            decoded = [DECODERS[weight_type](reader, group) for reader in readers]
            group_index = builder.add(builder.mul(blocks.index, I64(num_groups)), I64(group))
            first_record = builder.gep(records, [builder.mul(group_index, group_words)])
            with cgutils.for_range(builder, num_rows) as rows:
                record = _step(builder, first_record, rows.index, RECORD_WORDS)
                _emit_row(builder, decoded, record, builder.gep(_step(builder, sums, rows.index, WIDTH), [first_lane]))


def _emit_row(builder: Any, decoded: list[Group], record: Any, sums: Any) -> None:
    """Adds one group's share of one row's products to that row's sums."""

    def read(place: int, value_type: Any = INTS) -> Register:
        return Register.broadcast(builder, builder.gep(record, [I64(place)]), value_type)

    inputs, input_scale = [read(place) for place in range(8)], read(_SCALE, FLOATS)
    negated_sum, negated_half, total = read(_NEGATED_SUM), read(_NEGATED_FIRST_HALF), read(_TOTAL, FLOATS)
    for index, (quads, bits, scales, zero, minimum) in enumerate(decoded):
        address = builder.gep(sums, [I64(index * LANES)])
        result = Register.load(builder, address, FLOATS)
        if minimum is not None:
            result = minimum.multiply_add(total, result)
        if len(scales) == 1:
            product = dot(negated_sum * zero, quads, inputs, bits).to_floats()
            result = product.multiply_add(scales[0] * input_scale, result)
        else:
            first = dot(negated_half * zero, quads[:4], inputs[:4], bits).to_floats()
            second = dot((negated_sum - negated_half) * zero, quads[4:], inputs[4:], bits).to_floats()
            result = first.multiply_add(scales[0], second * scales[1]).multiply_add(input_scale, result)
        result.store(address)


def _step(builder: Any, address: Any, count: Any, stride: int) -> Any:
    """Emits the address that is `count` strides on."""
    return builder.gep(address, [builder.mul(count, I64(stride))])
