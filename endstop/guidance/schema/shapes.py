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

    options: list[str] | None = None  # if given, they are filtered already, and lengths and patterns are unused
    min_length: int = 0
    max_length: float = math.inf
    patterns: list[str] = field(default_factory=list)
    avoided_patterns: list[str] = field(default_factory=list)
    avoided: list[str] = field(default_factory=list)
    is_quote: bool = False  # it has `x-quote`
    source: Term | None = None  # for a quote, the spans of one request's text. A shared plan has None.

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

    def unused(self, keys: tuple[str, ...]) -> list[str]:
        """Returns the declared properties that are not among these keys."""
        used = set(keys)
        return [key for key in self.properties if key not in used]

    def missing(self, keys: tuple[str, ...]) -> list[str]:
        """Returns the required properties that are not among these keys."""
        used = set(keys)
        return [key for key in self.required if key not in used]

    def next_declared(self, keys: tuple[str, ...]) -> list[str]:
        """Returns the declared properties that may come next after these keys."""
        used = set(keys)
        waiting = set([key for key in self.ordered if key not in used][1:])
        return [key for key in self.properties if key not in used and key not in waiting]

    def takes_others(self, keys: tuple[str, ...]) -> bool:
        """Whether an undeclared key may come next after these keys, as far as order goes."""
        return self.invites_others or not self.missing(keys)

    def admits(self, keys: tuple[str, ...], key: str) -> bool:
        """Whether `key` may come next after these keys, as far as order goes."""
        if key in self.properties:
            return key in self.next_declared(keys)
        return key not in keys and self.takes_others(keys)


Shape = Keyword | Number | String | Array | Object
Nodes = list[list[Shape]]
