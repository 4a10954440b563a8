"""Spells a format's fixed text in a model's tokens. Unlike a document, that text may have special tokens in it."""

import math
from functools import cached_property, lru_cache

import numpy as np
from numpy.typing import NDArray

from endstop.formats.patterns import ID_BYTES, shortest
from endstop.guidance.tokenizer_info import TokenizerInfo


class FormatSpeller:
    """A model's vocabulary as one reply format sees it: the format's own special tokens count as text."""

    def __init__(
        self, info: TokenizerInfo, special_tokens: tuple[str, ...], skips_special_tokens: bool, followers: bytes
    ) -> None:
        """`followers` are the bytes that may come straight after a call's arguments."""
        self.info = info
        self._followers = followers
        vocabulary = info.vocabulary
        self._special = {vocabulary.token_bytes[each]: each for each in vocabulary.special_ids_of(special_tokens)}
        self._skips_special_tokens = skips_special_tokens

    def text_of(self, token_id: int) -> bytes:
        """Returns a token's bytes, or none for a special token that is skipped and is not the format's."""
        data = self.info.vocabulary.token_bytes[token_id]
        is_skipped = self._skips_special_tokens and token_id in self.info.vocabulary.special_ids
        return b"" if is_skipped and data not in self._special else data

    def visible(self, text: bytes) -> bytes:
        """Returns free text as the client gets it. A special token of the format that began nothing is skipped."""
        for data in self._special if self._skips_special_tokens else ():
            text = text.replace(data, b"")
        return text

    def split(self, text: bytes) -> tuple[bytes, int | None, bytes]:
        """Returns the text before the first special token, that token's id, and the text after it."""
        if not (found := [(start, data) for data in self._special if (start := text.find(data)) >= 0]):
            return text, None, b""
        start, data = min(found)
        return text[:start], self._special[data], text[start + len(data) :]

    def cost(self, text: bytes) -> float:
        """Returns the fewest tokens that spell the text."""
        plain, special_id, rest = self.split(shortest(text))
        if not (spelling := self.info.speller.spell(plain)).is_possible:
            return math.inf
        return spelling.num_tokens + (0 if special_id is None else 1 + self.cost(rest))

    def openings(self, text: bytes) -> list[int]:
        """Returns every token that the text starts with."""
        plain, special_id, _ = self.split(shortest(text))
        return self.info.speller.openings(plain) if plain or special_id is None else [special_id]

    @cached_property
    def id_tokens(self) -> list[int]:
        """The tokens that could be part of a call's id."""
        return [token_id for token_id, data in enumerate(self.info.content) if data and not data.strip(ID_BYTES)]

    @cached_property
    def entries(self) -> dict[bytes, dict[int, int]]:
        """The tokens, such as ` {"`, that run from fixed text on into a call's arguments.

        They are keyed by their text before the brace. Each maps to the token for its text from the brace on.
        """
        table: dict[bytes, dict[int, int]] = {}
        for token_id, data in enumerate(self.info.content):
            if (start := data.find(b"{")) > 0 and (inside := self.info.speller.token_for(data[start:])) is not None:
                table.setdefault(data[:start], {})[token_id] = inside
        return table

    @cached_property
    def exits(self) -> dict[int, list[tuple[int, bytes]]]:
        """The tokens, such as `"}}`, that may close the arguments and then the call.

        Each maps to the ways to cut it in two: a token inside the arguments, and the text after them. Without these
        the model could not end a call as it was trained to, and would often write on instead.
        """
        table: dict[int, list[tuple[int, bytes]]] = {}
        for token_id, data in enumerate(self.info.content):
            for cut in range(1, len(data)) if b"}" in data else ():
                is_exit = data[:cut].endswith(b"}") and data[cut] in self._followers
                if is_exit and (inside := self.info.speller.token_for(data[:cut])) is not None:
                    table.setdefault(token_id, []).append((inside, data[cut:]))
        return table

    @cached_property
    def exit_pairs(self) -> NDArray[np.intp]:
        """`exits` as two rows: each such token, once for each cut, and the token inside the arguments."""
        pairs = [(token_id, inside) for token_id, cuts in self.exits.items() for inside, _ in cuts]
        return np.array(pairs, np.intp).reshape(-1, 2).T


shared_speller = lru_cache(maxsize=32)(FormatSpeller)
