"""What the loader is told of a draft model. A process can import it without importing torch."""

from pathlib import Path
from typing import NamedTuple

from endstop.models.architecture import Architecture


class DraftCheckpoint(NamedTuple):
    """A draft model's files, and the most tokens that it may draft for a sequence in one step."""

    folder: Path
    architecture: Architecture
    max_draft_tokens: int
