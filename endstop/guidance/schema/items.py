"""Tells whether an item repeats an earlier one of its array, for `uniqueItems`, at a cost that does not grow."""

import json
from collections.abc import Iterator
from functools import lru_cache
from itertools import islice
from typing import NamedTuple, Self

_MAX_CACHED_BYTES = 128


def _number(text: str) -> float:
    value = float(text)
    return int(value) if value.is_integer() else value


_decode = json.JSONDecoder(parse_float=_number).decode
_encode = json.JSONEncoder(sort_keys=True).encode


def canonical(text: bytes) -> str:
    """Returns a JSON value's text in a form that is the same for equal values, such as `1` and `1.0`."""
    return _canonical_short(text) if len(text) <= _MAX_CACHED_BYTES else _canonical(text)


def _canonical(text: bytes) -> str:
    return _encode(_decode(text.decode()))


_canonical_short = lru_cache(1 << 15)(_canonical)


class Items(NamedTuple):
    """The distinct items so far, as an immutable set: the first `size` keys of a dict that later sets add to."""

    indexes: dict[str, int]
    size: int = 0

    def has(self, item: str) -> bool:
        return self.indexes.get(item, self.size) < self.size

    def listed(self) -> Iterator[str]:
        return islice(list(self.indexes), self.size)

    def plus(self, item: str) -> Self:
        if self.has(item):
            return self
        if self.size and len(self.indexes) == self.size:
            self.indexes.setdefault(item, self.size)
        if self.indexes.get(item) == self.size:
            return type(self)(self.indexes, self.size + 1)
        # The set is empty, or it has been given another item here before, for a token that was then not taken.
        return type(self)({each: index for index, each in enumerate((*self.listed(), item))}, self.size + 1)


NO_ITEMS = Items({})
