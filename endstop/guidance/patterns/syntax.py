"""Reads a regular expression into a term.

Dialects disagree on `\\d`, `\\w`, `\\s` and `.` outside ASCII. A term keeps to the characters that Python's and
ECMAScript's both accept, so that a match satisfies either.
"""

import math
import re
import string
import warnings
from dataclasses import dataclass
from functools import lru_cache
from re import _parser  # type: ignore[attr-defined]  # the one parser that agrees with `re` by construction
from typing import Any, NamedTuple

import regex

from endstop.guidance.patterns import charsets, terms
from endstop.guidance.patterns.charsets import CharSet
from endstop.guidance.patterns.dialects import in_python_syntax
from endstop.guidance.patterns.terms import ANY_CHARACTER, ANYTHING, EMPTY, NOTHING, Term

MAX_LENGTH = 100_000  # the most characters that a pattern's shortest match may have
_MATCH_TIMEOUT_S = 0.05  # a pattern may backtrack for ever

_WORD = charsets.of(string.ascii_letters + string.digits + "_")
_IN_EVERY_DIALECT = {"DIGIT": charsets.of(string.digits), "WORD": _WORD, "SPACE": charsets.of(string.whitespace)}
_LINE_ENDS = charsets.of("\n\r\u2028\u2029")
_ODD_CASES = charsets.of("\u0130\u0131\u017f\u212a")  # to `re`, these are ASCII letters in another case
_WHOLE_LINES = terms.sequence(ANYTHING, terms.word("\n"))
_AT_LINE_END = terms.either([EMPTY, terms.sequence(terms.word("\n"), ANYTHING)])


@dataclass(frozen=True, eq=False)
class Pattern:
    """A parsed regular expression: a term to generate text from, and a compiled regex to check text with."""

    term: Term
    is_exact: bool  # if not, as with lookbehinds and `\b`, the term matches more, and `accepts` has the last word
    _find: Any

    def accepts(self, text: str) -> bool:
        """Whether the text matches by Python's rules. After a timeout, only an exact term can accept it."""
        try:
            return self._find(text, timeout=_MATCH_TIMEOUT_S) is not None
        except TimeoutError:
            return self.is_exact and terms.after(self.term, text).matches_empty


