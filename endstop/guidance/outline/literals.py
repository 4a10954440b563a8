"""The fixed text of an outline, in a model's tokens. Unlike a document, it may have special tokens in it."""

import math
from functools import cached_property

from endstop.guidance.spelling import Speller
from endstop.text.vocabulary import Vocabulary


class Literals:
    def __init__(self, vocabulary: Vocabulary, speller: Speller, special_tokens: tuple[str, ...]) -> None:
        self._vocabulary = vocabulary
        self._speller = speller
        self._special = {vocabulary.token_bytes[each]: each for each in vocabulary.special_ids_of(special_tokens)}

    def text_of(self, token_id: int) -> bytes:
        """As postprocess will read it."""
        data = self._vocabulary.token_bytes[token_id]
        return b"" if token_id in self._vocabulary.special_ids and data not in self._special else data

    def split(self, text: bytes) -> tuple[bytes, int | None, bytes]:
        """Around its first special token."""
        if not (found := [(start, data) for data in self._special if (start := text.find(data)) >= 0]):
            return text, None, b""
        start, data = min(found)
        return text[:start], self._special[data], text[start + len(data) :]

    def cost(self, text: bytes) -> float:
        """The fewest tokens."""
        plain, special_id, rest = self.split(text)
        if not (spelling := self._speller.spell(plain)).is_possible:
            return math.inf
        return spelling.num_tokens + (0 if special_id is None else 1 + self.cost(rest))

    def openings(self, text: bytes) -> list[int]:
        plain, special_id, _ = self.split(text)
        return self._speller.openings(plain) if plain or special_id is None else [special_id]

    def token_for(self, text: bytes) -> int | None:
        return self._speller.token_for(text)

    @cached_property
    def entries(self) -> dict[bytes, dict[int, int]]:
        """Tokens such as ` {"`, which run on into an object. By the text before the brace: each, and its rest."""
        table: dict[bytes, dict[int, int]] = {}
        for token_id, data in enumerate(self._vocabulary.content_bytes):
            if (start := data.find(b"{")) > 0 and (inside := self.token_for(data[start:])) is not None:
                table.setdefault(data[:start], {})[token_id] = inside
        return table

    @cached_property
    def exits(self) -> dict[int, list[tuple[int, bytes]]]:
        """Tokens such as `"}}`, which may close the arguments and then the call: each way to cut them in two.

        Without these the model could not end a call as it was trained to, and would often write on instead.
        """
        table: dict[int, list[tuple[int, bytes]]] = {}
        for token_id, data in enumerate(self._vocabulary.content_bytes):
            for cut in range(1, len(data)) if b"}}" in data else ():
                if data[cut - 1 : cut + 1] == b"}}" and (inside := self.token_for(data[:cut])) is not None:
                    table.setdefault(token_id, []).append((inside, data[cut:]))
        return table
