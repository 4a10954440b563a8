"""The interface between a `WitnessGuide` and the parser for its kind of constraint."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import ClassVar, Self

from endstop.guidance.reserve import PendingValues


class ParserState(ABC):
    """An immutable parse of a document's text so far. The default methods treat the document as a single value.

    An "ending" is a text that, appended, makes the document whole and valid.
    """

    __slots__ = ()

    may_lack_ending: bool = False  # True if every state has an ending, but `candidates` may miss it
    # The tokens that a grammar takes next by their ids, even if they have no text.
    named_tokens: ClassVar[Sequence[int]] = ()
    # An ending that is known without a search or a check, though it may not be the shortest.
    exact_ending: bytes | None = None
    # True if the last token changed nothing about what may follow, as in a free string. The mask then stays the same.
    is_unmoved: bool = False

    @property
    @abstractmethod
    def is_final(self) -> bool:
        """Whether nothing can follow."""

    @abstractmethod
    def extend(self, data: bytes) -> Self | None:
        """Returns the state after more text, or None if no document starts that way.

        The check may be partial, so a state that is returned can still turn out to have no ending.
        """

    def for_reply(self) -> Self:
        """Returns the state with which a reply begins. A parser that has mutable parts makes a copy."""
        return self

    def extend_token(self, token_id: int, data: bytes) -> Self | None:
        """Like `extend`, for a token whose text is `data`. A special token has none."""
        return self.extend(data) if data else None

    def after_prefill(self, data: bytes) -> Self | None:
        """Like `extend`, for the beginning of a document that the client wrote."""
        return self.extend(data)

    @property
    def depth(self) -> int:
        """How many values are open."""
        return 0

    @abstractmethod
    def candidates(self) -> Iterator[bytes]:
        """Yields texts that may be endings. The first is quick to find, and usually the shortest."""

    def is_ending(self, candidate: bytes) -> bool:
        """Whether one of the `candidates` really is an ending. This is the full check, and may be slow."""
        return True

    def endings(self) -> Iterator[bytes]:
        return filter(self.is_ending, self.candidates())

    def pending_values(self, ending: bytes) -> PendingValues:
        """Returns the values that `ending` would fill in with placeholders."""
        return PendingValues()

    def most_wanted(self, ending: bytes) -> int:
        """Returns a quick upper bound on the tokens that a guide would keep in reserve for `pending_values`."""
        return 0

    def overruled(self, wanted: bytes, written: bytes) -> list[str]:
        """Returns the pointers of the values that change if `written` comes next in place of the model's `wanted`."""
        return [""]
