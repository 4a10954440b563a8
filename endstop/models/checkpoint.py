"""Finds a model's files, in a local folder, in a GGUF file or through the Hugging Face cache."""

import hashlib
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

from endstop.protocol.errors import ConfigError

if TYPE_CHECKING:  # the native engine imports this file, and does without pydantic
    from endstop.config.model import ModelConfig
    from endstop.config.server import ServerConfig

_METADATA = ["*.json", "*.jinja", "*.model", "merges.txt", "vocab.txt"]
_WEIGHTS = {"model.safetensors": "model*.safetensors", "pytorch_model.bin": "pytorch_model*.bin"}  # preferred first
_TOKENIZERS = ["tokenizer.json", "*.model", "vocab.*", "tekken.json"]


@dataclass(frozen=True, slots=True)
class Checkpoint:
    """A model's files, named by a hub id, a folder or a GGUF file. Files that are on disk are not fetched again."""

    id: str
    revision: str | None = None
    needs_tokenizer: bool = True  # a draft model uses its target's
    trusts_code: bool = False  # whether Python files that come with it may run

    @classmethod
    def of(cls, config: "ModelConfig") -> Self:
        return cls(config.id, config.revision, trusts_code=config.trust_remote_code)

    @classmethod
    def of_draft(cls, config: "ModelConfig") -> Self | None:
        """Returns the checkpoint of the model that speculates for this one, if there is one."""
        if (model := config.engine_args.draft_model) is None:
            return None
        return cls(model, (config.engine_args.speculative_config or {}).get("revision"), needs_tokenizer=False)

    @property
    def is_gguf(self) -> bool:
        """Whether the id names one GGUF file, as a path or as `OWNER/REPO:FILE.gguf`."""
        return self.id.lower().endswith(".gguf") and not local_path(self.id).is_dir()

    @property
    def is_local(self) -> bool:
        if self.is_gguf and (":" not in self.id or Path(self.id).exists()):
            return True
        return names_folder(self.id)

    def absolute_id(self) -> str:
        """Returns a local checkpoint's folder or file as an absolute path. Raises `ConfigError` if it is no model."""
        self.metadata_folder()
        return str(local_path(self.id))

    def metadata_folder(self) -> Path:
        """Returns a folder with at least the configs and the tokenizer, and downloads those if need be.

        For a GGUF file, the folder is derived from the file, and links to it.
        """
        if self.is_gguf:
            from endstop.models.gguf.folder import derived_folder

            return derived_folder(self._gguf_file()[0])
        folder = self._fetch(self._metadata, lambda found: self._has_metadata(found) and self._has_code(found))
        if not self._has_metadata(folder):
            raise self._lacks("tokenizer" if (folder / "config.json").exists() else "config.json")
        return folder

    def weights_folder(self) -> Path:
        """Returns a folder that has the weights too, and downloads them if need be."""
        folder = self.metadata_folder()
        if self.is_gguf:
            return folder
        for pattern in _WEIGHTS.values():
            if not _has_weights(folder):
                folder = self._fetch([pattern], _has_weights)
        if not _has_weights(folder):
            raise ConfigError(
                f"The model {self.id} lacks its weights: {' or '.join(_WEIGHTS)}, or all of their shards."
            )
        for name in _WEIGHTS:  # sentence-transformers keeps each dense layer in a folder of its own
            if lacking := [f"{path}/{name}" for path in _dense_without_weights(folder)]:
                folder = self._fetch(lacking, lambda found: not _dense_without_weights(found))
        return folder

    def commit(self) -> str | None:
        """Returns the hub commit that the revision resolves to, or None for a local folder or file."""
        if self.is_gguf:
            return self._gguf_file()[1]
        return None if self.is_local else self.metadata_folder().name

    def metadata_digests(self) -> dict[str, str]:
        """Returns the SHA-256 of each config, tokenizer and trusted code file, by its path in the checkpoint."""
        folder = self.metadata_folder()
        paths = {path for pattern in self._metadata for path in folder.glob(pattern)}
        paths |= {path for module in _modules(folder) for path in (folder / module["path"]).glob("config.json")}
        return {str(path.relative_to(folder)): hashlib.sha256(path.read_bytes()).hexdigest() for path in paths}

    @property
    def _metadata(self) -> list[str]:
        return [*_METADATA, "*.py"] if self.trusts_code else _METADATA

    def _has_code(self, folder: Path) -> bool:
        """Returns False if the checkpoint's trusted Python files are missing, as after a download without trust."""
        is_wanted = self.trusts_code and any(b'"auto_map"' in path.read_bytes() for path in folder.glob("*config.json"))
        return not is_wanted or any(folder.glob("*.py"))

    def _has_metadata(self, folder: Path) -> bool:
        has_tokenizer = any(any(folder.glob(pattern)) for pattern in _TOKENIZERS)
        return (folder / "config.json").exists() and (has_tokenizer or not self.needs_tokenizer)

    def _lacks(self, what: str) -> ConfigError:
        example = f"{self.id.rstrip('/')}{'/' if self.is_local else ':'}FILE.gguf"
        return ConfigError(
            f"The model {self.id} has no {what}. Endstop serves checkpoints that transformers saved, "
            f"and GGUF files, named as {example}."
        )

    def _gguf_file(self) -> tuple[Path, str | None]:
        """Returns the GGUF file, which it downloads if need be, and its commit on the hub."""
        if not self.is_local:
            from endstop.models.gguf.download import fetch_file

            return fetch_file(self.id, self.revision)
        path = local_path(self.id)
        if not path.is_file():
            raise ConfigError(
                f"Cannot find the model {self.id}: there is no such file. "
                "One on Hugging Face is named as OWNER/REPO:FILE.gguf."
            )
        return path, None

    def _commit_of_config(self) -> str:
        """Returns the commit of the cached config.json, and downloads that file if need be.

        Every other file is fetched at this commit, since a branch may move between one download and the next.
        """
        from huggingface_hub import hf_hub_download, try_to_load_from_cache

        path = try_to_load_from_cache(self.id, "config.json", revision=self.revision)
        if not isinstance(path, str):
            path = hf_hub_download(self.id, "config.json", revision=self.revision)
        return Path(path).parent.name

    def _fetch(self, patterns: list[str], is_enough: Callable[[Path], bool]) -> Path:
        """Returns the checkpoint's folder. It downloads `patterns` unless the cached snapshot passes `is_enough`."""
        if local_path(self.id).is_file() or (":" in self.id and not self.is_local):
            raise ConfigError(
                f"The model {self.id} is not a folder or a Hugging Face id. "
                "A GGUF file's name must end in .gguf, as in ./FILE.gguf or OWNER/REPO:FILE.gguf."
            )
        if self.is_local:
            folder = local_path(self.id)
            if not folder.is_dir():
                raise ConfigError(f"Cannot find the model {self.id}: there is no such folder.")
            return folder

        from huggingface_hub import snapshot_download
        from huggingface_hub.errors import RemoteEntryNotFoundError

        try:
            folder = Path(
                snapshot_download(self.id, revision=self.revision, allow_patterns=patterns, local_files_only=True)
            )
            if is_enough(folder):
                return folder
        except (OSError, ValueError):
            pass
        try:
            return Path(snapshot_download(self.id, revision=self._commit_of_config(), allow_patterns=patterns))
        except RemoteEntryNotFoundError as error:
            raise self._lacks("config.json") from error
        except Exception as error:
            # Offline, a snapshot that transformers downloaded counts as incomplete, since it skips needless files.
            if (partial := getattr(error, "snapshot_path", None)) and is_enough(Path(partial)):
                return Path(partial)
            raise hub_error("model", self.id, "folder", error) from error


