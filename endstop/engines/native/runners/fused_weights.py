"""Lays a transformers Llama-family model out for the fused kernels."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from endstop.engines.native.batch import Floats
from endstop.engines.native.kernels.heads import Heads
from endstop.engines.native.kernels.linear import Projection, pack
from endstop.engines.native.kernels.llama import LlamaWeights
from endstop.engines.native.kernels.simd import aligned_zeros, padded
from endstop.models.attention import sliding_window

_NO_WINDOW = 1 << 40

_Affine = tuple[Tensor, Tensor]  # weight and bias


@torch.no_grad()
def pack_model(model: Any, quantise: bool) -> LlamaWeights:
    """Returns the model's weights in the kernels' layout. With `quantise`, the linear layers become int8."""
    config, layers = model.config, model.model.layers
    attentions = [layer.self_attn for layer in layers]
    head_size, mlp_size = attentions[0].head_dim, config.intermediate_size

    def qkv(layer: Any) -> _Affine:
        return _concat_linears([layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj], head_size)

    def output(layer: Any) -> _Affine:
        weight, bias = _affine(layer.self_attn.o_proj)
        return _pad_blocks(weight.T, head_size).T, bias

    def gate_up(layer: Any) -> _Affine:
        return _concat_linears([layer.mlp.gate_proj, layer.mlp.up_proj], mlp_size)

    def head_norms(attention: Any) -> Floats:
        return (
            _stack_norms([attention.q_norm, attention.k_norm])
            if hasattr(attention, "q_norm")
            else np.zeros((2, 0), "f")
        )

    return LlamaWeights(
        hidden_size=config.hidden_size,
        epsilon=float(config.rms_norm_eps),
        heads=Heads(
            num_kv_heads=config.num_key_value_heads,
            group=config.num_attention_heads // config.num_key_value_heads,
            size=head_size,
            scale=float(attentions[0].scaling),
            norm_epsilon=float(config.rms_norm_eps),
        ),
        windows=np.array([_window(attention) for attention in attentions], np.int64),
        attention_norm=_stack_norms(layer.input_layernorm for layer in layers),
        qkv=_pack_layers(layers, qkv, quantise),
        head_norms=np.stack([head_norms(attention) for attention in attentions]),
        output=_pack_layers(layers, output, quantise),
        mlp_norm=_stack_norms(layer.post_attention_layernorm for layer in layers),
        gate_up=_pack_layers(layers, gate_up, quantise),
        down=_pack_layers(layers, lambda layer: _affine(layer.mlp.down_proj), quantise),
        final_norm=_stack_norms([model.model.norm])[0],
        head=pack(*_affine(model.lm_head), quantise),
    )


def _window(attention: Any) -> int:
    """Returns an attention layer's sliding window, or `_NO_WINDOW`."""
    # Llama's own code ignores a `sliding_window` that a converted checkpoint's config happens to carry.
    if attention.config.model_type == "llama":
        return _NO_WINDOW
    return sliding_window(attention) or _NO_WINDOW


def _affine(linear: Any) -> _Affine:
    return linear.weight, torch.zeros(len(linear.weight)) if linear.bias is None else linear.bias


def _pad_blocks(tensor: Tensor, block_size: int) -> Tensor:
    """Pads each run of `block_size` rows with zeros, so that each starts on a SIMD vector's boundary."""
    blocks = tensor.unflatten(0, (-1, block_size))
    padding = blocks.new_zeros(len(blocks), padded(block_size) - block_size, *tensor.shape[1:])
    return torch.cat([blocks, padding], dim=1).flatten(0, 1)


def _concat_linears(linears: list[Any], block_size: int) -> _Affine:
    weights, biases = zip(*map(_affine, linears), strict=True)
    return _pad_blocks(torch.cat(weights), block_size), _pad_blocks(torch.cat(biases), block_size)


def _vector(tensor: Tensor) -> Floats:
    return _pad_blocks(tensor.float(), len(tensor)).numpy()


def _stack_norms(norms: Iterable[Any]) -> Floats:
    return np.stack([_vector(norm.weight) for norm in norms])


def _pack_layers(layers: Any, read: Callable[[Any], _Affine], quantise: bool) -> Projection:
    """Packs and stacks what `read` gives for each layer, one at a time, so the model is never in memory three times."""
    stacks: list[Floats] = []
    for index, layer in enumerate(layers):
        parts = pack(*read(layer), quantise)
        stacks = stacks or [aligned_zeros((len(layers), *part.shape[1:]), part.dtype) for part in parts]
        for stack, part in zip(stacks, parts, strict=True):
            stack[index] = part[0]
    return Projection(*stacks)
