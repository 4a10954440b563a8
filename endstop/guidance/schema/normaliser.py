"""Turns a schema's rules into a table of nodes, each a list of the shapes that a value may have.

There is a node for every combination of rules that some value must meet. Each branch of that combination (one way
through its `anyOf`, `if` and so on) is merged into shapes for the JSON types that it allows.
"""

import math
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import combinations, islice
from typing import Any

from endstop.guidance.patterns.syntax import parse
from endstop.guidance.schema import numbers
from endstop.guidance.schema.branches import Branch, Brancher, enum_of, member_rules, types_of, values_of
from endstop.guidance.schema.exactness import exact_subsets, mark_inexact
from endstop.guidance.schema.rules import NEVER, Rule
from endstop.guidance.schema.shapes import ANY_VALUE, NO_VALUE, Array, Keyword, Nodes, Number, Object, Shape, String

_KEYWORDS: dict[str, list[bool | None]] = {"null": [None], "boolean": [False, True]}
_IMPLIED_TYPES = {"properties": "object", "required": "object", "items": "array", "prefixItems": "array"}
_MAX_PLACEMENTS = 32  # of the items that `contains` asks for, among `prefixItems`


class Normaliser:
    """Builds the table `nodes` from a root rule. `root` is the index of the document's node."""

    def __init__(self, root: Rule, keeps_order: bool, is_inexact: bool, is_thorough: bool, implies_types: bool) -> None:
        """With `implies_types`, a schema that has `properties` and no `type` is an object, as its author meant.

        `is_thorough` makes `oneOf` more exact and allows more branches, at the price of a larger table. With
        `keeps_order`, required properties come in the schema's order. With `is_inexact`, no shape is exact.
        """
        self._brancher = Brancher(is_thorough)
        self._implies_types = implies_types
        self._keeps_order = keeps_order
        self._indexes: dict[object, int] = {}
        self._choices: list[list[Branch]] = []
        self.sources: list[list[Rule]] = []  # each node's rules, for error messages
        self._node([])  # ANY_VALUE
        self._node([NEVER])  # NO_VALUE
        self.root = self._node([root])
        nodes: Nodes = []
        branch_of: dict[Shape, Branch] = {}
        for branches in self._choices:  # the list grows during the loop, as children are found
            found = {shape: branch for branch in branches for shape in self._shapes(branch)}
            nodes.append(_with_points(list(found), branches))
            branch_of.update(zip(nodes[-1], found.values(), strict=True))
        self.nodes = mark_inexact(nodes, self._choices, branch_of, is_inexact)

    def _node(self, rules: Iterable[Rule]) -> int:
        """Returns the index of the node for values that meet all the rules, and adds the node if it is new."""
        rules = list(rules)
        branches = self._brancher.of_all(rules)
        branches = [()] if () in branches else branches
        key = tuple(branches or rules)  # impossible nodes stay apart, so that each keeps its cause
        if key not in self._indexes:
            self._indexes[key] = len(self._choices)
            self._choices.append(branches)
            self.sources.append(rules)
        return self._indexes[key]

    def _shapes(self, branch: Branch) -> Iterator[Shape]:
        types, enum = types_of(branch), enum_of(branch)
        if self._implies_types and enum is None and not values_of(branch, "type"):
            types = frozenset(kind for name, kind in _IMPLIED_TYPES.items() if any(values_of(branch, name))) or types
        avoided = [value for values in values_of(branch, "notEnum") for value in values]
        if "string" in types:
            yield from _strings(branch, enum, avoided)
        if types & {"integer", "number"}:
            yield from _numbers(branch, "number" not in types, enum, avoided)
        for value in (value for kind, values in _KEYWORDS.items() if kind in types for value in values):
            is_allowed = _has_literal(enum, value) if enum else not _has_literal(avoided, value)
            if is_allowed:
                yield Keyword("null" if value is None else str(value).lower())
        if enum is None and "array" in types:
            yield from self._arrays(branch)
        if enum is None and "object" in types:
            yield self._object(branch)

    def _arrays(self, branch: Branch) -> Iterator[Array]:
        def item_rules(index: int) -> list[Rule]:
            found = []
            for keywords in (rule.keywords for rule in branch):
                prefix = keywords.get("prefixItems", ())
                if index < len(prefix):
                    found.append(prefix[index])
                elif "items" in keywords:
                    found.append(keywords["items"])
            return found or values_of(branch, "unevaluatedItems")

        length = max(map(len, values_of(branch, "prefixItems")), default=0)
        least, most = _bounds(branch, "Items")
        is_unique = bool(values_of(branch, "uniqueItems"))
        holders = (rule.keywords for rule in branch if "contains" in rule.keywords)
        wanted = [keywords["contains"] for keywords in holders for _ in range(keywords.get("minContains", 1))]
        for places, later in islice(_placements(wanted, length, has_tail=most > length), _MAX_PLACEMENTS):
            if (min_items := max(least, max(places, default=-1) + 1)) <= most:
                prefix = [self._node([*item_rules(index), *places.get(index, ())]) for index in range(length)]
                contains = [self._node([*item_rules(length), rule]) for rule in later]
                yield Array(prefix, self._node(item_rules(length)), min_items, most, is_unique, contains)

    def _object(self, branch: Branch) -> Object:
        tables = [rule.keywords for rule in branch]
        required = dict.fromkeys(key for keys in values_of(branch, "required") for key in keys)
        listed = dict.fromkeys(key for table in values_of(branch, "properties") for key in table)
        declared = listed | required
        # A key that some other subschema requires, as a dependency or a `oneOf` may, is optional in its author's mind.
        ordered = {key for table in tables for key in table.get("required", ()) if key in table.get("properties", ())}
        is_ordered = self._keeps_order and not values_of(branch, "isConstant")
        unevaluated = values_of(branch, "unevaluatedProperties")
        name_rules = values_of(branch, "propertyNames")

        def declared_node(key: str) -> int:
            if name_rules and not self._allows_key(name_rules, key):
                return NO_VALUE
            return self._node([rule for table in tables for rule in member_rules(table, key)] or unevaluated)

        def patterned_node(source: str) -> int:
            """Returns the node for keys that match `source`, from the rules that hold whatever else they match."""
            plain = (table for table in tables if "additionalProperties" in table and "patternProperties" not in table)
            own = (table[source] for table in values_of(branch, "patternProperties") if source in table)
            return self._node([*own, *(table["additionalProperties"] for table in plain)])

        open_keywords = ("additionalProperties", "unevaluatedProperties", "patternProperties", "propertyNames")
        return Object(
            {key: declared_node(key) for key in declared},
            [key for key in declared if key in required],
            [key for key in listed if key in ordered] if is_ordered else [],
            any(values_of(branch, name) for name in open_keywords),
            {source: patterned_node(source) for table in values_of(branch, "patternProperties") for source in table},
            self._node(values_of(branch, "additionalProperties") or unevaluated),
            self._node(name_rules) if name_rules else ANY_VALUE,
            *_bounds(branch, "Properties"),
        )

    def _allows_key(self, rules: list[Rule], text: str) -> bool:
        branches = self._brancher.of_all([*rules, Rule({"enum": [text]})])
        return any("string" in types_of(branch) and any(_strings(branch, [text], [])) for branch in branches)


