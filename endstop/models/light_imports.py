"""Lets a process that only reads configs and tokenizers do without torch."""

import sys


def forgo_torch() -> None:
    """From now on `import torch` fails, and transformers loads three times as fast.

    Not for a process that will run an image processor, or code that comes with a model: either may need torch.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
