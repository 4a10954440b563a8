"""The start of a document, as a guide with no token table needs to know it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import ClassVar, NamedTuple, Self


class Outlook(NamedTuple):
    """The values of a document that is to end in a certain way."""

    wants: tuple[int, ...] = ()  # for each value that has not begun, the extra tokens that a real answer may take
    num_values: int = 0  # begun or not
    is_delicate: bool = False  # cutting the current value would change its meaning, as with 42 and 4


class Prefix(ABC):
    """Immutable. The defaults suit a document that is one value."""

    may_lack_ending: ClassVar[bool] = False  # each prefix is known to have one, but a search may fail to find it

    @property
    @abstractmethod
    def is_final(self) -> bool:
        """Whether nothing can follow."""

    @abstractmethod
    def extend(self, data: bytes) -> Self | None:
        """None only if no document starts that way. A prefix may still turn out to have no ending."""

    @abstractmethod
    def candidates(self) -> Iterator[bytes]:
        """Texts that may make this a valid document. The first is quick to find, and usually the shortest."""

    def is_ending(self, candidate: bytes) -> bool:
        return True

    def endings(self) -> Iterator[bytes]:
        return filter(self.is_ending, self.candidates())

    def outlook(self, ending: bytes) -> Outlook:
        return Outlook()

    def overruled(self, wanted: bytes, written: bytes) -> list[str]:
        """The values that are affected if `written` comes next in place of `wanted`, which starts differently."""
        return [""]
