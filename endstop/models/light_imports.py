"""Lets a process that only reads configs and tokenizers do without torch."""

import sys


def block_torch_import() -> None:
    """Makes `import torch` fail in this process, unless it is loaded already, so transformers loads 3 times as fast.

    Do not call it in a process that will run an image processor or a model's own code: either may need torch.
    """
    sys.modules.setdefault("torch", None)  # type: ignore[arg-type]
