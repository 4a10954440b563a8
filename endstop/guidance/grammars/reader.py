"""What the readers of GBNF and Lark share: a cursor in the source, sequences, and the repetition operators."""

import math
import re
from abc import ABC, abstractmethod
from typing import NoReturn

from endstop.guidance.patterns import terms
from endstop.guidance.patterns.terms import Term

_OPERATORS = {"*": (0, math.inf), "+": (1, math.inf), "?": (0, 1)}
_QUOTED_CHARACTERS = 20


class Reader(ABC):
    """Reads a grammar's source from left to right. `blank` is the pattern for what may stand between two items."""

    def __init__(self, source: str, blank: str) -> None:
        self._source = source.removeprefix("\ufeff")
        self._blank = re.compile(blank)
        self._offset = 0

    def _take(self, pattern: str) -> re.Match[str] | None:
        """Skips what is blank, and then moves past a match of the pattern if there is one."""
        self._offset = blank.end() if (blank := self._blank.match(self._source, self._offset)) else self._offset
        return self._take_adjacent(pattern)

    def _take_adjacent(self, pattern: str) -> re.Match[str] | None:
        if match := re.compile(pattern, re.S).match(self._source, self._offset):
            self._offset = match.end()
        return match

    def _expect(self, pattern: str, what: str) -> re.Match[str]:
        return self._take(pattern) or self._fail(f"{what} is expected")

    def _fail(self, cause: str) -> NoReturn:
        line = self._source.count("\n", 0, self._offset) + 1
        rest = self._source[self._offset : self._offset + _QUOTED_CHARACTERS]
        raise ValueError(f"{cause} on line {line}, " + (f"before {rest!r}" if rest else "at the end"))

    @abstractmethod
    def _atom(self) -> Term | None:
        """Reads one item of a sequence, or returns None at the sequence's end."""

    def _sequence(self) -> Term:
        parts = []
        while atom := self._atom():
            parts.append(self._repeated(atom))
        return terms.sequence(*parts)

    def _repeated(self, term: Term) -> Term:
        """Applies any repetition operators that come next."""
        while True:
            if match := self._take(r"[*+?]"):
                term = terms.repeat(term, *_OPERATORS[match[0]])
            elif match := self._take(r"\{\s*(\d*)\s*(?:,\s*(\d*)\s*)?\}|~\s*(\d+)(?:\s*\.\.\s*(\d+))?"):
                least, most = (match[1], match[2]) if match[3] is None else (match[3], match[4])
                most = least if most is None else most
                if most and int(least or 0) > int(most):
                    self._fail(f"the repetition {match[0]} has its greater count first")
                term = terms.repeat(term, int(least or 0), int(most) if most else math.inf)
            else:
                return term
