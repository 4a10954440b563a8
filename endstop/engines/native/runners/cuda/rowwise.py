"""Triton kernels for all that a Llama layer does between its matrix products and attention. They compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

_GATE_BLOCK = 1024


def add_and_norm(
    residual: Tensor, update: Tensor, update_norm: Tensor | None, multiplier: float, norm: Tensor, epsilon: float
) -> Tensor:
    """Adds a block's output to the float32 `residual` in place, and returns its RMS norm in the output's dtype.

    Both are [rows, hidden]. The output first goes through `update_norm`, if there is one, and the multiplier.
    """
    out, size = torch.empty_like(update), residual.shape[1]
    width = triton.next_power_of_2(size)
    add_and_norm_kernel[(len(out),)](
        *(out, residual, update, norm if update_norm is None else update_norm, norm, float(multiplier), epsilon),
        *(size, width, update_norm is not None),
        num_warps=max(1, min(8, width // 256)),  # with more, two warps could hold one element, and race to update it
    )
    return out


def rotate_and_store(
    qkv: Tensor,
    positions: Tensor,
    rotation: Tensor,
    head_norms: Tensor | None,
    epsilon: float,
    keys: Tensor,
    values: Tensor,
    slots: Tensor,
) -> Tensor:
    """Rotates the queries and keys, puts the keys and values in a layer of the KV pool, and returns the queries.

    A row of `qkv` has the query heads, the key heads and then the value heads. `rotation` is the rotary embedding's
    amplitude and then its frequencies. `head_norms` is the query and the key norm's weights, [2, dim].
    """
    num_kv_heads, num_slots, dim = keys.shape
    num_heads = qkv.shape[1] // dim - 2 * num_kv_heads
    queries = qkv.new_empty(len(qkv), num_heads, dim)
    rotate_and_store_kernel[len(qkv), num_heads + num_kv_heads](
        *(queries, keys, values, qkv, positions, slots, rotation, rotation if head_norms is None else head_norms),
        *(num_slots, epsilon, num_heads, num_kv_heads, dim, triton.next_power_of_2(dim)),
        *(len(rotation) - 1, head_norms is not None),
        num_warps=1,
    )
    return queries


def gate(gate_and_up: Tensor, is_gelu: bool) -> Tensor:
    """Takes [rows, 2 * size], and returns the first half's activation times the second half."""
    size = gate_and_up.shape[1] // 2
    out = gate_and_up.new_empty(len(gate_and_up), size)
    gate_kernel[len(out), triton.cdiv(size, _GATE_BLOCK)](out, gate_and_up, size, _GATE_BLOCK, is_gelu)
    return out


@triton.jit
def _rms_scale(vector: tl.tensor, size: tl.constexpr, epsilon: tl.float32) -> tl.tensor:
    return tl.rsqrt(tl.sum(vector * vector, 0) / size + epsilon)


@triton.jit
def add_and_norm_kernel(
    out: tl.tensor,
    residual: tl.tensor,
    update: tl.tensor,
    update_norm: tl.tensor,
    norm: tl.tensor,
    multiplier: tl.float32,
    epsilon: tl.float32,
    size: tl.constexpr,
    width: tl.constexpr,  # the size, rounded up to a power of two
    has_update_norm: tl.constexpr,
) -> None:
    features = tl.arange(0, width)
    offsets, is_real = tl.program_id(0).to(tl.int64) * size + features, features < size
    added = tl.load(update + offsets, is_real, 0.0).to(tl.float32)
    if has_update_norm:
        added *= _rms_scale(added, size, epsilon) * tl.load(update_norm + features, is_real, 0.0)
    state = tl.load(residual + offsets, is_real, 0.0) + multiplier * added
    tl.store(residual + offsets, state, is_real)
    tl.store(out + offsets, state * _rms_scale(state, size, epsilon) * tl.load(norm + features, is_real), is_real)


@triton.jit(do_not_specialize=["num_slots"])
def rotate_and_store_kernel(
    queries: tl.tensor,
    keys: tl.tensor,
    values: tl.tensor,
    qkv: tl.tensor,
    positions: tl.tensor,
    slots: tl.tensor,
    rotation: tl.tensor,
    head_norms: tl.tensor,
    num_slots: tl.int32,
    epsilon: tl.float32,
    num_heads: tl.constexpr,
    num_kv_heads: tl.constexpr,
    dim: tl.constexpr,
    width: tl.constexpr,
    num_pairs: tl.constexpr,  # feature i turns with feature i + num_pairs, and those after the pairs stay as they are
    has_head_norms: tl.constexpr,
) -> None:
    row, head = tl.program_id(0).to(tl.int64), tl.program_id(1)
    source = qkv + (row * (num_heads + 2 * num_kv_heads) + head) * dim
    features = tl.arange(0, width)
    is_real, is_first, is_rotated = features < dim, features < num_pairs, features < 2 * num_pairs
    partners = tl.where(is_first, features + num_pairs, features - num_pairs)
    own = tl.load(source + features, is_real, 0.0).to(tl.float32)
    other = tl.load(source + partners, is_rotated, 0.0).to(tl.float32)
    if has_head_norms:
        scale, norm = _rms_scale(own, dim, epsilon), head_norms + tl.where(head < num_heads, 0, dim)
        own *= scale * tl.load(norm + features, is_real, 0.0)
        other *= scale * tl.load(norm + partners, is_rotated, 0.0)
    angles = tl.load(positions + row) * tl.load(rotation + 1 + tl.minimum(features, partners), is_rotated, 0.0)
    rotated = tl.load(rotation) * (own * tl.cos(angles) + tl.where(is_first, -other, other) * tl.sin(angles))
    result = tl.where(is_rotated, rotated, own)

    slot = tl.load(slots + row)
    if head < num_heads:
        tl.store(queries + (row * num_heads + head) * dim + features, result, is_real)
    elif slot >= 0:
        target = ((head - num_heads).to(tl.int64) * num_slots + slot) * dim + features
        tl.store(keys + target, result, is_real)
        tl.store(values + target, tl.load(source + num_kv_heads * dim + features, is_real), is_real)


@triton.jit
def gate_kernel(
    out: tl.tensor, gate_and_up: tl.tensor, size: tl.constexpr, block: tl.constexpr, is_gelu: tl.constexpr
) -> None:
    row, features = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    source, is_real = gate_and_up + 2 * row * size + features, features < size
    gates = tl.load(source, is_real, 0.0).to(tl.float32)
    # GELU's tanh form is x * sigmoid(2 * sqrt(2 / pi) * (x + 0.044715 * x ** 3)), and SiLU is x * sigmoid(x).
    inner = 1.5957691216057308 * (gates + 0.044715 * gates * gates * gates) if is_gelu else gates
    ups = tl.load(source + size, is_real, 0.0).to(tl.float32)
    tl.store(out + row * size + features, gates * tl.sigmoid(inner) * ups, is_real)
