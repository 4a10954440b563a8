"""Everything that the stages need to know of a tokenizer's vocabulary, read from it once."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from endstop.errors import ConfigError
from endstop.models.architecture import generation_settings, load_config, loading_fault

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    token_bytes: tuple[bytes, ...]  # as each token reads in the middle of a text; added tokens are included
    special_ids: frozenset[int]
    end_ids: frozenset[int]
    drops_leading_space: bool  # SentencePiece puts a space before a text's first word, and decoding removes it

    @property
    def size(self) -> int:
        """The ids below this are those that both the tokenizer and the model know."""
        return len(self.token_bytes)

    @cached_property
    def content_bytes(self) -> list[bytes]:
        """Each token's bytes, but empty for those that a guided reply may never hold."""
        return [
            b"" if token_id in self.special_ids or token_id in self.end_ids or b"\xff" in data else data
            for token_id, data in enumerate(self.token_bytes)
        ]

    def special_ids_of(self, texts: tuple[str, ...]) -> frozenset[int]:
        """Of those texts that are special tokens."""
        return frozenset(self._special_ids_by_text[text] for text in texts if text in self._special_ids_by_text)

    @cached_property
    def _special_ids_by_text(self) -> dict[str, int]:
        return {self.token_bytes[each].decode(errors="replace"): each for each in self.special_ids - self.end_ids}

    @cached_property
    def digest(self) -> str:
        return hashlib.sha256(repr(self.content_bytes).encode()).hexdigest()


def load_tokenizer(folder: Path, trusts_code: bool = False) -> Any:
    from transformers import AutoTokenizer

    try:
        tokenizer = AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts_code)
    except Exception as error:
        raise ConfigError(f"Cannot load the tokenizer in {folder}: {loading_fault(error)}") from error
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ConfigError(f"The tokenizer in {folder} is a {type(tokenizer).__name__}; Endstop needs a tokenizer.json.")
    return tokenizer


def read_vocabulary(folder: Path, trusts_code: bool = False) -> Vocabulary:
    tokenizer, config = load_tokenizer(folder, trusts_code), load_config(folder, trusts_code).get_text_config()
    backend = tokenizer.backend_tokenizer
    ids_by_token, added = backend.get_vocab(with_added_tokens=True), backend.get_added_tokens_decoder()
    size = min(max(ids_by_token.values()) + 1, config.vocab_size)

    spell = _speller(backend.decoder, {token.content for token in added.values()})
    token_bytes = [b""] * size
    for token, token_id in ids_by_token.items():
        if token_id < size:
            token_bytes[token_id] = spell(token)

    declared = generation_settings(folder).get("eos_token_id", getattr(config, "eos_token_id", None))
    end_ids = {tokenizer.eos_token_id, *(declared if isinstance(declared, list) else [declared])}
    word = next((index for index, data in enumerate(token_bytes) if data[:1] == b" " and data[1:].isalpha()), None)
    return Vocabulary(
        token_bytes=tuple(token_bytes),
        special_ids=frozenset(token_id for token_id, token in added.items() if token.special and token_id < size),
        end_ids=frozenset(token_id for token_id in end_ids if token_id is not None and token_id < size),
        drops_leading_space=word is not None and not backend.decode([word]).startswith(" "),
    )


def _speller(decoder: Any, added_tokens: set[str]) -> Callable[[str], bytes]:
    """A tokenizer decodes to text, which a token that holds part of a character does not survive."""
    if decoder is None:
        return lambda token: b" " + token.encode()
    steps = _decoder_steps(json.loads(decoder.__getstate__()))
    alphabet = _byte_level_alphabet()

    def spell(token: str) -> bytes:
        if "ByteLevel" in steps:
            is_encoded = token not in added_tokens and all(character in alphabet for character in token)
            return bytes(alphabet[character] for character in token) if is_encoded else token.encode()
        if "ByteFallback" in steps and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return str(decoder.decode(["a", token])).removeprefix("a").encode()  # after "a", it does not start the text

    return spell


def _decoder_steps(description: dict[str, Any]) -> set[str]:
    return {description["type"]}.union(*map(_decoder_steps, description.get("decoders", [])))


def _byte_level_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible Latin-1 byte as itself, and numbers the other bytes from U+0100."""
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(0x100 + index): byte for index, byte in enumerate(others)}
