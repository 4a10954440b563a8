"""Runs the Llama family on a GPU in about ten kernels a layer, where transformers' forward pass takes some forty."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from endstop.engines.native.batch import Batch, Floats
from endstop.engines.native.kv.allocator import KVLayout, LayerShape, PageAllocator
from endstop.engines.native.runners.cuda import rowwise
from endstop.engines.native.runners.cuda.attention import KernelAttention
from endstop.engines.native.runners.cuda.tables import StepTables
from endstop.models.attention import rotations, sliding_window
from endstop.models.families import FAMILIES, GELU


class _Linear(NamedTuple):
    weight: Tensor
    bias: Tensor | None

    def __call__(self, rows: Tensor) -> Tensor:
        return torch.nn.functional.linear(rows, self.weight, self.bias)


@dataclass(frozen=True, slots=True)
class _Layer:
    qkv: _Linear
    output: _Linear
    gate_and_up: _Linear
    down: _Linear
    norms: tuple[Tensor, Tensor]  # before attention, and before the MLP
    output_norms: tuple[Tensor | None, Tensor | None]  # after each of them, in a family that has such
    head_norms: Tensor | None
    rotation: Tensor
    window: int | None
    scale: float


class FusedCudaRunner:
    """A runner made of cuBLAS products and Triton kernels. It shares the weights of a transformers model."""

    path = "fused"
    takes_kernel = True

    @torch.no_grad()
    def __init__(self, model: Any) -> None:
        config, decoder = model.config, model.model
        self._family = FAMILIES[config.model_type]
        self._multipliers = self._family.multipliers(config)
        self._epsilon = float(config.rms_norm_eps)
        self._is_gelu = getattr(config, self._family.activation_key) == GELU
        self._embeddings, self._head = decoder.embed_tokens.weight, model.lm_head.weight
        self._final_norm = self._norm(decoder.norm)
        layer_rotations = torch.from_numpy(rotations(model))
        self._layers = [self._layer(*each) for each in zip(decoder.layers, layer_rotations, strict=True)]
        dim = decoder.layers[0].self_attn.head_dim
        self.kv_layout = KVLayout(len(self._layers) * (LayerShape(config.num_key_value_heads, dim, dim),), model.dtype)

    def run(self, batch: Batch, pool: PageAllocator) -> Floats:
        return self.run_on_device(batch, pool).float().cpu().numpy()

    def run_on_device(self, batch: Batch, pool: PageAllocator) -> Tensor:
        return self.run_tables(StepTables.of(batch, pool), pool)

    @torch.inference_mode()
    def run_tables(self, tables: StepTables, pool: PageAllocator) -> Tensor:
        attention, epsilon = KernelAttention(tables, pool), self._epsilon
        # A block's output is added by the kernel that normalises the next one's input. The embeddings are the first.
        update, update_norm = self._embeddings.index_select(0, tables.token_ids), None
        multiplier, residual = self._multipliers.embedding, torch.zeros_like(update, dtype=torch.float32)
        for layer, keys, values in zip(self._layers, pool.keys, pool.values, strict=True):
            normed = rowwise.add_and_norm(residual, update, update_norm, multiplier, layer.norms[0], epsilon)
            qkv, positions = layer.qkv(normed), tables.positions
            queries = rowwise.rotate_and_store(
                qkv, positions, layer.rotation, layer.head_norms, epsilon, keys, values, tables.slots
            )
            update = layer.output(attention.attend(queries, keys, values, layer.window, layer.scale).flatten(1))
            multiplier = self._multipliers.residual
            normed = rowwise.add_and_norm(residual, update, layer.output_norms[0], multiplier, layer.norms[1], epsilon)
            update = layer.down(rowwise.gate(layer.gate_and_up(normed), self._is_gelu))
            update_norm = layer.output_norms[1]
        normed = rowwise.add_and_norm(residual, update, update_norm, multiplier, self._final_norm, epsilon)
        logits = torch.nn.functional.linear(normed.index_select(0, tables.logit_rows), self._head)
        return logits if self._multipliers.logits == 1 else logits.mul_(self._multipliers.logits)

    def close(self) -> None:
        pass

    def _layer(self, module: Any, rotation: Tensor) -> _Layer:
        family, attention = self._family, module.self_attn
        first, second, *after = (self._norm(module.get_submodule(name)) for name in family.norms)
        head_norms = None
        if hasattr(attention, "q_norm"):
            head_norms = torch.stack([self._norm(attention.q_norm), self._norm(attention.k_norm)])
        return _Layer(
            qkv=_stacked(module, family.qkv),
            output=_stacked(module, ["self_attn.o_proj"]),
            gate_and_up=_stacked(module, family.mlp[:2]),
            down=_stacked(module, family.mlp[2:]),
            norms=(first, second),
            output_norms=(after[0], after[1]) if after else (None, None),
            head_norms=head_norms,
            rotation=rotation.to(first.device, copy=True),
            window=sliding_window(attention) if family.has_windows else None,
            scale=float(attention.scaling),
        )

    def _norm(self, module: Any) -> Tensor:
        weight: Tensor = module.weight.float() + self._family.norm_offset
        return weight


def _stacked(layer: Any, names: Sequence[str]) -> _Linear:
    """Returns some projections of one input as a single one. Their weights become views of it, to be held only once."""
    modules = [layer.get_submodule(name) for name in dict.fromkeys(names)]
    if len(modules) == 1:
        return _Linear(modules[0].weight, modules[0].bias)
    weight = torch.cat([module.weight for module in modules])
    for module, part in zip(modules, weight.split([len(module.weight) for module in modules]), strict=True):
        module.weight.data = part
    return _Linear(weight, None if modules[0].bias is None else torch.cat([module.bias for module in modules]))
