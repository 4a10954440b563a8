"""What a transformers attention layer lets a token see."""

from typing import Any


def sliding_window(layer: Any) -> int | None:
    """How many positions the layer sees, or None for all.

    Some architectures apply their window only through a mask, which a packed batch does not have.
    """
    config = getattr(layer, "config", None)
    layer_types = getattr(config, "layer_types", None)
    if layer_types and layer_types[layer.layer_idx] != "sliding_attention":
        return None
    return getattr(config, "sliding_window", None) or None
