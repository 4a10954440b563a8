"""Reads the sliding windows and the rotary embeddings of a transformers model's attention."""

from typing import Any

import numpy as np
from numpy.typing import NDArray


def sliding_window(layer: Any) -> int | None:
    """Returns how many positions a token sees in this layer, or None if it sees all.

    The window is read from the config, since some architectures apply it only through a mask, which a packed batch does
    not have.
    """
    config = getattr(layer, "config", None)
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[layer.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None


def rotations(model: Any) -> NDArray[np.float32]:
    """Returns a row for each layer of a Llama-family model: its rotary embedding's amplitude, then its frequencies."""
    rotary, rows = model.model.rotary_emb, []
    for layer in model.model.layers:
        if rotary is None:
            rows.append([1.0])
            continue
        prefix = "" if hasattr(rotary, "inv_freq") else f"{layer.self_attn.layer_type}_"
        frequencies = getattr(rotary, f"{prefix}inv_freq").tolist()
        if getattr(layer.self_attn, "use_rope", True):
            rows.append([getattr(rotary, f"{prefix}attention_scaling"), *frequencies])
        else:
            rows.append([1.0, *np.zeros_like(frequencies)])
    return np.array(rows, np.float32)