def _with_points(shapes: list[Shape], branches: list[Branch]) -> list[Shape]:
    """Lets a whole constant be written `1.0` where the node has fractions too, or `1.` could only go on as `1.5`."""
    if all(shape.is_integer for shape in shapes if isinstance(shape, Number)):
        return shapes
    if any(types_of(branch) & {"integer", "number"} == {"integer"} for branch in branches):
        return shapes  # draft 4 takes no 1.0 for an integer
    return [replace(shape, is_integer=False) if isinstance(shape, Number) else shape for shape in shapes]


def _placements(wanted: list[Rule], length: int, has_tail: bool) -> Iterator[tuple[dict[int, list[Rule]], list[Rule]]]:
    """Yields ways to hold the items that `contains` wants: the rules for some of the prefix's places, and the rest.

    `length` is that of `prefixItems`. The ways are complete unless there are too many, or several kinds of item are
    wanted, so then one way leaves the prefix free and the validator to decide.
    """
    is_exact = len(set(wanted)) == 1 and len(wanted) <= 2 and math.comb(length + 1, len(wanted)) < _MAX_PLACEMENTS
    if has_tail or not is_exact:
        yield {}, wanted
    for count in range(min(length, len(wanted)), 0, -1):
        if has_tail or count == len(wanted):
            for indexes in combinations(range(length), count):
                yield {index: [rule] for index, rule in zip(indexes, wanted, strict=False)}, wanted[count:]


def _bounds(branch: Branch, what: str) -> tuple[int, float]:
    return max(values_of(branch, f"min{what}"), default=0), min(values_of(branch, f"max{what}"), default=math.inf)


def _strings(branch: Branch, enum: list[Any] | None, avoided: list[Any]) -> Iterator[String]:
    least, most = _bounds(branch, "Length")
    patterns, avoided_patterns = values_of(branch, "pattern"), values_of(branch, "notPattern")
    is_quote = bool(values_of(branch, "x-quote"))
    if enum is None:
        avoided = [value for value in avoided if isinstance(value, str)]
        if least <= most:
            patterns += values_of(branch, "format")
            yield (shape := String(None, least, most, patterns, avoided_patterns, avoided, is_quote))
            yield from exact_subsets(shape)
        return
    options = [
        value
        for value in enum
        if isinstance(value, str)
        and least <= len(value) <= most
        and all(parse(source, is_search=True).accepts(value) for source in patterns)
        and not any(parse(source, is_search=True).accepts(value) for source in avoided_patterns)
    ]
    if options:
        yield String(options, is_quote=is_quote)


def _numbers(branch: Branch, is_integer: bool, enum: list[Any] | None, avoided: list[Any]) -> Iterator[Number]:
    above, below = values_of(branch, "exclusiveMinimum"), values_of(branch, "exclusiveMaximum")
    shape = Number(
        is_integer,
        low=max(values_of(branch, "minimum") + above, default=-math.inf),
        high=min(values_of(branch, "maximum") + below, default=math.inf),
        steps=values_of(branch, "multipleOf"),
        avoided_steps=values_of(branch, "notMultipleOf"),
        avoided=[*above, *below, *filter(_is_number, avoided)],
    )
    if enum is None:
        yield shape
        return
    for value in filter(_is_number, enum):
        if not numbers.allows(shape, value) or (is_integer and value % 1):
            continue
        # Any other constant may be written as the schema has it, be that 1.0 or 6.022e23.
        is_whole = is_integer or isinstance(value, int)
        exact = int(value) if is_whole else value
        yield Number(is_integer=is_whole, low=exact, high=exact)


def _has_literal(values: list[Any], literal: bool | None) -> bool:
    return any(value is literal for value in values)  # `in` would take 1 for True


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)
