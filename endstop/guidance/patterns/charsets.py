"""Sets of characters, each as the sorted code points at which membership flips: `[a-c]` is (97, 100)."""

import sys
from bisect import bisect_right
from collections.abc import Iterable
from functools import cache
from itertools import chain

import regex

CharSet = tuple[int, ...]

END = sys.maxunicode + 1
_SURROGATES = (0xD800, 0xE000)  # UTF-8 cannot spell them
EVERYTHING: CharSet = (0, *_SURROGATES, END)


def spans(charset: CharSet) -> Iterable[tuple[int, int]]:
    """Returns the set's ranges of code points as (start, end), with the end excluded."""
    return zip(charset[::2], charset[1::2], strict=True)


def of(characters: Iterable[str]) -> CharSet:
    return union((ord(character), ord(character) + 1) for character in characters)


def union(charsets: Iterable[CharSet]) -> CharSet:
    edges: list[int] = []
    for start, end in sorted(chain.from_iterable(map(spans, charsets))):
        if edges and start <= edges[-1]:
            edges[-1] = max(edges[-1], end)
        else:
            edges += (start, end)
    return tuple(edges)


def complement(charset: CharSet) -> CharSet:
    return tuple(sorted({0, END}.symmetric_difference(union([charset, _SURROGATES]))))


def intersection(one: CharSet, other: CharSet) -> CharSet:
    return complement(union([complement(one), complement(other)]))


def contains(charset: CharSet, code: int) -> bool:
    return bisect_right(charset, code) % 2 == 1


@cache
def matching(expression: str) -> CharSet:
    """Returns the characters that a class such as `\\p{Greek}` matches."""
    return tuple(edge for run in regex.finditer(f"{expression}+", _all_characters()) for edge in run.span())


def with_other_case(charset: CharSet) -> CharSet:
    """Returns the set with the other case of its letters added. Only letters below U+2000 are looked at."""
    cased = (chr(code) for start, end in spans(charset) for code in range(start, min(end, 0x2000)))
    others = (other for letter in cased if len(other := letter.swapcase()) == 1 and other.swapcase() == letter)
    return union([charset, of(others)])


@cache
def _all_characters() -> str:
    return "".join(map(chr, range(END)))
