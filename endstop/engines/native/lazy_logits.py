"""Logits that are computed only when they are read, so that a narrow mask spares most of the LM head."""

import time
from typing import Protocol, Self, overload

from endstop.engines.native.batch import Floats
from endstop.protocol.bitmask import Mask


class Head(Protocol):
    """A model's LM head, with the hidden states of one step's logit rows."""

    def all_logits(self) -> Floats:
        """Returns [logit rows, vocabulary]."""

    def some_logits(self, row: int, mask: Mask) -> Floats | None:
        """Returns a row that is right wherever the mask is set, or None if that would save too little."""


class _Shared:
    """What all the slices of one step's logits have in common."""

    def __init__(self, head: Head) -> None:
        self.head = head
        self.logits: Floats | None = None
        self.seconds = 0.0


class LazyLogits:
    """Some rows of a step's logits. Indexing by a number computes all of the step's rows, once."""

    def __init__(self, shared: _Shared, rows: range) -> None:
        self._shared = shared
        self._rows = rows

    @classmethod
    def of(cls, head: Head, num_rows: int) -> Self:
        return cls(_Shared(head), range(num_rows))

    @property
    def is_computed(self) -> bool:
        return self._shared.logits is not None

    @property
    def seconds(self) -> float:
        """The time that computing all the rows took, or 0 if nothing has needed them."""
        return self._shared.seconds

    @overload
    def __getitem__(self, index: int) -> Floats: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Floats | Self:
        shared = self._shared
        if isinstance(index, slice):
            return type(self)(shared, self._rows[index])
        if shared.logits is None:
            start = time.perf_counter()
            shared.logits = shared.head.all_logits()
            shared.seconds = time.perf_counter() - start
        row: Floats = shared.logits[self._rows[index]]
        return row

    def under(self, index: int, mask: Mask) -> Floats:
        """Returns a row that is right wherever the mask is set."""
        row = self._shared.head.some_logits(self._rows[index], mask)
        return self[index] if row is None else row
