"""The parser state of tagged arguments. The schema's own parser judges them, and proposes their endings, as JSON."""

import os
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain, islice
from typing import Self

from endstop.guidance.arguments.guide import Translation
from endstop.guidance.arguments.reading import Mode, Reader, Reading
from endstop.guidance.arguments.writing import write_ending
from endstop.guidance.parser_state import ParserState
from endstop.guidance.reserve import PendingValues
from endstop.protocol.reply_format import ArgumentSyntax


@dataclass(frozen=True)
class TaggedState(Translation):
    """A call's arguments so far, from the start of their first key."""

    reader: Reader
    readings: list[Reading]  # the likeliest first
    written: bytes = b""
    known_ending: bytes | None = None  # the `exact_ending` of the state before, if it still holds

    @classmethod
    def start(cls, syntax: ArgumentSyntax, json: ParserState) -> Self | None:
        """Returns None if the JSON parser allows no key."""
        readings = list(Reading(json, Mode.KEY).fed(b'{"'))
        return cls(Reader(syntax), readings) if readings else None

    @property
    def may_lack_ending(self) -> bool:  # type: ignore[override]
        return self._json.may_lack_ending

    @property
    def is_final(self) -> bool:
        return _has_ended(self.readings[0])

    @property
    def depth(self) -> int:
        return self._json.depth

    @cached_property
    def exact_ending(self) -> bytes | None:  # type: ignore[override]
        if self.known_ending is not None:
            return self.known_ending
        for reading in self.readings:
            if (json := reading.json.exact_ending) is not None:
                text = write_ending(self.reader.syntax, reading, json)
                if (end := self.extend(text)) and end.is_final and end.written == reading.unsettled + json:
                    return text
        return None

    def for_reply(self) -> Self:
        return replace(self, readings=[each._replace(json=each.json.for_reply()) for each in self.readings])

    def extend(self, data: bytes) -> Self | None:
        if not (readings := self.reader.after(self.readings, data)):
            return None
        readings = [*filter(_has_ended, readings)] or readings
        written = os.path.commonprefix([each.unsettled for each in readings]) or b""
        settled = [each._replace(unsettled=each.unsettled[len(written) :]) for each in readings]
        ends_as_before = readings[0].json.is_unmoved and self.reader.is_plain_text(self.readings, data)
        is_known = ends_as_before and readings[0].json.exact_ending == self._json.exact_ending
        return type(self)(self.reader, settled, written, self.exact_ending if is_known else None)

    def candidates(self) -> Iterator[bytes]:
        """Every reading's first ending comes before any reading's second."""
        streams = [self._endings_of(reading) for reading in self.readings]
        yield from sorted(chain.from_iterable(islice(each, 1) for each in streams), key=len)
        yield from chain.from_iterable(streams)

    def is_ending(self, candidate: bytes) -> bool:
        end = self.extend(candidate)
        return end is not None and end.is_final and end.readings[0].json.is_ending(b"")

    def pending_values(self, ending: bytes) -> PendingValues:
        json = self._json.exact_ending or next(self._json.candidates(), None)
        return PendingValues() if json is None else self._json.pending_values(json)

    def most_wanted(self, ending: bytes) -> int:
        return max(each.json.most_wanted(each.json.exact_ending or b"") for each in self.readings)

    def overruled(self, wanted: bytes, written: bytes) -> list[str]:
        """The pointer of the open value, if there is one, and of any value that begins in what is written."""
        in_value = self._json.overruled(b"0", b"")
        after = self.extend(written)
        return [*in_value, *after._json.overruled(b"0", b"")] if after and after.depth > self.depth else in_value

    @property
    def _json(self) -> ParserState:
        """The JSON parser of the reading in which the current value goes on, which is the last."""
        return self.readings[-1].json

    def _endings_of(self, reading: Reading) -> Iterator[bytes]:
        firsts = [b""]
        if reading.mode is Mode.VALUE and not reading.recent and reading.value:  # its tag has limited its type
            firsts = [each.encode() for each in reading.value.first_characters or ""]
        for first in firsts:
            for begun in reading.fed(first):
                for json in begun.json.candidates():
                    yield write_ending(self.reader.syntax, reading, first + json)


def _has_ended(reading: Reading) -> bool:
    return reading.mode is Mode.END and not reading.literal
