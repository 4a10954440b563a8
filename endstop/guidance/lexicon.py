"""A model's vocabulary in the forms that guides need. A model replica builds it once."""

from collections.abc import Callable
from functools import cache, lru_cache, partial
from types import SimpleNamespace
from typing import Any

import numpy as np
from llguidance import LLTokenizer, TokenizerWrapper

from endstop.guidance.outline.literals import Literals
from endstop.guidance.patterns import utf8
from endstop.guidance.spelling import SHORT_TEXT, Speller
from endstop.text.vocabulary import Vocabulary

Encode = Callable[[str], list[int]]  # the model's tokenizer, adding no special tokens

_MAX_CACHED_TEXTS = 1 << 12


class Lexicon:
    def __init__(self, vocabulary: Vocabulary, encode: Encode) -> None:
        self.size = vocabulary.size
        self.content = vocabulary.content_bytes
        self.end_ids = sorted(vocabulary.end_ids)
        self.lengths = np.array([len(data) for data in self.content], np.int32)
        self.is_content = self.lengths > 0
        self.first_bytes = np.array([data[0] if data else 0xFF for data in self.content], np.uint8)
        self.speller = Speller(self.content)
        self.literals = cache(partial(Literals, vocabulary, self.speller))  # by the special tokens of an outline
        self._encode = encode
        self._tokenize_short = lru_cache(_MAX_CACHED_TEXTS)(self._tokenize)
        self.tokenizer = llguidance_tokenizer(self.content, self.encode)

    def is_end(self, token_id: int) -> bool:
        return token_id in self.end_ids

    def encode(self, data: bytes) -> list[int]:
        """As the model would spell these bytes in the middle of a text."""
        return list(self._tokenize_short(data)) if len(data) <= SHORT_TEXT else self._tokenize(data)

    def _tokenize(self, data: bytes) -> list[int]:
        text, rest = utf8.split(data) or ("", data)
        # SentencePiece puts a space before a text's first word, unless something else comes first.
        for lead in ("", "\n"):
            token_ids = self._encode(lead + text)[len(self._encode(lead)) :]
            if all(token_id < self.size and self.content[token_id] for token_id in token_ids) and (
                b"".join(self.content[token_id] for token_id in token_ids) + rest == data
            ):
                return [*token_ids, *self.speller.tokens(rest)]
        return list(self.speller.tokens(data))

    def settled_tokens(self, data: bytes) -> list[int]:
        """Those of `encode` that could not merge with whatever text comes next."""
        return self.tokenizer.tokenize_partial(data)[0]


def llguidance_tokenizer(content: list[bytes], encode: Callable[[bytes], list[int]]) -> LLTokenizer:
    """Its end token is one past the vocabulary: a model may have several or none, and guides see to those."""
    tokens = [data or b"<|%d|>" % token_id for token_id, data in enumerate([*content, b""])]

    class Adapter(SimpleNamespace):
        def __call__(self, data: bytes) -> Any:
            return encode(data)

    special_ids = [token_id for token_id, data in enumerate([*content, b""]) if not data]
    adapter = Adapter(tokens=tokens, eos_token_id=len(content), bos_token_id=None, special_token_ids=special_ids)
    return LLTokenizer(TokenizerWrapper(adapter))
