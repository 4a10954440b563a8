"""The GGUF architectures that are read, and how llama.cpp's converter names and changes each one's tensors."""

import re
from dataclasses import dataclass, field

from endstop.models.gguf.header import Header

_MODEL_TENSORS = {
    "token_embd.weight": "model.embed_tokens.weight",
    "output_norm.weight": "model.norm.weight",
    "output.weight": "lm_head.weight",
    "rope_freqs.weight": "rope_freqs",
    "rope_factors_long.weight": "rope_factors_long",
    "rope_factors_short.weight": "rope_factors_short",
}
_LAYER_TENSOR = re.compile(r"blk\.(\d+)\.(\w+)\.(weight|bias)")
_COMMON = {
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "ffn_down": "mlp.down_proj",
}
_LLAMA = _COMMON | {
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
}
_QWEN3 = _LLAMA | {"attn_q_norm": "self_attn.q_norm", "attn_k_norm": "self_attn.k_norm"}
_GEMMA3 = _QWEN3 | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_PHI3 = _COMMON | {"attn_qkv": "self_attn.qkv_proj", "ffn_up": "mlp.gate_up_proj"}


@dataclass(frozen=True, slots=True)
class Family:
    """A GGUF architecture, and the transformers model that computes the same."""

    model_type: str
    class_name: str
    modules: dict[str, str] = field(repr=False)  # transformers' name for each module of a layer, by its GGUF name
    interleaves_rope: bool = False  # the converter puts the two rows that RoPE rotates together side by side
    norm_offset: float = 0.0  # what the converter adds to a norm's weights

    def tensor_name(self, gguf_name: str) -> str | None:
        """Returns transformers' name for a tensor of the file, or None if the family has no such tensor."""
        if (match := _LAYER_TENSOR.fullmatch(gguf_name)) and match[2] in self.modules:
            return f"model.layers.{match[1]}.{self.modules[match[2]]}.{match[3]}"
        return _MODEL_TENSORS.get(gguf_name)


_GRANITE = Family("granite", "GraniteForCausalLM", _LLAMA, interleaves_rope=True)
_FAMILIES = {
    "gemma3": Family("gemma3_text", "Gemma3ForCausalLM", _GEMMA3, norm_offset=1.0),
    "granite": _GRANITE,
    "granitehybrid": _GRANITE,
    "llama": Family("llama", "LlamaForCausalLM", _LLAMA, interleaves_rope=True),
    "phi3": Family("phi3", "Phi3ForCausalLM", _PHI3),
    "qwen2": Family("qwen2", "Qwen2ForCausalLM", _LLAMA),
    "qwen3": Family("qwen3", "Qwen3ForCausalLM", _QWEN3),
    "smollm3": Family("smollm3", "SmolLM3ForCausalLM", _LLAMA, interleaves_rope=True),
}


def read_family(header: Header) -> Family:
    """Returns the file's family. Raises `ConfigError` if there is none, or if it would leave a tensor unused."""
    way_out = "Serve the model's transformers checkpoint"
    family = _FAMILIES.get(header.architecture)
    if family is None:
        raise header.error(f"its architecture is {header.architecture}, not one of {', '.join(_FAMILIES)}. {way_out}")
    if header.get("{arch}.expert_count", int):
        raise header.error(f"it is a mixture of experts, and only dense models are read from GGUF. {way_out}")
    if any(".ssm_" in name for name in header.tensors):
        raise header.error(f"it has Mamba (SSM) layers, and only attention layers are read from GGUF. {way_out}")
    for name in header.tensors:
        if family.tensor_name(name) is None:
            raise header.error(f"it has a tensor {name}, for which {family.class_name} has no place. {way_out}")
    return family
