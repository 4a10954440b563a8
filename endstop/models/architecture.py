"""What a checkpoint is, as plain data."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from endstop.errors import ConfigError

_LLAMA_FAMILY = {"LlamaForCausalLM", "MistralForCausalLM", "Qwen2ForCausalLM", "Qwen3ForCausalLM"}
SAMPLING_FIELDS: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: value >= 0, "a number from 0 up"),
    "top_p": (lambda value: 0 <= value <= 1, "a number from 0 to 1"),
    "top_k": (lambda value: isinstance(value, int) and value >= -1, "an integer from -1 up"),
    "min_p": (lambda value: 0 <= value <= 1, "a number from 0 to 1"),
    "repetition_penalty": (lambda value: value > 0, "a number above 0"),
}
_CONTEXT_FIELDS = ("max_position_embeddings", "max_seq_len", "seq_length")
_DEFAULT_CONTEXT_LENGTH = 2048


@dataclass(frozen=True, slots=True)
class Architecture:
    class_name: str  # in transformers
    context_length: int
    is_llama_family: bool  # and with nothing that the fused kernels lack
    sampling_defaults: dict[str, Any]
    commit: str | None = None  # on the hub
    draft_commit: str | None = None

    def limit_context(self, max_model_len: int | None) -> int:
        if max_model_len is not None and max_model_len > self.context_length:
            raise ConfigError(f"max_model_len is {max_model_len}, but the model's context is {self.context_length}.")
        return max_model_len or self.context_length


def resolve_architecture(folder: Path) -> Architecture:
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    config = load_config(folder)
    class_name = MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.get(config.model_type)
    saved_as = config.architectures or [class_name]
    is_generative = any(name == class_name or name.endswith("ForConditionalGeneration") for name in saved_as if name)
    if class_name is None or config.is_encoder_decoder or not is_generative:
        raise ConfigError(f"The checkpoint is a {saved_as[0] or config.model_type}, not a decoder that generates text.")
    return Architecture(
        class_name=class_name,
        context_length=_context_length(config.get_text_config()),
        is_llama_family=class_name in _LLAMA_FAMILY
        and config.hidden_act == "silu"
        and getattr(config, "quantization_config", None) is None
        and config.rope_parameters.get("partial_rotary_factor", 1) == 1,
        sampling_defaults=_sampling_defaults(generation_settings(folder)),
    )


def load_config(folder: Path) -> Any:
    from transformers import AutoConfig

    try:
        return AutoConfig.from_pretrained(folder, trust_remote_code=False)
    except Exception as error:
        raise ConfigError(f"Cannot read {folder / 'config.json'}: {error}") from error


def generation_settings(folder: Path) -> dict[str, Any]:
    """The file's own values. `GenerationConfig` would add defaults, such as a top_k of 50, that nobody chose."""
    path = folder / "generation_config.json"
    try:
        return dict(json.loads(path.read_bytes())) if path.exists() else {}
    except (TypeError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from error


def _sampling_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: settings[name] for name in SAMPLING_FIELDS if settings.get(name) is not None}
    for name, value in defaults.items():
        is_in_range, rule = SAMPLING_FIELDS[name]
        if not (isinstance(value, int | float) and is_in_range(value)):
            raise ConfigError(f"The model's generation_config.json has a {name} of {value!r}, but it must be {rule}.")
    return defaults | {"temperature": 0.0} if settings.get("do_sample") is False else defaults


def _context_length(config: Any) -> int:
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this, transformers changes the frequencies for the whole batch: one request would alter the others.
        return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    length = next(filter(None, (getattr(config, name, None) for name in _CONTEXT_FIELDS)), _DEFAULT_CONTEXT_LENGTH)
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return int(max(length, rope["factor"] * rope.get("original_max_position_embeddings", length)))
    return int(length)
