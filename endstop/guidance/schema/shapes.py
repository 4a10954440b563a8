"""The data that a schema compiles to: a table of nodes, each a list of the shapes that a value may have.

A shape is one JSON type with its limits, and names its children by their indexes in the table. The shapes may allow
more than the schema does. Those that do have `is_exact` cleared, and a JSON Schema validator checks their values too.
"""

import math
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise

from endstop.guidance.patterns import terms
from endstop.guidance.patterns.syntax import parse
from endstop.guidance.patterns.terms import Term

ANY_VALUE, NO_VALUE = 0, 1  # the first two nodes of every table


@dataclass(frozen=True, eq=False)
class Keyword:
    """One of the literals `true`, `false` and `null`."""

    text: str
    is_exact: bool = True


@dataclass(frozen=True, eq=False)
class Number:
    """A number from `low` to `high`, both included unless they are in `avoided`."""

    is_integer: bool = False
    low: float = -math.inf
    high: float = math.inf
    steps: list[float] = field(default_factory=list)  # the number is a multiple of each of these
    avoided_steps: list[float] = field(default_factory=list)  # and of none of these
    avoided: list[float] = field(default_factory=list)  # an exclusive bound is here too
    is_exact: bool = True


@dataclass(frozen=True, eq=False)
class String:
    """A string that is one of `options`, or else is within the lengths and the patterns."""

    options: list[str] | None = None  # if given, they are filtered already, and lengths and patterns are unused
    min_length: int = 0
    max_length: float = math.inf
    patterns: list[str] = field(default_factory=list)
    avoided_patterns: list[str] = field(default_factory=list)
    avoided: list[str] = field(default_factory=list)
    is_quote: bool = False  # it has `x-quote`
    source: Term | None = None  # for a quote, the spans of one request's text. A shared plan has None.
    is_subset: bool = False  # of another shape of its node, so the masks can leave it out
    is_exact: bool = True

    @cached_property
    def term(self) -> Term:
        """The regular language of the strings that this shape allows."""
        return terms.both([self._own_term(), self.source]) if self.source else self._own_term()

    def _own_term(self) -> Term:
        if self.options is not None:
            return terms.either(map(terms.word, self.options))
        unwanted = [
            *(parse(each, is_search=True).term for each in self.avoided_patterns),
            *map(terms.word, self.avoided),
        ]
        return terms.both(
            [
                terms.repeat(terms.ANY_CHARACTER, self.min_length, self.max_length),
                *(parse(each, is_search=True).term for each in self.patterns),
                terms.anything_except(terms.either(unwanted)),
            ]
        )


@dataclass(frozen=True, eq=False)
class Array:
    """An array whose first items have the nodes in `prefix`, and whose other items have the node `rest`."""

    prefix: list[int] = field(default_factory=list)
    rest: int = ANY_VALUE
    min_items: int = 0
    max_items: float = math.inf
    is_unique: bool = False
    contains: list[int] = field(default_factory=list)  # items to add, if the others do not satisfy `contains`
    is_exact: bool = True

    def item(self, index: int) -> int:
        if index >= self.max_items:
            return NO_VALUE
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(frozen=True, eq=False)
class Object:
    """An object. Its keys may come in any order, within the limits that `ordered` and `invites_others` set."""

    properties: dict[str, int] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)  # all of them are in `properties`
    ordered: list[str] = field(default_factory=list)  # the required keys that must keep this order among themselves
    # Whether the schema itself provides for undeclared keys. If it merely fails to forbid them, they may come only
    # after the required ones, or a model could put a key of its own in the place of one of those.
    invites_others: bool = False
    patterned: dict[str, int] = field(default_factory=dict)  # the node for each pattern of `patternProperties`
    additional: int = ANY_VALUE
    names: int = ANY_VALUE  # the node that an undeclared key must itself satisfy
    min_properties: int = 0
    max_properties: float = math.inf
    is_exact: bool = True

    @cached_property
    def _sorted_keys(self) -> list[str]:
        return sorted(self.properties)

    @cached_property
    def _predecessors(self) -> dict[str, str]:
        return {key: before for before, key in pairwise(self.ordered)}

    def value(self, key: str) -> int:
        """Returns the node for the value of the property `key`."""
        if key in self.properties:
            return self.properties[key]
        for source, node in self.patterned.items():
            pattern = parse(source, is_search=True)
            is_match = pattern.accepts(key)
            if pattern.is_exact and is_match != terms.after(pattern.term, key).matches_empty:
                return NO_VALUE  # validators would disagree about this key
            if is_match:
                return node
        return self.additional

    def is_exact_for(self, key: str) -> bool:
        """Whether `value(key)` is all that the schema asks of this property's value."""
        if key in self.properties or not self.patterned:
            return True
        num_matches = sum(terms.after(parse(each, is_search=True).term, key).matches_empty for each in self.patterned)
        return num_matches <= 1 and key.isascii() and key.isprintable()  # on other keys, regex dialects disagree

    def unused(self, keys: frozenset[str]) -> list[str]:
        """Returns the declared properties that are not among these keys."""
        return [key for key in self.properties if key not in keys]

    def missing(self, keys: frozenset[str]) -> list[str]:
        """Returns the required properties that are not among these keys."""
        return [key for key in self.required if key not in keys]

    def next_declared(self, keys: frozenset[str], start: str = "") -> Iterator[str]:
        """Yields the declared properties that begin with `start` and may come next after these keys, sorted."""
        declared = self._sorted_keys
        for index in range(bisect_left(declared, start), len(declared)):
            if not (key := declared[index]).startswith(start):
                return
            if self.admits(keys, key):
                yield key

    def takes_others(self, keys: frozenset[str]) -> bool:
        """Whether an undeclared key may come next after these keys, as far as order goes."""
        return self.invites_others or keys.issuperset(self.required)

    def admits(self, keys: frozenset[str], key: str) -> bool:
        """Whether `key` may come next after these keys, as far as order goes."""
        if key in keys:
            return False
        if key in self._predecessors:
            return self._predecessors[key] in keys
        return key in self.properties or self.takes_others(keys)


Shape = Keyword | Number | String | Array | Object
Nodes = list[list[Shape]]


def has_exact_filling(shape: Shape) -> bool:
    """Whether a filler's value of this shape is sure to be valid. Its search for distinct items is not exact."""
    return shape.is_exact and not (isinstance(shape, Array) and shape.is_unique and shape.min_items > 1)
