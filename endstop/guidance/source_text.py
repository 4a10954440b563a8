"""The text of a request, as its guide reads it: what a reply may quote, and how much repetition it was asked for."""

import re
from collections.abc import Iterable, Iterator
from functools import cached_property

from endstop.guidance.counts import largest_count

_BOUNDARY = b"\xff"  # between two parts. UTF-8 has no such byte, so nothing is quoted across it.
_CHARACTER = re.compile(rb"[\x00-\x7f]|[\xc0-\xf7][\x80-\xbf]+")
_WORD = re.compile(rb"[\w\x80-\xf7]+")
_MAX_WORDS = 16


class SourceText:
    """The parts of a request's text, such as its messages. Each method takes time linear in their length."""

    def __init__(self, parts: Iterable[str] = ()) -> None:
        self.data = _BOUNDARY.join(part.encode(errors="replace") for part in parts)

    def has(self, span: str) -> bool:
        return span.encode() in self.data

    def ends_of(self, span: bytes) -> Iterator[int]:
        """Yields the offset in `data` just past each occurrence of the span."""
        start = -1
        while (start := self.data.find(span, start + 1)) >= 0:
            yield start + len(span)

    def characters_after(self, span: str) -> list[str]:
        """Returns the distinct characters that follow the span somewhere, in the order of their code points."""
        if not span:
            return sorted(set(self.data.decode(errors="ignore")))
        matches = (_CHARACTER.match(self.data, end) for end in self.ends_of(span.encode()))
        return sorted({match[0].decode() for match in matches if match})

    def repeats_asked_for(self, unit: bytes) -> int:
        """Returns how often a reply may have been asked to repeat `unit`: to copy the text, or to reach a count."""
        words = _WORD.findall(unit)[:_MAX_WORDS] or [unit.strip() or unit]
        counts = [count for word in words if (count := self.data.count(word))]
        return max(min(counts, default=0), self._largest_count)

    @cached_property
    def _largest_count(self) -> int:
        return largest_count(self.data)
