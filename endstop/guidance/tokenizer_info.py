"""A model's tokenizer in the forms that guides need."""

import os
from collections.abc import Callable
from dataclasses import replace
from functools import cached_property, lru_cache
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper
from tokenizers import Tokenizer

from endstop.guidance.json_tokens import may_be_in_json
from endstop.guidance.patterns import utf8
from endstop.guidance.pretrained import read_pretrained
from endstop.guidance.spelling import SHORT_TEXT, Speller
from endstop.guidance.vocabulary import Vocabulary
from endstop.protocol.bitmask import num_words, pack

_MAX_CACHED_TEXTS = 1 << 12


class TokenizerInfo:
    """Each token's bytes, and the ways to spell a text in tokens. Build one for each model, and share it."""

    def __init__(self, vocabulary: Vocabulary, tokenizer: Tokenizer | None = None) -> None:
        """Takes ownership of `tokenizer` and changes its settings. Without one, `encode` uses the fewest tokens."""
        self.vocabulary = vocabulary
        self.vocab_size = vocabulary.size
        self.content = vocabulary.content_bytes
        self.end_ids = sorted(vocabulary.end_ids)
        self.num_words = num_words(self.vocab_size)  # in a bitmask
        self.all_bits = pack(np.ones(self.vocab_size, np.bool_))
        self.end_bits = pack(np.isin(np.arange(self.vocab_size), self.end_ids))
        self.lengths = np.array([len(data) for data in self.content], np.int32)
        self.is_content = self.lengths > 0
        self.content_bits = pack(self.is_content)
        self.first_bytes = np.array([data[0] if data else 0xFF for data in self.content], np.uint8)
        self.is_blank = np.array([bool(data) and not data.strip(b" \t\r\n") for data in self.content], np.bool_)
        self.speller = Speller(self.content)
        self._tokenizer = tokenizer
        self._variants: dict[frozenset[int], TokenizerInfo] = {}
        self._tokenize_short = lru_cache(_MAX_CACHED_TEXTS)(self._tokenize)
        self._settle_short = lru_cache(_MAX_CACHED_TEXTS)(self._settle)
        if tokenizer:
            tokenizer.encode_special_tokens = True  # so that nothing in a document is taken for a special token
            tokenizer.no_truncation()
            tokenizer.no_padding()

    @classmethod
    def from_pretrained(cls, model: str | os.PathLike[str], revision: str | None = None) -> Self:
        """Reads a Hugging Face id or a folder that has a tokenizer.json. It imports neither transformers nor torch."""
        return cls(*read_pretrained(os.fspath(model), revision))

    @classmethod
    def from_tokenizer(cls, tokenizer: Any, eos_token_id: int | list[int] | None = None) -> Self:
        """Reads a transformers tokenizer, which is left unchanged. `eos_token_id` adds the model's end tokens."""
        backend = Tokenizer.from_str(tokenizer.backend_tokenizer.to_str())
        return cls(Vocabulary.read(backend, None, tokenizer.eos_token_id, eos_token_id), backend)

    @cached_property
    def llguidance(self) -> LLTokenizer:
        return llguidance_tokenizer(self.content, self.encode)

    @cached_property
    def llguidance_for_json(self) -> LLTokenizer:
        """The same without the tokens that no JSON text has, such as `;\\n`, which each mask would try."""
        return llguidance_tokenizer([data if may_be_in_json(data) else b"" for data in self.content], self.encode)

    def with_text_tokens(self, special_tokens: tuple[str, ...]) -> "TokenizerInfo":
        """Returns a vocabulary in which these special tokens count as text. It has no tokenizer to encode with."""
        if not (token_ids := self.vocabulary.special_ids_of(special_tokens)):
            return self
        if token_ids not in self._variants:
            vocabulary = replace(self.vocabulary, special_ids=self.vocabulary.special_ids - token_ids)
            self._variants[token_ids] = TokenizerInfo(vocabulary)
        return self._variants[token_ids]

    def is_end(self, token_id: int) -> bool:
        return token_id in self.end_ids

    def encode(self, data: bytes) -> list[int]:
        """Returns the tokens with which the model would spell these bytes in the middle of a text."""
        return list(self._tokenize_short(data)) if len(data) <= SHORT_TEXT else self._tokenize(data)

    def settled_tokens(self, data: bytes) -> list[int]:
        """Returns the tokens of `encode`, less the last ones if they could merge with the text that comes next."""
        return list(self._settle_short(data)) if len(data) <= SHORT_TEXT else self._settle(data)

    def _settle(self, data: bytes) -> list[int]:
        return self.llguidance.tokenize_partial(data)[0]

    def _tokenize(self, data: bytes) -> list[int]:
        if self._tokenizer is None:
            return list(self.speller.tokens(data))
        text, rest = utf8.split(data) or ("", data)
        # SentencePiece puts a space before a text's first word, unless something else comes first.
        for lead in ("", "\n"):
            whole = self._tokenizer.encode(lead + text, add_special_tokens=False).ids
            lead_ids = self._tokenizer.encode(lead, add_special_tokens=False).ids
            token_ids = whole[len(lead_ids) :]
            is_text = all(token_id < self.vocab_size and self.content[token_id] for token_id in token_ids)
            if is_text and b"".join(self.content[token_id] for token_id in token_ids) + rest == data:
                return [*token_ids, *self.speller.tokens(rest)]
        return list(self.speller.tokens(data))


def llguidance_tokenizer(content: list[bytes], encode: Callable[[bytes], list[int]]) -> LLTokenizer:
    """Returns a vocabulary as an llguidance tokenizer, with an extra end token whose id is `len(content)`.

    The model's own end tokens are not used for that, because it may have several or none.
    """
    tokens = [data or b"<|%d|>" % token_id for token_id, data in enumerate([*content, b""])]

    class Adapter(SimpleNamespace):
        def __call__(self, data: bytes) -> Any:
            return encode(data)

    special_ids = [token_id for token_id, data in enumerate([*content, b""]) if not data]
    adapter = Adapter(tokens=tokens, eos_token_id=len(content), bos_token_id=None, special_token_ids=special_ids)
    return LLTokenizer(TokenizerWrapper(adapter))
