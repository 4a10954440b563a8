"""Lays a model out for the fused kernels, from its config, its `Family` and a source of its tensors."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import numpy as np

from endstop.engines.native.batch import Floats
from endstop.engines.native.kernels.heads import Heads
from endstop.engines.native.kernels.linear import Matrices
from endstop.engines.native.kernels.llama import LlamaWeights
from endstop.engines.native.kernels.packing import FLOAT_TYPES, GROUP
from endstop.engines.native.kernels.simd import WIDTH, padded
from endstop.engines.native.runners.fused.matrices import MatrixPlan, Store, kept_type, pack_matrices
from endstop.engines.native.runners.fused.sources import TensorSource
from endstop.models.attention import rotations, sliding_window
from endstop.models.families import FAMILIES, GELU
from endstop.protocol.errors import ConfigError

_NO_WINDOW = 1 << 40
_EMBEDDINGS, _HEAD = "model.embed_tokens", "lm_head"


@dataclass(frozen=True, slots=True)
class PackedModel:
    decoder: LlamaWeights
    embeddings: Matrices  # one. Its scale is the model's multiplier.
    image_multiplier: float
    num_logits: int
    frequencies: Floats  # [kinds of layer, rotated features / 2]
    amplitudes: Floats  # [kinds of layer]
    plans: list[MatrixPlan]  # by the matrices' numbers

    @property
    def is_quantised(self) -> bool:
        return not np.isin(self.decoder.matrices["weight_type"], FLOAT_TYPES).all()


def pack_model(config: Any, miniature: Any, source: TensorSource, dtype: str, store: Store | None) -> PackedModel:
    """Returns the model in the kernels' layout. Raises `ConfigError` if a tensor is missing or has the wrong shape.

    `miniature` is a transformers model that differs from it only in width, and gives the constants of attention.
    """
    family, attentions = FAMILIES[config.model_type], [layer.self_attn for layer in miniature.model.layers]
    layers = [f"model.layers.{index}." for index in range(len(attentions))]
    hidden_size, head_size = config.hidden_size, attentions[0].head_dim

    planner = _Planner(source, dtype, {name for name, _ in miniature.named_parameters()})
    plans = [plan for layer in layers for plan in planner.layer(config, head_size, layer)]
    # These two lose more at 4 bits than any other matrix does. A checkpoint with no head of its own has them tied.
    planner = replace(planner, dtype="int8" if dtype == "int4" else dtype)
    for name in (_EMBEDDINGS, _HEAD) if f"{_HEAD}.weight" in source else (_EMBEDDINGS,):
        plans += planner.matrices([name], [config.vocab_size], hidden_size)
    matrices, weights = pack_matrices(plans, source, store)

    multipliers, in_layers = family.multipliers(config), matrices[: 7 * len(layers)].reshape(-1, 7)
    embeddings, head = matrices[in_layers.size :][:1].copy(), matrices[-1:].copy()
    embeddings["scale"], head["scale"] = multipliers.embedding, multipliers.logits
    in_layers["scale"][:, [3, 6]] = multipliers.residual
    in_layers["column"][:, 1:3] = in_layers["num_panels"][:, :2].cumsum(axis=1) * WIDTH

    def norms(names: Sequence[str], size: int, width: int) -> Floats:
        stack = np.zeros((len(names), width), np.float32)
        for row, name in zip(stack, names, strict=True):
            _check_shape(source, f"{name}.weight", (size,))
            row[:size] = source.read_vector(f"{name}.weight") + family.norm_offset
        return stack

    head_norms = np.zeros((len(layers), 2, 0), np.float32)
    if hasattr(attentions[0], "q_norm"):
        names = [[f"{layer}self_attn.q_norm", f"{layer}self_attn.k_norm"] for layer in layers]
        head_norms = np.stack([norms(pair, head_size, padded(head_size)) for pair in names])
    width, epsilon = padded(hidden_size, GROUP), float(config.rms_norm_eps)
    distinct, kinds = np.unique(rotations(miniature), axis=0, return_inverse=True)
    amplitudes, frequencies = distinct[:, 0], distinct[:, 1:]
    if "rope_freqs" in source:  # how a GGUF file holds Llama 3's scaling
        frequencies = frequencies / source.read_vector("rope_freqs")
    decoder = LlamaWeights(
        hidden_size=hidden_size,
        epsilon=epsilon,
        is_gelu=getattr(config, family.activation_key) == GELU,
        heads=Heads(
            num_kv_heads=config.num_key_value_heads,
            group=config.num_attention_heads // config.num_key_value_heads,
            size=head_size,
            scale=float(attentions[0].scaling),
            norm_epsilon=epsilon,
        ),
        windows=np.array([(family.has_windows and sliding_window(each)) or _NO_WINDOW for each in attentions]),
        rotation_kinds=kinds,
        norms=np.stack([norms([layer + name for name in family.norms], hidden_size, width) for layer in layers]),
        head_norms=head_norms,
        final_norm=norms(["model.norm"], hidden_size, width)[0],
        matrices=in_layers,
        head=head,
        weights=weights,
    )
    return PackedModel(decoder, embeddings, multipliers.image, config.vocab_size, frequencies, amplitudes, plans)


@dataclass(frozen=True, slots=True)
class _Planner:
    """Finds a model's matrices in its checkpoint, and checks their shapes."""

    source: TensorSource
    dtype: str
    parameters: set[str]  # the names of those that the model has. A checkpoint may hold others, which must be ignored.

    def layer(self, config: Any, head_size: int, prefix: str) -> list[MatrixPlan]:
        """Returns the plans of a layer's query, key, value, output, gate, up and down projections."""
        family, hidden_size = FAMILIES[config.model_type], config.hidden_size
        query_size, kv_size = head_size * config.num_attention_heads, head_size * config.num_key_value_heads
        mlp_size = getattr(config, family.mlp_size_key)
        qkv, (*gate_up, down) = ([prefix + name for name in names] for names in (family.qkv, family.mlp))
        return [
            *self.matrices(qkv, [query_size, kv_size, kv_size], hidden_size, run=head_size),
            *self.matrices([prefix + "self_attn.o_proj"], [hidden_size], query_size),
            *self.matrices(gate_up, [mlp_size, mlp_size], hidden_size),
            *self.matrices([down], [hidden_size], mlp_size),
        ]

    def matrices(
        self, names: list[str], heights: list[int], num_columns: int, run: int | None = None
    ) -> Iterator[MatrixPlan]:
        """Yields a plan for each name. If the names are all the same, the matrices lie one under another in it."""
        is_shared = len(set(names)) == 1
        for name, height, start in zip(names, heights, accumulate(heights, initial=0), strict=False):
            num_rows, has_bias = sum(heights) if is_shared else height, f"{name}.bias" in self.parameters
            _check_shape(self.source, f"{name}.weight", (num_rows, num_columns))
            if has_bias:
                _check_shape(self.source, f"{name}.bias", (num_rows,))
            weight_type = kept_type(self.source.type(f"{name}.weight"), self.dtype)
            yield MatrixPlan(name, start if is_shared else 0, height, num_columns, run or height, weight_type, has_bias)


def _check_shape(source: TensorSource, name: str, shape: tuple[int, ...]) -> None:
    if name not in source:
        raise ConfigError(f"The checkpoint lacks the weights {name}.")
    if source.shape(name) != shape:
        raise ConfigError(f"The checkpoint's {name} has the shape {source.shape(name)}, but its config gives {shape}.")
