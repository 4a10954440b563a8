"""Picks a device, and loads a checkpoint into its transformers class."""

import logging
from pathlib import Path
from typing import Any

import torch
import transformers

from endstop.models.architecture import Architecture
from endstop.protocol.errors import ConfigError

logger = logging.getLogger(__name__)


def compute_dtype(setting: str, device: torch.device) -> str:
    """Returns the dtype to load in.

    On a CPU "auto" is float32: most emulate 16-bit arithmetic, several times slower.
    """
    return "float32" if setting == "auto" and device.type == "cpu" else setting


def load_model(folder: Path, architecture: Architecture, dtype: str) -> Any:
    """Returns the transformers model in eval mode. Raises `ConfigError` if it cannot be loaded or lacks weights."""
    transformers.logging.disable_progress_bar()
    transformers.logging.set_verbosity_error()  # it would list the head that an embedding model leaves unloaded
    try:
        model_class = getattr(transformers, architecture.class_name)
        trust = {"trust_remote_code": True} if architecture.class_name.startswith("AutoModel") else {}
        model, report = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True, **trust)
    except Exception as error:
        raise ConfigError(f"Cannot load the weights in {folder}: {error}") from error
    unused = ("pooler.",) if architecture.embedder else ()
    # transformers has filled these with random numbers.
    if missing := sorted(key for key in report["missing_keys"] if not key.startswith(unused)):
        raise ConfigError(
            f"The checkpoint in {folder} lacks {len(missing)} of the model's weights, such as {missing[0]}."
        )
    return model.eval()


def choose_device(requested: str) -> torch.device:
    if requested == "cuda" and not torch.cuda.is_available():
        raise ConfigError(
            f"The model needs a GPU, but torch {torch.__version__} finds no CUDA device here. "
            "Install a CUDA build of torch on a machine with a GPU, or set device to cpu."
        )
    if requested == "auto" and not torch.cuda.is_available():
        logger.warning("torch %s finds no CUDA device, so the model runs on the CPU.", torch.__version__)
    return torch.device("cuda" if requested != "cpu" and torch.cuda.is_available() else "cpu")
