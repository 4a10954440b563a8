"""Spells a text in the fewest tokens, which is what closing a document costs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

_UNSPELLABLE = 1 << 40


class Spelling(NamedTuple):
    text: bytes
    counts: list[int]  # the fewest tokens for the text's last 0, 1, 2, ... bytes

    @property
    def num_tokens(self) -> int:
        return self.counts[-1]

    @property
    def is_possible(self) -> bool:
        """Some vocabularies lack a token for some bytes."""
        return self.num_tokens < _UNSPELLABLE


_NO_TEXT = Spelling(b"", [0])


class Speller:
    def __init__(self, content: Sequence[bytes]) -> None:
        """`content` has each token's bytes, empty for those that are not text."""
        self._ids = {data: token_id for token_id, data in enumerate(content) if data}
        self._longest: dict[bytes, int] = {}  # by a token's first two bytes
        for data in self._ids:
            self._longest[data[:2]] = max(len(data), self._longest.get(data[:2], 0))

    def spell(self, text: bytes, like: Spelling | None = None) -> Spelling:
        """Works only on what comes before the ending that the text shares with `like`."""
        like = like or _NO_TEXT
        if text == like.text:
            return like
        difference = int.from_bytes(text) ^ int.from_bytes(like.text)
        num_shared = min(len(text), len(like.text), ((difference & -difference).bit_length() - 1) // 8 % _UNSPELLABLE)
        counts = like.counts[: num_shared + 1]
        for start in reversed(range(len(text) - num_shared)):
            counts.append(1 + min((counts[-length] for length in self._lengths(text, start)), default=_UNSPELLABLE))
        return Spelling(text, counts)

    def tokens(self, spelling: Spelling) -> Iterator[int]:
        text, counts, start = *spelling, 0
        while (left := len(text) - start) and spelling.is_possible:
            length = max(length for length in self._lengths(text, start) if counts[left - length] < counts[left])
            yield self._ids[text[start : start + length]]
            start += length

    def openings(self, text: bytes) -> list[int]:
        """Every token that the text starts with."""
        return [self._ids[text[:length]] for length in self._lengths(text, 0)]

    def _lengths(self, text: bytes, start: int) -> list[int]:
        longest = min(self._longest.get(text[start : start + 2], 1), len(text) - start)
        return [length for length in range(1, longest + 1) if text[start : start + length] in self._ids]
