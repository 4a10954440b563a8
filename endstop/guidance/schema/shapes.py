"""The data that a schema compiles to: a table of nodes, each a list of the shapes that a value may have.

A shape is one JSON type with its limits, and names its children by their indexes in the table. The shapes may allow
more than the schema does, since a JSON Schema validator checks each document too.
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

from endstop.guidance.patterns import terms
from endstop.guidance.patterns.syntax import parse
from endstop.guidance.patterns.terms import Term

ANY_VALUE, NO_VALUE = 0, 1  # the first two nodes of every table


@dataclass(frozen=True, eq=False)
class Keyword:
    """One of the literals `true`, `false` and `null`."""

    text: str


@dataclass(frozen=True, eq=False)
class Number:
    """A number from `low` to `high`, both included unless they are in `avoided`."""

    is_integer: bool = False
    low: float = -math.inf
    high: float = math.inf
    steps: list[float] = field(default_factory=list)  # the number is a multiple of each of these
    avoided_steps: list[float] = field(default_factory=list)  # and of none of these
    avoided: list[float] = field(default_factory=list)  # an exclusive bound is here too


@dataclass(frozen=True, eq=False)
class String:
    """A string that is one of `options`, or else is within the lengths and the patterns."""

    options: list[str] | None = None  # if given, they are filtered already, and the other fields are unused
    min_length: int = 0
    max_length: float = math.inf
    patterns: list[str] = field(default_factory=list)
    avoided_patterns: list[str] = field(default_factory=list)
    avoided: list[str] = field(default_factory=list)

    @cached_property
    def term(self) -> Term:
        """The regular language of the strings that this shape allows."""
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

    def item(self, index: int) -> int:
        if index >= self.max_items:
            return NO_VALUE
        return self.prefix[index] if index < len(self.prefix) else self.rest


@dataclass(frozen=True, eq=False)
class Object:
    """An object whose declared properties come in their order, and any others after them."""

    properties: dict[str, int] = field(default_factory=dict)
    required: list[str] = field(default_factory=list)  # all of them declared, and in order
    patterned: dict[str, int] = field(default_factory=dict)  # the node for each pattern of `patternProperties`
    additional: int = ANY_VALUE
    names: int = ANY_VALUE  # the node that an undeclared key must itself satisfy
    min_properties: int = 0
    max_properties: float = math.inf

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

    def undecided(self, keys: tuple[str, ...]) -> list[str]:
        """Returns the declared properties that could still come after these keys."""
        return self._order[self._ranks.get(keys[-1], len(self._order)) + 1 :] if keys else self._order

    def missing(self, keys: tuple[str, ...]) -> list[str]:
        """Returns the required properties that must still come after these keys."""
        last = self._ranks.get(keys[-1], len(self._order)) if keys else -1
        return [key for key in self.required if self._ranks[key] > last]

    def admits(self, keys: tuple[str, ...], key: str) -> bool:
        """Whether `key` may come next, as far as order goes."""
        missing, rank = self.missing(keys), self._ranks.get(key)
        if rank is None:
            return not missing and key not in keys
        is_ahead = not keys or self._ranks.get(keys[-1], rank) < rank
        return is_ahead and (not missing or rank <= self._ranks[missing[0]])

    @cached_property
    def _order(self) -> list[str]:
        return list(self.properties)

    @cached_property
    def _ranks(self) -> dict[str, int]:
        return {key: rank for rank, key in enumerate(self.properties)}


Shape = Keyword | Number | String | Array | Object
Nodes = list[list[Shape]]
