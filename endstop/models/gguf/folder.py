"""Derives a checkpoint folder from a GGUF file, so that the rest of the server reads it as any other model."""

import hashlib
import json
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from endstop.models.gguf import GGUF_NAME
from endstop.models.gguf.config import derive_config
from endstop.models.gguf.header import file_identity
from endstop.models.gguf.tensors import GGUFTensors
from endstop.models.gguf.tokenizer import GGUFTokenizer
from endstop.protocol.errors import ConfigError

_FORMAT_VERSION = 1  # raise it with any change to what is derived
_SAMPLING = {
    "temperature": ("temp", float),
    "top_k": ("top_k", int),
    "top_p": ("top_p", float),
    "min_p": ("min_p", float),
    "repetition_penalty": ("penalty_repeat", float),
}


def derived_folder(path: Path) -> Path:
    """Returns the folder with the file's configs, its tokenizer and a link to it, and writes the folder if need be.

    The folder's name stands for the file's path and identity, so a file that changes gets another folder.
    """
    path = path.resolve()
    root = Path(constants.HF_ASSETS_CACHE).absolute() / "endstop" / "gguf" / f"v{_FORMAT_VERSION}"
    try:
        folder = root / _folder_name(path, file_identity(path))
        if folder.is_dir():
            return folder
        tensors = GGUFTensors(path)
        folder = root / _folder_name(path, tensors.header.identity)  # the file may have been replaced meanwhile
        root.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=root, prefix=".") as scratch:
            draft = Path(scratch) / folder.name
            draft.mkdir()
            _write(draft, tensors)
            try:
                draft.rename(folder)
            except OSError:
                if not folder.is_dir():  # otherwise, another process was first
                    raise
    except OSError as error:
        raise ConfigError(
            f"Cannot write the config and tokenizer of {path}: {error}. Set HF_ASSETS_CACHE to a writable folder."
        ) from error
    return folder


def _folder_name(path: Path, identity: tuple[int, ...]) -> str:
    return hashlib.sha256(repr((str(path), identity)).encode()).hexdigest()[:32]


def _write(folder: Path, tensors: GGUFTensors) -> None:
    header, config = tensors.header, derive_config(tensors)
    tokenizer = GGUFTokenizer(header)
    token_ids = {
        "bos_token_id": tokenizer.token_id("bos"),
        "eos_token_id": tokenizer.end_ids() or None,
        "pad_token_id": tokenizer.token_id("padding"),
    }
    sampling = {name: header.get(f"general.sampling.{key}", kind) for name, (key, kind) in _SAMPLING.items()}
    generation: dict[str, Any] = {name: value for name, value in sampling.items() if value is not None}
    if generation:
        generation["do_sample"] = True  # transformers refuses sampling settings without it
    files = {
        "config.json": json.dumps(config | token_ids, indent=2),
        "generation_config.json": json.dumps(generation | token_ids, indent=2),
        "tokenizer_config.json": json.dumps(tokenizer.settings(), indent=2),
        "tokenizer.json": tokenizer.build().to_str(),
    }
    for name, text in files.items():
        (folder / name).write_text(text, encoding="utf-8")
    (folder / GGUF_NAME).symlink_to(header.path)
