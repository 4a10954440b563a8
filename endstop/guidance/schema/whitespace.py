"""The whitespace between the parts of a JSON document: how much is allowed, and what a model has shown of its own."""

from collections.abc import Mapping
from typing import NamedTuple, Self

WHITESPACE = b" \t\r\n"

_MAX_LINE_BREAKS = 3
_MAX_BYTES = 24  # in one run, and so many more for each level of nesting:
_MAX_BYTES_PER_LEVEL = 8


def is_bounded(space: bytes, depth: int) -> bool:
    """Whether a run of whitespace is short enough to be layout, and not a model that has got stuck."""
    return len(space) <= _MAX_BYTES + _MAX_BYTES_PER_LEVEL * depth and space.count(b"\n") <= _MAX_LINE_BREAKS


class Habits(NamedTuple):
    """The whitespace that a document has had so far in each kind of place. None means that it has yet to show."""

    before_colon: bytes = b""
    after_colon: bytes | None = None
    after_comma: bytes | None = None  # where members share a line
    openings: Mapping[tuple[int, bool], bytes] = {}  # after an opening bracket, by its depth and whether it is a brace

    def with_opening(self, depth: int, is_object: bool, space: bytes) -> Self:
        if self.openings.get((depth, is_object)) == space:
            return self
        return self._replace(openings={**self.openings, (depth, is_object): space})
