"""The model families that the fused CPU kernels run, each described by how it differs from Llama."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple


class Multipliers(NamedTuple):
    """What a model multiplies these by: its tokens' embeddings, each block's output, its logits, and images."""

    embedding: float = 1.0
    residual: float = 1.0
    logits: float = 1.0
    image: float = 1.0


@dataclass(frozen=True, slots=True)
class Family:
    """A family's tensor names within a layer, and its constants. A name that repeats is cut up in that order."""

    qkv: tuple[str, str, str] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    mlp: tuple[str, str, str] = ("mlp.gate_proj", "mlp.up_proj", "mlp.down_proj")
    # Before attention and before the MLP. Two more come after each of those.
    norms: tuple[str, ...] = ("input_layernorm", "post_attention_layernorm")
    norm_offset: float = 0.0  # added to the weights of every norm
    mlp_size_key: str = "intermediate_size"
    activation_key: str = "hidden_act"
    multipliers: Callable[[Any], Multipliers] = lambda config: Multipliers()
    has_windows: bool = True  # whether its code honours the config's `sliding_window`
    is_supported: Callable[[Any], bool] = lambda config: True  # False for a variant that the kernels cannot run


def _granite_multipliers(config: Any) -> Multipliers:
    inputs = config.embedding_multiplier
    return Multipliers(inputs, config.residual_multiplier, 1 / config.logits_scaling, image=inputs)


FAMILIES = {
    "llama": Family(has_windows=False),
    "mistral": Family(),
    "qwen2": Family(),
    "qwen3": Family(),
    "smollm3": Family(),
    "granite": Family(multipliers=_granite_multipliers, has_windows=False),
    "granitemoehybrid": Family(
        mlp=("shared_mlp.input_linear", "shared_mlp.input_linear", "shared_mlp.output_linear"),
        mlp_size_key="shared_intermediate_size",
        multipliers=_granite_multipliers,
        has_windows=False,
        is_supported=lambda config: not config.num_local_experts and set(config.layer_types) == {"full_attention"},
    ),
    "gemma3_text": Family(
        norms=(
            "input_layernorm",
            "pre_feedforward_layernorm",
            "post_attention_layernorm",
            "post_feedforward_layernorm",
        ),
        norm_offset=1.0,
        activation_key="hidden_activation",
        multipliers=lambda config: Multipliers(embedding=config.hidden_size**0.5),
        is_supported=lambda config: (
            not (config.final_logit_softcapping or config.attn_logit_softcapping or config.use_bidirectional_attention)
        ),
    ),
    "phi3": Family(
        qkv=("self_attn.qkv_proj", "self_attn.qkv_proj", "self_attn.qkv_proj"),
        mlp=("mlp.gate_up_proj", "mlp.gate_up_proj", "mlp.down_proj"),
    ),
}
SILU, GELU = "silu", "gelu_pytorch_tanh"


def is_llama_family(config: Any) -> bool:
    """Returns whether the fused kernels have everything that a model with this transformers config needs."""
    family = FAMILIES.get(config.model_type)
    return bool(
        family
        and family.is_supported(config)
        and getattr(config, family.activation_key) in (SILU, GELU)
        and getattr(config, "quantization_config", None) is None
    )


def is_bert_family(config: Any) -> bool:
    """Returns whether a model's encoder layers are BERT's, in sizes that the fused kernels need not pad."""
    return bool(
        config.model_type in ("bert", "roberta", "xlm-roberta")
        and not getattr(config, "auto_map", None)
        and not (config.is_decoder or getattr(config, "is_causal", False))
        and config.hidden_act == "gelu"
        and config.hidden_size % 32 == config.intermediate_size % 32 == 0
    )
