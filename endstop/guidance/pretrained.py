"""Reads a checkpoint's tokenizer straight from its files, since importing transformers would import torch."""

import json
from pathlib import Path
from typing import Any

from tokenizers import AddedToken, Tokenizer

from endstop.guidance.vocabulary import Vocabulary
from endstop.protocol.errors import ConfigError


def read_pretrained(model: str, revision: str | None) -> tuple[Vocabulary, Tokenizer]:
    """Returns the vocabulary and the tokenizer of a Hugging Face id or a folder."""
    try:
        return _read(model, revision)
    except Exception as error:  # the hub, the disk and the tokenizers library each have errors of their own
        cause = str(error).strip().partition("\n")[0]
        raise ConfigError(f"Cannot read the tokenizer of {model}: {cause}") from error


def _read(model: str, revision: str | None) -> tuple[Vocabulary, Tokenizer]:
    def read_settings(name: str) -> dict[str, Any]:
        path = _find_file(model, revision, name)
        return dict(json.loads(path.read_bytes())) if path else {}

    if (path := _find_file(model, revision, "tokenizer.json")) is None:
        raise FileNotFoundError(
            "found no tokenizer.json. Check the name, or load it with transformers and use from_tokenizer."
        )
    tokenizer, settings = Tokenizer.from_file(str(path)), read_settings("tokenizer_config.json")
    # The config may add tokens, or mark tokens as special, where tokenizer.json does not.
    added = settings.get("added_tokens_decoder", {})
    tokenizer.add_tokens([AddedToken(**added[token_id]) for token_id in sorted(added, key=int)])

    config = read_settings("config.json")
    config |= config.get("text_config") or {}
    declared_ids = read_settings("generation_config.json").get("eos_token_id", config.get("eos_token_id"))
    eos_token = settings.get("eos_token") or ""
    eos_id = tokenizer.token_to_id(eos_token["content"] if isinstance(eos_token, dict) else eos_token)
    return Vocabulary.read(tokenizer, config.get("vocab_size"), eos_id, declared_ids), tokenizer


def _find_file(model: str, revision: str | None, name: str) -> Path | None:
    if model.startswith(("/", ".", "~")) or Path(model).is_dir():
        path = Path(model).expanduser() / name
        return path if path.exists() else None

    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(model, name, revision=revision))
    except EntryNotFoundError:
        return None