def names_folder(setting: str) -> bool:
    """Returns whether an id from the config is a path on this machine, and not a name on the hub."""
    return setting.startswith(("/", ".", "~")) or Path(setting).is_dir()


def hub_error(kind: str, name: str, local_form: str, error: Exception) -> ConfigError:
    """Returns the error for a model or an adapter that is no `local_form` here, and that the hub did not supply."""
    from huggingface_hub.errors import GatedRepoError

    if isinstance(error, GatedRepoError):
        page = f"https://huggingface.co/{name.partition(':')[0]}"
        return ConfigError(f"The {kind} {name} is gated. Ask for access at {page}, and set HF_TOKEN to your token.")
    cause = str(error).strip().partition("\n")[0]
    return ConfigError(
        f"Cannot find the {kind} {name}: it is not a {local_form} here, and Hugging Face did not supply it. "
        f"Check the id, the revision and the network, and set HF_TOKEN if the {kind} is private. ({cause})"
    )


def local_path(setting: str) -> Path:
    """Returns a path from the config as an absolute one, with `~` expanded."""
    try:
        return Path(setting).expanduser().absolute()
    except RuntimeError:
        raise ConfigError(f"Cannot find the home folder that {setting} starts with.") from None


def read_json(path: Path, default: Any) -> Any:
    """Returns a JSON file's content, or `default` if there is no such file.

    Raises `ConfigError` if the file cannot be read or, unless `default` is None, holds another type than `default`'s.
    """
    try:
        data = json.loads(path.read_bytes()) if path.exists() else default
    except (OSError, ValueError) as error:
        raise ConfigError(f"Cannot read {path}: {error}") from error
    if default is not None and not isinstance(data, type(default)):
        raise ConfigError(f"Cannot read {path}: it must hold a {type(default).__name__}.")
    return data


def _modules(folder: Path) -> list[dict[str, str]]:
    """Returns the sentence-transformers modules that have a folder of their own.

    Malformed entries are skipped here, and `read_embedder` reports them.
    """
    modules = (each for each in read_json(folder / "modules.json", []) if isinstance(each, dict))
    return [each for each in modules if isinstance(path := each.get("path"), str) and Path(path).name == path != ""]


def _dense_without_weights(folder: Path) -> list[str]:
    paths = (module["path"] for module in _modules(folder) if str(module.get("type")).endswith("Dense"))
    return [path for path in paths if not _has_weights(folder / path)]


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


def fetch_models(server: "ServerConfig") -> None:
    """Downloads the weights of every model, draft model and adapter that is not on disk yet."""
    from endstop.models.adapters import adapter_folder

    for model in server.models:
        for checkpoint in filter(None, (Checkpoint.of(model), Checkpoint.of_draft(model))):
            checkpoint.weights_folder()
        for adapter in model.adapters:
            adapter_folder(adapter.id, adapter.revision)
