"""Tells a runner which LoRA adapter each row of a batch has."""

import itertools
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from torch import Tensor

Factors = dict[str, tuple[Tensor, Tensor]]  # A as [rank, inputs] and B as [outputs, rank], by layer

NO_ADAPTER = 0

_NUMBERS = itertools.count(NO_ADAPTER + 1)


@dataclass(frozen=True, eq=False)
class LoadedAdapter:
    """An adapter's weights in a runner's own layout. A batch holds only arrays, so it names them by number."""

    weights: Any
    number: int = field(default_factory=lambda: next(_NUMBERS))


class LoadedAdapters:
    """A runner's adapters, by number. Each stays for as long as a sequence or a cache holds it."""

    def __init__(self) -> None:
        self._by_number: WeakValueDictionary[int, LoadedAdapter] = WeakValueDictionary()

    def add(self, weights: Any) -> LoadedAdapter:
        loaded = LoadedAdapter(weights)
        self._by_number[loaded.number] = loaded
        return loaded

    def weights(self, number: int) -> Any:
        return self._by_number[number].weights
