"""The parser state of a partly written JSON document under a schema."""

import re
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple, Self

from endstop.guidance.parser_state import ParserState
from endstop.guidance.reserve import PendingValues
from endstop.guidance.schema.abridging import abridged
from endstop.guidance.schema.endings import EndingSearch
from endstop.guidance.schema.exact_endings import ExactEndings
from endstop.guidance.schema.filler import Filler
from endstop.guidance.schema.position import (
    COMMA,
    NUMBER_BYTES,
    Expecting,
    InKey,
    InKeyword,
    InNumber,
    InString,
    Position,
)
from endstop.guidance.schema.validator import Validator
from endstop.guidance.schema.whitespace import WHITESPACE

MAX_DEPTH = 64  # parsers and validators recurse, and many give up not far past this
LAYOUT_TOKENS = 3  # the most that whitespace usually adds to a member
_WIDE_SEARCH = 12  # alternatives for each value, if the cheapest ending will not do
_MAX_UNABRIDGED_BYTES = 512
_SHORT_NUMBER = 12  # characters; a number up to this long may use the reserve, since cutting it changes its meaning

_VALUE = re.compile(rb'"(?:[^"\\]|\\.)*+":?|\[\]|\{\}|[\[{]|[^\]},: ]+', re.S)
# For each placeholder in an ending, the extra tokens to reserve so that the model can write a real value there.
_WANTS = {b'""': 12, b"[]": 12, b"{}": 12, b"null": 8, b"true": 1, b"false": 1, b"[": 0, b"{": 0}
_DEFAULT_WANT = 6  # a number, or a string that a pattern, a length or an enum has already given some tokens
_MOST_WANT = max(_WANTS.values())


class SchemaTools(NamedTuple):
    """What all the states under one schema share."""

    filler: Filler  # proposes endings,
    validator: Validator  # which this checks
    exact: ExactEndings


@dataclass(slots=True)
class JsonState(ParserState):
    """A JSON document so far."""

    tools: SchemaTools
    position: Position
    exact_ending: bytes | None = None
    _previous: Position | None = None  # before the last token
    _first_ending: bytes | None = None  # the cached result of the search of width 1, not yet validated
    is_unmoved: bool = False

    @property
    def is_final(self) -> bool:
        container = self.position.container
        return container.parent is None and container.expecting is Expecting.COMMA

    @property
    def depth(self) -> int:
        return self.position.container.depth + bool(self.position.scalar)

    def after_prefill(self, data: bytes) -> Self | None:
        """The client's own whitespace stands, whatever the style."""
        if (position := self.position.in_style("flexible").after(data)) is None:
            return None
        return type(self)(self.tools, position.in_style(self.position.style))

    def extend(self, data: bytes) -> Self | None:
        before, tools, ending = self.position, self.tools, self.exact_ending
        if (position := before.after(data)) is None:
            return None
        scalar, container = position.scalar, position.container
        if scalar is before.scalar and container is before.container:
            return self._unmoved(position)
        if container.parent is None and isinstance(scalar, InNumber):
            return type(self)(tools, position)  # the document may be whole already, though it can go on
        if ending is not None and position.style == "flexible":  # whose endings have no whitespace between values
            if not before.scalar:
                data = data.lstrip(WHITESPACE)
            if position.space and container.expecting is not COMMA:
                data = data.rstrip(WHITESPACE)
        if ending is not None and ending.startswith(data):
            return type(self)(tools, position, ending[len(data) :], before)
        return type(self)(tools, position, self._exact_ending_at(position), before)

    def _unmoved(self, position: Position) -> Self:
        """Returns the state after whitespace or more of a free string, which can usually end as this one could."""
        # But a unique item may now equal an earlier one, and the space of a fixed style was part of the ending.
        ends_as_before = not position.container.is_within_unique if position.scalar else position.style == "flexible"
        ending, first_ending = (self.exact_ending, self._first_ending) if ends_as_before else (None, None)
        if ending is None:
            ending = self._exact_ending_at(position)
        return type(self)(self.tools, position, ending, self.position, first_ending, is_unmoved=True)

    def _exact_ending_at(self, position: Position) -> bytes | None:
        """Returns an exact ending for a later position, unless the validator has yet to see a value on the way."""
        if position.num_doubts > self.position.num_doubts or position.container.depth > MAX_DEPTH:
            return None
        return self.tools.exact.ending_at(position)

    def candidates(self) -> Iterator[bytes]:
        if self.position.container.depth > MAX_DEPTH:
            return
        if self._first_ending is None:
            self._first_ending = next(iter(EndingSearch(self.tools.filler, self.position, 1).run()), None)
        if self._first_ending is not None:
            yield self._first_ending
        for ending in EndingSearch(self.tools.filler, self.position, _WIDE_SEARCH).run():
            if ending != self._first_ending:
                yield ending

    def is_ending(self, candidate: bytes) -> bool:
        position, tools = self.position, self.tools
        # A finished document is validated whole, so that no fault in a shortcut can let a wrong one out.
        if candidate and self._previous and position.length > _MAX_UNABRIDGED_BYTES:
            return tools.validator.accepts(abridged(position, self._previous, tools.exact.filler) + candidate)
        return tools.validator.accepts(position.text() + candidate)

    def most_wanted(self, ending: bytes) -> int:
        num_values = ending.count(b",") + ending.count(b"[") + ending.count(b"{")
        num_open = ending.count(b'""') + ending.count(b"[]") + ending.count(b"{}") + ending.count(b"null")
        return (_DEFAULT_WANT + LAYOUT_TOKENS) * num_values + (_MOST_WANT - _DEFAULT_WANT) * num_open

    def pending_values(self, ending: bytes) -> PendingValues:
        scalar = self.position.scalar
        # An open scalar is given a start so that the ending scans as JSON. `[1:]` drops a value that has begun.
        if isinstance(scalar, InString):
            wants = _wants(b'"' + scalar.partial + ending)[1:]
        elif isinstance(scalar, InKey):
            wants = _wants(b'"' + scalar.partial + ending)
        elif scalar:
            wants = _wants(b"0" + ending)[1:]
        else:
            wants = _wants(ending)
        is_delicate = isinstance(scalar, InNumber) and len(scalar.text) <= _SHORT_NUMBER
        return PendingValues(wants, self.position.num_values + len(wants), is_delicate)

    def overruled(self, wanted: bytes, written: bytes) -> list[str]:
        position, container = self.position, self.position.container
        match position.scalar:
            case InString() | InKeyword():
                is_in_member = True
            case InNumber():
                is_in_member = any(data[:1] and data[0] in NUMBER_BYTES for data in (wanted, written))
            case _:
                is_in_member = container.expecting in (Expecting.COLON, Expecting.VALUE)
        pointers = [container.member_pointer if is_in_member else container.pointer]
        for byte in written:  # any value that starts in these bytes is not the model's own either
            before, position = position, position.after(bytes([byte])) or position
            if position.num_values > before.num_values and position.scalar:
                pointers.append(position.container.member_pointer)
            elif before.container.expecting is Expecting.FIRST and position.container.depth < before.container.depth:
                pointers.append(before.container.pointer)
        return pointers


@lru_cache(maxsize=1 << 10)
def _wants(text: bytes) -> tuple[int, ...]:
    """Returns the extra tokens to reserve for each value in a piece of JSON. Keys are skipped."""
    return tuple(_WANTS.get(value, _DEFAULT_WANT) for value in _VALUE.findall(text) if not value.endswith(b":"))
