"""Reads a model's context length from its transformers config, which states it in one of several ways."""

from typing import Any

_LENGTH_FIELDS = ("max_position_embeddings", "max_seq_len", "seq_length")
_DEFAULT_LENGTH = 2048


def context_length(config: Any) -> int:
    """Returns the context that a model has unless more is asked for. With LongRoPE, that is its original one."""
    rope, length = _rope(config), _stated_length(config)
    if rope.get("rope_type") == "longrope":
        return int(rope.get("original_max_position_embeddings") or config.original_max_position_embeddings)
    if rope.get("rope_type") == "yarn" and rope.get("factor"):
        return int(max(length, rope["factor"] * rope.get("original_max_position_embeddings", length)))
    return length


def long_context_length(config: Any) -> int | None:
    """Returns the context that LongRoPE's long frequencies give, or None for any other kind of position."""
    return _stated_length(config) if _rope(config).get("rope_type") == "longrope" else None


def context_overrides(config: Any) -> dict[str, Any]:
    """Returns the changes that make a config state the context that YaRN gives it, which vLLM does not work out."""
    text_config = config.get_text_config()
    stated, length = _stated_length(text_config), context_length(text_config)
    if length <= stated:
        return {}
    rope = {"original_max_position_embeddings": stated} | _rope(text_config)
    changes = {"max_position_embeddings": length, "rope_parameters": rope}
    return changes if text_config is config else {"text_config": changes}


def _rope(config: Any) -> dict[str, Any]:
    rope = dict(getattr(config, "rope_parameters", None) or {})
    return {"rope_type": rope["type"]} | rope if "type" in rope else rope  # the older name, which model cards still use


def _stated_length(config: Any) -> int:
    return int(next(filter(None, (getattr(config, name, None) for name in _LENGTH_FIELDS)), _DEFAULT_LENGTH))