@lru_cache(maxsize=1 << 10)
def parse(source: str, is_search: bool = False) -> Pattern:
    """Parses a regular expression. Raises `ValueError` if it is malformed or cannot be enforced.

    The whole text must match, unless `is_search` lets a match be anywhere in it, as in JSON Schema.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = _parser.parse(source := in_python_syntax(source))
        reader, edge = _TermReader(), ANYTHING if is_search else EMPTY
        whole = reader.read(tree, tree.state.flags, _Rest(edge, edge, edge))
        at_start = _prefixed(edge, whole).at_start
        if at_start.min_length > MAX_LENGTH:
            raise ValueError(f"its shortest match has over {MAX_LENGTH} characters")
        compiled = regex.compile(source)
    except (re.error, regex.error, OverflowError, RecursionError) as error:
        raise ValueError(str(error)) from None
    return Pattern(at_start, reader.is_exact, compiled.search if is_search else compiled.fullmatch)


class _Rest(NamedTuple):
    """What must match from some point of the pattern to the end of the text."""

    at_start: Term  # if no character comes before that point
    at_line_start: Term  # if a line break does, after which `^` matches under `(?m)`
    later: Term  # if any other character does


class _TermReader:
    """Turns the parse tree of `re` into a term.

    It reads right to left, since an assertion is a condition on all that follows it.
    """

    def __init__(self) -> None:
        self.is_exact = True

    def read(self, items: Any, flags: int, rest: _Rest) -> _Rest:
        run: list[Term] = []
        for operator, operand in reversed(items):
            if _has_assertion([operator, operand]):
                rest = _prefixed(terms.sequence(*reversed(run)), rest)
                rest = self._read_with_assertion(operator, operand, flags, rest)
                run = []
            else:
                run.append(self._plain_item(operator, operand, flags))
        return _prefixed(terms.sequence(*reversed(run)), rest)

    def _read_with_assertion(self, operator: Any, operand: Any, flags: int, rest: _Rest) -> _Rest:
        match operator.name, operand:
            case "AT", anchor if anchor.name == "AT_BEGINNING" and flags & re.MULTILINE:
                return _Rest(rest.at_start, rest.at_line_start, NOTHING)
            case "AT", anchor if anchor.name == "AT_END" and flags & re.MULTILINE:
                return _Rest(*(terms.both([term, _AT_LINE_END]) for term in rest))
            case "AT", anchor if "BEGINNING" in anchor.name:
                return _Rest(rest.at_start, NOTHING, NOTHING)
            case "AT", anchor if "END" in anchor.name:
                return _Rest(*(EMPTY if term.matches_empty else NOTHING for term in rest))
            case "ASSERT" | "ASSERT_NOT" as name, (1, body):
                # Under a negation, keeping to the characters that all dialects agree on admits more and not less.
                self.is_exact = False
                ahead = self.read(body, flags, _Rest(ANYTHING, ANYTHING, ANYTHING))
                conditions = ahead if name == "ASSERT" else map(terms.anything_except, ahead)
                return _Rest(*map(terms.both, zip(conditions, rest, strict=True)))
            case "SUBPATTERN", (_, added, removed, body):
                return self.read(body, (flags | added) & ~removed, rest)
            case "BRANCH", (_, options):
                return _union([self.read(option, flags, rest) for option in options])
            case "MAX_REPEAT" | "MIN_REPEAT", (least, most, body) if most:
                # Only the last round is read with its assertions.
                last = self.read(body, flags, rest)
                if most > 1:
                    earlier = terms.repeat(self._plain(body, flags), max(0, least - 1), _bound(most) - 1)
                    last = _prefixed(earlier, last)
                return last if least else _union([last, rest])
        return _prefixed(self._plain_item(operator, operand, flags), rest)

    def _plain(self, items: Any, flags: int) -> Term:
        return terms.sequence(*(self._plain_item(operator, operand, flags) for operator, operand in items))

    def _plain_item(self, operator: Any, operand: Any, flags: int) -> Term:
        """Returns the term for one item of the tree. Any assertion in it is dropped, which clears `is_exact`."""
        match operator.name, operand:
            case "LITERAL", _:
                return _character_class([(operator, operand)], flags)
            case "NOT_LITERAL", _:
                return _character_class([(_parser.NEGATE, None), (_parser.LITERAL, operand)], flags)
            case "IN", members:
                return _character_class(members, flags)
            case "ANY", _:
                return ANY_CHARACTER if flags & re.DOTALL else terms.one_of(charsets.complement(_LINE_ENDS))
            case "BRANCH", (_, options):
                return terms.either(self._plain(option, flags) for option in options)
            case "SUBPATTERN", (_, added, removed, body):
                return self._plain(body, (flags | added) & ~removed)
            case "MAX_REPEAT" | "MIN_REPEAT" | "POSSESSIVE_REPEAT" as name, (least, most, body):
                self.is_exact &= name != "POSSESSIVE_REPEAT"
                return terms.repeat(self._plain(body, flags), least, _bound(most))
            case "FAILURE", _:
                return NOTHING
            case "GROUPREF" | "GROUPREF_EXISTS", _:
                raise ValueError("a reference to a group is not regular, and cannot be enforced")
        self.is_exact = False
        return self._plain(operand, flags) if operator.name == "ATOMIC_GROUP" else EMPTY


def _has_assertion(value: Any) -> bool:
    if isinstance(value, list | tuple | _parser.SubPattern):
        return any(map(_has_assertion, value))
    return getattr(value, "name", None) in ("AT", "ASSERT", "ASSERT_NOT")


def _bound(most: int) -> float:
    return math.inf if most == _parser.MAXREPEAT else most


def _prefixed(term: Term, rest: _Rest) -> _Rest:
    later = terms.sequence(term, rest.later)
    if rest.at_line_start is not rest.later:
        later = terms.either([later, terms.sequence(terms.both([term, _WHOLE_LINES]), rest.at_line_start)])
    if not term.matches_empty:
        return _Rest(later, later, later)
    return _Rest(*(later if each is rest.later else terms.either([later, each]) for each in rest))


def _union(options: list[_Rest]) -> _Rest:
    return _Rest(*map(terms.either, zip(*options, strict=True)))


def _character_class(members: list[tuple[Any, Any]], flags: int) -> Term:
    """Returns the term for a class such as `[^a-z\\d]`, with only the characters that all dialects agree on."""
    is_negated = members[0][0].name == "NEGATE"
    parts: list[CharSet] = []
    categories = {operand.name.removeprefix("CATEGORY_") for kind, operand in members if kind.name == "CATEGORY"}
    for kind, operand in members:
        if kind.name in ("LITERAL", "RANGE"):
            first, last = operand if kind.name == "RANGE" else (operand, operand)
            parts.append((first, last + 1))
    if flags & re.IGNORECASE:
        parts = [charsets.with_other_case(charsets.union(parts)), _ODD_CASES if is_negated else ()]
    for name in categories:
        base = name.removeprefix("NOT_")
        charset = _IN_EVERY_DIALECT[base] if (name != base) == is_negated else _in_any_dialect(base)
        parts.append(charset if name == base else charsets.complement(charset))
        if f"NOT_{name}" in categories:  # [\s\S]
            parts.append(charsets.EVERYTHING)
    outside = charsets.complement(charsets.union(parts))
    return terms.one_of(outside if is_negated else charsets.complement(outside))


def _in_any_dialect(category: str) -> CharSet:
    """Returns the characters that any dialect may count in a category: SPACE, DIGIT or WORD."""
    if category == "SPACE":
        exotic = charsets.of("\x1c\x1d\x1e\x1f\x85\xa0\u1680\u202f\u205f\u3000\ufeff")
        return charsets.union([_IN_EVERY_DIALECT["SPACE"], _LINE_ENDS, exotic, (0x2000, 0x200B)])
    if category == "DIGIT":  # the blocks that hold the digits of other scripts
        return charsets.union(
            [_IN_EVERY_DIALECT["DIGIT"], (0x660, 0x1C5A, 0xA620, 0xABFA, 0xFF10, 0xFF1A, 0x104A0, 0x1FBFA)]
        )
    return charsets.union([_WORD, (0x80, charsets.END)])
