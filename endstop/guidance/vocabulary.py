"""A tokenizer's vocabulary as plain data: each token's bytes, and which tokens are special."""

import hashlib
import json
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Self

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")


@dataclass(frozen=True)
class Vocabulary:
    """The bytes of each token id, and the ids of the special tokens and of those that end a reply."""

    token_bytes: tuple[bytes, ...]  # as each token reads in the middle of a text; added tokens are included
    special_ids: frozenset[int]
    end_ids: frozenset[int]
    drops_leading_space: bool  # SentencePiece puts a space before a text's first word, and decoding removes it

    @classmethod
    def read(cls, tokenizer: Any, num_logits: int | None, *eos_token_ids: int | list[int] | None) -> Self:
        """Reads a `tokenizers.Tokenizer`. The end tokens are taken as configs give them: an id, a list, or None."""
        ids_by_token, added = tokenizer.get_vocab(with_added_tokens=True), tokenizer.get_added_tokens_decoder()
        size = max(ids_by_token.values()) + 1
        size = min(size, num_logits or size)

        to_bytes = _byte_decoder(tokenizer.decoder, {token.content for token in added.values()})
        token_bytes = [b""] * size
        for token, token_id in ids_by_token.items():
            if token_id < size:
                token_bytes[token_id] = to_bytes(token)

        end_ids = (each for given in eos_token_ids for each in (given if isinstance(given, list) else [given]))
        word_ids = (index for index, data in enumerate(token_bytes) if data[:1] == b" " and data[1:].isalpha())
        word_id = next(word_ids, None)
        return cls(
            token_bytes=tuple(token_bytes),
            special_ids=frozenset(token_id for token_id, token in added.items() if token.special and token_id < size),
            end_ids=frozenset(token_id for token_id in end_ids if token_id is not None and token_id < size),
            drops_leading_space=word_id is not None and not tokenizer.decode([word_id]).startswith(" "),
        )

    @property
    def size(self) -> int:
        """The number of ids that both the tokenizer and the model know."""
        return len(self.token_bytes)

    @cached_property
    def content_bytes(self) -> list[bytes]:
        """Each token's bytes, but empty for those that a guided reply may never hold."""
        return [
            b"" if token_id in self.special_ids or token_id in self.end_ids or b"\xff" in data else data
            for token_id, data in enumerate(self.token_bytes)
        ]

    def special_ids_of(self, texts: tuple[str, ...]) -> frozenset[int]:
        """Returns the ids of those texts that are special tokens, other than end tokens."""
        return frozenset(self._special_ids_by_text[text] for text in texts if text in self._special_ids_by_text)

    @cached_property
    def _special_ids_by_text(self) -> dict[str, int]:
        return {self.token_bytes[each].decode(errors="replace"): each for each in self.special_ids - self.end_ids}

    @cached_property
    def digest(self) -> str:
        """Vocabularies with the same digest can share a compiled pattern, choice or grammar."""
        return hashlib.sha256(
            repr([self.token_bytes, sorted(self.special_ids), sorted(self.end_ids)]).encode()
        ).hexdigest()


def _byte_decoder(decoder: Any, added_tokens: set[str]) -> Callable[[str], bytes]:
    """Returns a function from a token to its bytes. The tokenizer's own decoding would lose part of a character."""
    if decoder is None:
        return lambda token: b" " + token.encode()
    steps = _decoder_steps(json.loads(decoder.__getstate__()))
    alphabet = _byte_level_alphabet()

    def to_bytes(token: str) -> bytes:
        if "ByteLevel" in steps:
            is_encoded = token not in added_tokens and all(character in alphabet for character in token)
            return bytes(alphabet[character] for character in token) if is_encoded else token.encode()
        if "ByteFallback" in steps and (match := _BYTE_TOKEN.fullmatch(token)):
            return bytes.fromhex(match[1])
        return str(decoder.decode(["a", token])).removeprefix("a").encode()  # after "a", it does not start the text

    return to_bytes


def _decoder_steps(description: dict[str, Any]) -> set[str]:
    return {description["type"]}.union(*map(_decoder_steps, description.get("decoders", [])))


def _byte_level_alphabet() -> dict[str, int]:
    """Returns the byte that each character of a byte-level BPE token stands for.

    A visible Latin-1 byte is written as itself, and the other bytes are numbered from U+0100.
    """
    visible = [byte for byte in range(256) if chr(byte).isprintable() and byte != ord(" ")]
    others = sorted(set(range(256)) - set(visible))
    return {chr(byte): byte for byte in visible} | {chr(0x100 + index): byte for index, byte in enumerate(others)}
