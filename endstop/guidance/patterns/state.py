"""Follows a pattern that has no token table, because it would be too large or the pattern has lookarounds."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Self

from endstop.guidance.parser_state import ParserState
from endstop.guidance.patterns import search, terms, utf8
from endstop.guidance.patterns.syntax import Pattern
from endstop.guidance.patterns.terms import Term

_NUM_WIDE_MATCHES = 24  # the endings to search for if the shortest will not do


@dataclass(frozen=True)
class PatternState(ParserState):
    """The parser state of a regular expression or a choice: the term that the rest of the text must match."""

    term: Term
    check: Pattern | None = None  # checks the whole text, if the term matches more than the pattern does
    text: str = ""
    partial: bytes = b""  # the first bytes of an unfinished UTF-8 character

    @property
    def is_final(self) -> bool:
        return self.term is terms.EMPTY and not self.partial

    def extend(self, data: bytes) -> Self | None:
        if (decoded := utf8.split(self.partial + data)) is None:
            return None
        text, partial = decoded
        term = terms.after(self.term, text)
        return None if term is terms.NOTHING else type(self)(term, self.check, self.text + text, partial)

    def candidates(self) -> Iterator[bytes]:
        heads = search.samples(self.term, *utf8.code_range(self.partial)) if self.partial else [""]
        for count in (1, _NUM_WIDE_MATCHES):
            texts = [head + tail for head in heads for tail in search.matches(terms.after(self.term, head), count)]
            yield from (text.encode()[len(self.partial) :] for text in sorted(texts, key=len))

    def is_ending(self, candidate: bytes) -> bool:
        return self.check is None or self.check.accepts(self.text + (self.partial + candidate).decode())
