"""Finds short texts that a term matches. The results depend on the term alone, so every replica finds the same."""

import heapq
import string
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable
from functools import lru_cache
from itertools import islice

from endstop.guidance.patterns import charsets, terms
from endstop.guidance.patterns.charsets import CharSet
from endstop.guidance.patterns.terms import NOTHING, Term

# ASCII in order of preference. Filler text should say nothing and cost little, so the space is first: every vocabulary
# has tokens for long runs of spaces.
_ASCII = "".join(
    dict.fromkeys(" " + string.ascii_lowercase + string.digits + string.printable + bytes(range(128)).decode())
)
_RANK = {character: rank for rank, character in enumerate(_ASCII)}
_MAX_DETOURS = 500  # states to visit, besides those on a straight path to each match
_MAX_QUOTED_CHARACTERS = 96  # to try next in a quotation: a text in Chinese may offer thousands


@lru_cache(maxsize=1 << 12)
def matches(term: Term, count: int) -> tuple[str, ...]:
    """Returns up to `count` of the shortest texts that the term matches.

    An empty result means either that there is no match or that the search gave up.
    """
    if count == 1 and (text := _shortest(term)) is not None:
        return (text,)
    found: list[str] = []
    visits: Counter[Term] = Counter()
    frontier = [(term.min_length, 0, 0, "", term)]  # deepest first among equals, and then in order of arrival
    arrivals, fuel = 0, _MAX_DETOURS + 2 * term.min_length + 4 * count
    while frontier and fuel and len(found) < count:
        *_, text, state = heapq.heappop(frontier)
        visits[state] += 1
        if visits[state] > count:
            continue
        fuel -= 1
        if state.matches_empty:
            found.append(text)
        for following, characters in moves(state):
            for character in characters[:count]:
                arrivals += 1
                depth = len(text) + 1
                heapq.heappush(frontier, (depth + following.min_length, -depth, arrivals, text + character, following))
    return tuple(found)


@lru_cache(maxsize=1 << 12)
def moves(term: Term) -> tuple[tuple[Term, str], ...]:
    """Returns the states one character on, each with some characters that lead to it, the best filler first."""
    groups: defaultdict[Term, str] = defaultdict(str)
    for characters in _equivalence_classes(_first_charsets(term)):
        if (following := terms.derive(term, characters[0])) is not NOTHING:
            groups[following] += characters
    return tuple(groups.items())


@lru_cache(maxsize=1 << 12)
def forced_start(term: Term) -> str:
    """Returns some text that every match starts with. It may be empty although there is one."""
    if isinstance(term, terms.Word):
        return term.text
    if term.matches_empty:
        return ""
    if isinstance(term, terms.Intersection):
        characters = "".join(group for _, group in moves(term))
        return characters if len(characters) == 1 and characters.isascii() else ""  # past ASCII, they are a sample
    first = charsets.union(_first_charsets(term))
    return chr(first[0]) if len(first) == 2 and first[1] - first[0] == 1 else ""


def representatives(alternatives: Iterable[Term]) -> list[str]:
    """Returns a character from each group of those that the terms treat alike as a text's first."""
    return [group[0] for group in _equivalence_classes(frozenset().union(*map(_first_charsets, alternatives)))]


def samples(term: Term, start: int, end: int) -> list[str]:
    """Returns some characters, with code points in `range(start, end)`, that the term is likely to tell apart."""
    return _samples(_first_charsets(term, start, end), start, end)


def _samples(sets: frozenset[CharSet], start: int, end: int) -> list[str]:
    codes = {start}.union(*(charset[(index := bisect_right(charset, start)) : index + 3] for charset in sets))
    return [chr(code) for code in sorted(codes) if code < end and charsets.contains(charsets.EVERYTHING, code)]


@lru_cache(maxsize=1 << 10)
def _equivalence_classes(sets: frozenset[CharSet]) -> tuple[str, ...]:
    """Groups ASCII and some other characters, so that those in a group belong to exactly the same sets."""
    groups: defaultdict[tuple[bool, ...], str] = defaultdict(str)
    for character in (*_ASCII, *_samples(sets, 0xA1, charsets.END), *_samples(sets, 0x80, 0xA1)):
        groups[tuple(charsets.contains(charset, ord(character)) for charset in sets)] += character
    return tuple(groups.values())


@lru_cache(maxsize=1 << 12)
def _first_charsets(term: Term, start: int = 0, end: int = charsets.END) -> frozenset[CharSet]:
    """Returns the character sets against which the term tests a text's first character.

    A quotation has a set for each character, and gives only some of those with code points in `range(start, end)`.
    """
    match term:
        case terms.Word(text=text):
            return frozenset([charsets.of(text[:1])])
        case terms.OneOf(charset=charset):
            return frozenset([charset])
        case terms.Concatenation():
            return frozenset().union(*map(_first_charsets, terms.leading(term)))
        case terms.Alternation(parts=parts) | terms.Intersection(parts=parts):
            return frozenset().union(*(_first_charsets(part, start, end) for part in parts))
        case terms.Quotation():
            following = (each for each in term.text.characters_after(term.quoted) if start <= ord(each) < end)
            return frozenset(map(charsets.of, islice(following, _MAX_QUOTED_CHARACTERS)))
        case terms.Repeat(body=body) | terms.Complement(body=body):
            return _first_charsets(body)
    raise TypeError(term)


@lru_cache(maxsize=1 << 12)
def _shortest(term: Term) -> str | None:
    """Returns a shortest match, read off the term's structure without a search.

    Returns None if there is none, or if an intersection or a complement hides it.
    """
    if term.matches_empty:
        return ""
    match term:
        case terms.Word(text=text):
            return text
        case terms.OneOf() if term is not NOTHING:
            return moves(term)[0][1][0]
        case terms.Repeat(body=body, least=least) if (piece := _shortest(body)) is not None:
            return piece * least
        case terms.Concatenation(parts=parts):
            pieces = [piece for part in parts if (piece := _shortest(part)) is not None]
            return "".join(pieces) if len(pieces) == len(parts) else None
        case terms.Alternation(parts=options):
            texts = (piece for part in options if (piece := _shortest(part)) is not None)
            return min(texts, key=lambda text: (len(text), [_RANK.get(each, ord(each)) for each in text]), default=None)
    return None
