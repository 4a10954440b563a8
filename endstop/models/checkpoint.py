"""Finds a model's files, in a local folder or through the Hugging Face cache."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from endstop.errors import ConfigError

_METADATA = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
_WEIGHTS = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}  # preferred first
_TOKENIZERS = ["tokenizer.json", "*.model", "vocab.*", "tekken.json"]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A model that is already on disk is used as it is, and the hub is not asked."""

    id: str
    revision: str | None = None
    needs_tokenizer: bool = True  # a draft model uses its target's

    @property
    def is_local(self) -> bool:
        return self.id.startswith(("/", ".", "~")) or Path(self.id).is_dir()

    def metadata_folder(self) -> Path:
        """Holds at least the configs and the tokenizer."""
        folder = self._fetch(_METADATA, self._has_metadata)
        if not self._has_metadata(folder):
            missing = "tokenizer" if (folder / "config.json").exists() else "config.json"
            raise ConfigError(
                f"The model {self.id} has no {missing}. Endstop serves checkpoints that transformers saved."
            )
        return folder

    def weights_folder(self) -> Path:
        folder = self.metadata_folder()
        for pattern in _WEIGHTS.values():
            if not _has_weights(folder):
                folder = self._fetch([pattern], _has_weights)
        if not _has_weights(folder):
            raise ConfigError(
                f"The model {self.id} lacks its weights: {' or '.join(_WEIGHTS)}, or all of their shards."
            )
        return folder

    def commit(self) -> str | None:
        return None if self.is_local else self.metadata_folder().name

    def metadata_digests(self) -> dict[str, str]:
        folder = self.metadata_folder()
        paths = {path for pattern in _METADATA for path in folder.glob(pattern)}
        return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}

    def _has_metadata(self, folder: Path) -> bool:
        has_tokenizer = any(any(folder.glob(pattern)) for pattern in _TOKENIZERS)
        return (folder / "config.json").exists() and (has_tokenizer or not self.needs_tokenizer)

    def _fetch(self, patterns: list[str], is_enough: Callable[[Path], bool]) -> Path:
        if self.is_local:
            folder = local_path(self.id)
            if not folder.is_dir():
                raise ConfigError(f"Cannot find the model {self.id}: there is no such folder.")
            return folder

        from huggingface_hub import snapshot_download

        try:
            folder = Path(
                snapshot_download(self.id, revision=self.revision, allow_patterns=patterns, local_files_only=True)
            )
            if is_enough(folder):
                return folder
        except (OSError, ValueError):
            pass
        try:
            return Path(snapshot_download(self.id, revision=self.revision, allow_patterns=patterns))
        except Exception as error:
            # Offline, a snapshot that transformers downloaded counts as incomplete, since it skips needless files.
            if (partial := getattr(error, "snapshot_path", None)) and is_enough(Path(partial)):
                return Path(partial)
            cause = str(error).strip().partition("\n")[0]
            raise ConfigError(
                f"Cannot find the model {self.id}: it is not a folder here, and Hugging Face did not supply it. "
                f"Check the id, the revision and the network, and set HF_TOKEN if the model is private. ({cause})"
            ) from error


def local_path(setting: str) -> Path:
    try:
        return Path(setting).expanduser().absolute()
    except RuntimeError:
        raise ConfigError(f"Cannot find the home folder that {setting} starts with.") from None


def _has_weights(folder: Path) -> bool:
    for name in _WEIGHTS:
        index = folder / f"{name}.index.json"
        try:
            files = set(json.loads(index.read_bytes())["weight_map"].values()) if index.exists() else {name}
        except (KeyError, TypeError, ValueError) as error:
            raise ConfigError(f"Cannot read {index}: {error}") from error
        if all((folder / file).exists() for file in files):
            return True
    return False
