"""Finds markers in text that arrives in pieces. The guide and the parser share it, and so they always agree."""

import re
from typing import NamedTuple, Self

from endstop.text.stops import partial_match

_SPACE = " \t\r\n"


class Hit(NamedTuple):
    before: str  # less the white space that leads up to the marker
    marker: str
    after: str


class Watch(NamedTuple):
    anywhere: tuple[str, ...] = ()
    at_start: tuple[str, ...] = ()  # white space before and inside these does not count
    held: str = ""

    def feed(self, piece: str) -> Hit | tuple[str, Self]:
        """The first marker, or else the text that can be no part of one, and the watch to go on with."""
        text = self.held + piece
        begun = squeezed(text) if self.at_start else ""
        if marker := next((marker for marker in self.at_start if begun.startswith(marker)), None):
            ends = [end for end, character in enumerate(text, 1) if character not in _SPACE]
            return Hit("", marker, text[ends[len(marker) - 1] :])
        if found := [(start, marker) for marker in self.anywhere if (start := text.find(marker)) >= 0]:
            start, marker = min(found)
            return Hit(text[:start].rstrip(_SPACE), marker, text[start + len(marker) :])
        if any(marker.startswith(begun) for marker in self.at_start):
            return "", self._replace(held=text)
        cut = min((len(text[: partial_match(text, each)].rstrip(_SPACE)) for each in self.anywhere), default=len(text))
        return text[:cut], type(self)(self.anywhere, (), text[cut:])


def squeezed(text: str) -> str:
    return re.sub(f"[{_SPACE}]+", "", text)
