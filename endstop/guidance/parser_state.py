"""The interface between a `WitnessGuide` and the parser for its kind of constraint."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, Self

from endstop.guidance.reserve import PendingValues


class ParserState(ABC):
    """The text of a document so far, parsed. It is immutable, and its defaults suit a document that is one value.

    An "ending" is a text that, appended, makes the document whole and valid.
    """

    may_lack_ending: ClassVar[bool] = False  # every state is known to have an ending, but the search may miss it

    @property
    @abstractmethod
    def is_final(self) -> bool:
        """Whether nothing can follow."""

    @abstractmethod
    def extend(self, data: bytes) -> Self | None:
        """Returns the state after more text, or None if no document starts that way. It may yet have no ending."""

    @abstractmethod
    def candidates(self) -> Iterator[bytes]:
        """Yields texts that may be endings. The first is quick to find, and usually the shortest."""

    def is_ending(self, candidate: bytes) -> bool:
        """Checks one of the `candidates` in full."""
        return True

    def endings(self) -> Iterator[bytes]:
        return filter(self.is_ending, self.candidates())

    def pending_values(self, ending: bytes) -> PendingValues:
        """Describes the values that the document still needs, if it is to end in that way."""
        return PendingValues()

    def overruled(self, wanted: bytes, written: bytes) -> list[str]:
        """Returns the pointers of the values that change if `written` comes next in place of the model's `wanted`."""
        return [""]
