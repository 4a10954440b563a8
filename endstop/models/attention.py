"""Reads a transformers attention layer's sliding window."""

from typing import Any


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
