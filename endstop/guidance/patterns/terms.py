"""Regular languages as terms, with intersection and complement, matched by taking derivatives.

A term is also a state: `derive(term, "a")` is what may follow an "a". So `.{1,500}` costs no more than `.`, and only
the states that a text reaches are ever made. Build terms with the functions below, which intern them, so that
equal terms are the same object.
"""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary, ref

from endstop.guidance.patterns import charsets
from endstop.guidance.patterns.charsets import CharSet
from endstop.guidance.source_text import SourceText


@dataclass(frozen=True, eq=False)
class Term:
    """A regular language. Each subclass is one operator of the syntax tree."""

    min_length: int  # this and `max_length` bound a match's length in characters, not always tightly
    max_length: float
    matches_empty: bool


@dataclass(frozen=True, eq=False)
class Word(Term):
    """Matches exactly one text."""

    text: str


@dataclass(frozen=True, eq=False)
class OneOf(Term):
    """Matches any single character of a set."""

    charset: CharSet


@dataclass(frozen=True, eq=False)
class Concatenation(Term):
    parts: tuple[Term, ...]


@dataclass(frozen=True, eq=False)
class Repeat(Term):
    """Matches `body` from `least` to `most` times. `most` may be infinite."""

    body: Term
    least: int
    most: float


@dataclass(frozen=True, eq=False)
class Alternation(Term):
    parts: frozenset[Term]


@dataclass(frozen=True, eq=False)
class Intersection(Term):
    parts: frozenset[Term]


@dataclass(frozen=True, eq=False)
class Complement(Term):
    body: Term


@dataclass(frozen=True, eq=False)
class Quotation(Term):
    """Matches the texts that follow `quoted` somewhere in a source text."""

    source: ref[SourceText]  # weak, so that no cache of terms keeps a request's text
    quoted: str

    @property
    def text(self) -> SourceText:
        source = self.source()
        assert source, "whoever uses the term holds its text"
        return source


_terms: WeakValueDictionary[tuple[Any, ...], Term] = WeakValueDictionary()


def _intern(kind: type[Term], *fields: Any) -> Term:
    return _terms.get((kind, *fields)) or _terms.setdefault((kind, *fields), kind(*fields))


def word(text: str) -> Term:
    return _intern(Word, len(text), len(text), not text, text)


def one_of(charset: CharSet) -> Term:
    return _intern(OneOf, 1, 1, False, charset)


def quotation(source: SourceText, quoted: str = "") -> Term:
    return _intern(Quotation, 0, math.inf, True, ref(source), quoted) if source.has(quoted) else NOTHING


EMPTY = word("")  # matches only the empty text
NOTHING = one_of(())  # matches no text at all
ANY_CHARACTER = one_of(charsets.EVERYTHING)


def sequence(*terms: Term) -> Term:
    flattened: list[Term] = []
    for term in terms:
        if isinstance(term, Concatenation):
            flattened += term.parts  # none of which is EMPTY
        elif term is not EMPTY:
            flattened.append(term)
    parts = tuple(flattened)
    if NOTHING in parts:
        return NOTHING
    if len(parts) < 2:
        return parts[0] if parts else EMPTY
    lengths = sum(part.min_length for part in parts), sum(part.max_length for part in parts)
    return _intern(Concatenation, *lengths, all(part.matches_empty for part in parts), parts)


def repeat(body: Term, least: int = 0, most: float = math.inf) -> Term:
    if least > most or body is NOTHING:
        return NOTHING if least else EMPTY
    if most == 0 or body.max_length == 0:
        return EMPTY
    least = 0 if body.matches_empty else least
    return _intern(Repeat, body.min_length * least, body.max_length * most, least == 0, body, least, most)


ANYTHING = repeat(ANY_CHARACTER)


def either(terms: Iterable[Term]) -> Term:
    """Returns the union of the terms."""
    parts = frozenset(part for term in terms for part in (term.parts if isinstance(term, Alternation) else [term]))
    parts -= {NOTHING}
    if ANYTHING in parts:
        return ANYTHING
    if len(parts) < 2:
        return next(iter(parts), NOTHING)
    lengths = min(part.min_length for part in parts), max(part.max_length for part in parts)
    return _intern(Alternation, *lengths, any(part.matches_empty for part in parts), parts)


def both(terms: Iterable[Term]) -> Term:
    """Returns the intersection of the terms, however many there are."""
    parts = frozenset(part for term in terms for part in (term.parts if isinstance(term, Intersection) else [term]))
    parts -= {ANYTHING}
    if len(parts) < 2:
        return next(iter(parts), ANYTHING)
    least, most = max(part.min_length for part in parts), min(part.max_length for part in parts)
    matches_empty = all(part.matches_empty for part in parts)
    if NOTHING in parts or least > most or most == 0:
        return EMPTY if matches_empty else NOTHING
    return _intern(Intersection, least, most, matches_empty, parts)


def anything_except(body: Term) -> Term:
    if body is NOTHING:
        return ANYTHING
    if body is ANYTHING:
        return NOTHING
    return _intern(Complement, int(body.matches_empty), math.inf, not body.matches_empty, body)


def after(term: Term, text: str) -> Term:
    """Returns the term for what may follow `text` in a match of `term`."""
    for character in text:
        if term is ANYTHING or term is NOTHING:
            break
        term = derive(term, character)
    return term


@lru_cache(maxsize=1 << 16)
def derive(term: Term, character: str) -> Term:
    """Returns the Brzozowski derivative: the term for what may follow `character` in a match of `term`."""
    match term:
        case Word(text=text):
            return word(text[1:]) if text.startswith(character) else NOTHING
        case OneOf(charset=charset):
            return EMPTY if charsets.contains(charset, ord(character)) else NOTHING
        case Concatenation(parts=parts):
            return either(
                sequence(derive(part, character), *parts[index + 1 :]) for index, part in enumerate(leading(term))
            )
        case Repeat(body=body, least=least, most=most):
            return sequence(derive(body, character), repeat(body, max(0, least - 1), most - 1))
        case Alternation(parts=options):
            return either(derive(part, character) for part in options)
        case Intersection(parts=conditions):
            return both(derive(part, character) for part in conditions)
        case Complement(body=body):
            return anything_except(derive(body, character))
        case Quotation():
            return quotation(term.text, term.quoted + character)
    raise TypeError(term)


def leading(term: Concatenation) -> tuple[Term, ...]:
    """Returns the parts of a concatenation that may hold a match's first character."""
    last = next((index for index, part in enumerate(term.parts) if not part.matches_empty), len(term.parts))
    return term.parts[: last + 1]
