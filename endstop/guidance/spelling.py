"""Splits a text into as few tokens as it can. That count is the cost of closing a document with the text."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from functools import cached_property, lru_cache
from itertools import pairwise
from typing import NamedTuple

import numpy as np

SHORT_TEXT = 128  # bytes. Endings and forced texts this short recur from token to token, and from reply to reply.
UNSPELLABLE = 1 << 40
LONGEST_PIECE = 64
_MAX_CACHED_PIECES = 1 << 15
_MAX_CACHED_BACKS = 1 << 10
_MARK = b"\xff"  # no text has this byte


def token_marker(token_id: int) -> bytes:
    """Returns what stands in an ending for one particular token, where a grammar names it."""
    return b"%s%d%s" % (_MARK, token_id, _MARK)


class Spelling(NamedTuple):
    """A text, and the number of tokens in which a `Speller` writes it."""

    text: bytes
    num_tokens: int

    @property
    def is_possible(self) -> bool:
        """Whether the text can be written at all. Some vocabularies lack a token for some bytes."""
        return self.num_tokens < UNSPELLABLE


class Speller:
    """Finds the fewest tokens for a text, whatever the tokenizer's own merges would give.

    It cuts the text between any two bytes that no token joins, and caches the count for each piece. What is left of a
    text after its spelling's first token always takes one token fewer.
    """

    def __init__(self, content: Sequence[bytes]) -> None:
        """`content` has each token's bytes, empty for those that are not text."""
        self._ids = {data: token_id for token_id, data in enumerate(content) if data}
        self._longest: dict[bytes, int] = {}  # the length of the longest token that starts with two given bytes
        for data in self._ids:
            self._longest[data[:2]] = max(len(data), self._longest.get(data[:2], 0))
        joined = np.frombuffer(_MARK.join(self._ids), np.uint8)
        self._is_cut = np.ones((256, 256), np.bool_)
        self._is_cut[joined[:-1], joined[1:]] = False
        self._single_bytes = b"".join(data for data in self._ids if len(data) == 1)
        self._count = lru_cache(_MAX_CACHED_PIECES)(lambda piece: self._count_suffixes(piece)[-1])
        self._count_back = lru_cache(_MAX_CACHED_BACKS)(lambda text: self.spell(text).num_tokens)
        self._spell_short = lru_cache(_MAX_CACHED_PIECES)(self._spell)

    def spell(self, text: bytes) -> Spelling:
        return self._spell_short(text) if len(text) <= SHORT_TEXT else self._spell(text)

    def at_most(self, text: bytes) -> int:
        """Returns an upper bound on the tokens of `spell`, quickly for texts that differ only in their first bytes."""
        front, back = text[: len(text) % LONGEST_PIECE], text[len(text) % LONGEST_PIECE :]
        return len(front) + self._count_back(back) if self.has_each_byte(front) else UNSPELLABLE

    def has_each_byte(self, text: bytes) -> bool:
        """Whether each of the text's bytes is a token, so that it takes at most as many tokens as it has bytes."""
        return not text.translate(None, self._single_bytes)

    def tokens(self, text: bytes) -> Iterator[int]:
        """Yields the tokens of the text's spelling. A piece that the vocabulary cannot spell is skipped."""
        for piece in self._pieces(text):
            counts = self._count_suffixes(piece)
            while piece and counts[-1] < UNSPELLABLE:
                length = max(each for each in self._lengths(piece, 0) if counts[len(piece) - each] < counts[len(piece)])
                yield self._ids[piece[:length]]
                piece = piece[length:]

    def token_for(self, text: bytes) -> int | None:
        return self._ids.get(text)

    def openings(self, text: bytes) -> list[int]:
        """Returns every token that the text starts with, the shortest first."""
        return [self._ids[text[:length]] for length in self._lengths(text, 0)]

    def continuations(self, text: bytes) -> dict[int, bytes]:
        """Returns every token that an ending starts with, each with the rest of the ending after it."""
        if text.startswith(_MARK):
            _, token_id, rest = text.split(_MARK, 2)
            return {int(token_id): rest}
        return {self._ids[text[:length]]: text[length:] for length in self._lengths(text, 0)}

    def extensions(self, text: bytes) -> list[int]:
        """Returns every token that starts with the text."""
        start, stop = (bisect_left(self._sorted, each) for each in (text, text + _MARK))
        return [self._ids[data] for data in self._sorted[start:stop]]

    def next_bytes(self, text: bytes) -> Iterator[bytes]:
        """Yields each byte that follows the text in some token which starts with it."""
        tokens, index = self._sorted, bisect_right(self._sorted, text)
        while index < len(tokens) and tokens[index].startswith(text):
            yield (byte := tokens[index][len(text) : len(text) + 1])
            index = bisect_left(tokens, text + byte + _MARK, index)

    @cached_property
    def _sorted(self) -> list[bytes]:
        return sorted(self._ids)

    def _spell(self, text: bytes) -> Spelling:
        if _MARK in text:
            parts = text.split(_MARK)
            return Spelling(text, len(parts) // 2 + sum(self.spell(part).num_tokens for part in parts[::2]))
        return Spelling(text, sum(map(self._count, self._pieces(text))))

    def _pieces(self, text: bytes) -> list[bytes]:
        codes = np.frombuffer(text, np.uint8)
        cuts = (self._is_cut[codes[:-1], codes[1:]].nonzero()[0] + 1).tolist()
        pieces = [text[start:end] for start, end in pairwise([0, *cuts, len(text)])]
        if max(map(len, pieces)) <= LONGEST_PIECE:
            return pieces
        # Measured from the end, so that the cuts stay where they are as the front is used up.
        return [
            piece[max(0, end - LONGEST_PIECE) : end]
            for piece in pieces
            for end in reversed(range(len(piece), 0, -LONGEST_PIECE))
        ]

    def _count_suffixes(self, piece: bytes) -> list[int]:
        """Returns the fewest tokens for the piece's last 0, 1, 2, ... bytes."""
        counts = [0]
        for start in reversed(range(len(piece))):
            counts.append(1 + min((counts[-length] for length in self._lengths(piece, start)), default=UNSPELLABLE))
        return counts

    def _lengths(self, text: bytes, start: int) -> list[int]:
        """Returns the lengths of the tokens that match the text at `start`, in ascending order."""
        longest = min(self._longest.get(text[start : start + 2], 1), len(text) - start)
        return [length for length in range(1, longest + 1) if text[start : start + length] in self._ids]
