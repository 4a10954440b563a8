"""Finds markers, such as `<tool_call>`, in text that arrives in pieces."""

from typing import AnyStr, NamedTuple, Self

SPACE = b" \t\r\n"


class Match(NamedTuple):
    """A marker that was found, with the text on each side of it."""

    before: bytes  # without the white space that leads up to the marker
    marker: bytes
    after: bytes


class MarkerScanner(NamedTuple):
    """The markers to look for, and the text held back because it may begin one. It is immutable."""

    anywhere: tuple[bytes, ...] = ()
    at_start: tuple[bytes, ...] = ()  # white space before and inside these does not count
    held: bytes = b""

    def feed(self, piece: bytes) -> Match | tuple[bytes, Self]:
        """Returns the first marker. With none, returns the text that can be no part of one, and the next scanner."""
        text = self.held + piece
        begun = without_space(text) if self.at_start else b""
        if marker := next((marker for marker in self.at_start if begun.startswith(marker)), None):
            ends = [end for end, byte in enumerate(text, 1) if byte not in SPACE]
            return Match(b"", marker, text[ends[len(marker) - 1] :])
        if found := [(start, marker) for marker in self.anywhere if (start := text.find(marker)) >= 0]:
            start, marker = min(found)
            return Match(text[:start].rstrip(SPACE), marker, text[start + len(marker) :])
        if any(marker.startswith(begun) for marker in self.at_start):
            return b"", self._replace(held=text)
        cut = min((len(text[: partial_match(text, each)].rstrip(SPACE)) for each in self.anywhere), default=len(text))
        return text[:cut], type(self)(self.anywhere, (), text[cut:])


def without_space(text: bytes) -> bytes:
    return text.translate(None, SPACE)


def partial_match(text: AnyStr, marker: AnyStr) -> int:
    """Returns where the longest ending of `text` that is an unfinished `marker` starts, or else the text's length."""
    start = text.find(marker[:1], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[:1], start + 1)
    return start if start >= 0 else len(text)
