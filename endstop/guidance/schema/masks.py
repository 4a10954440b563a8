"""Writes a table of nodes as a grammar for llguidance, using only the keywords that it handles well."""

import math
from enum import IntEnum
from typing import Any

from llguidance import LLMatcher

from endstop.guidance.matcher import grammar_error
from endstop.guidance.patterns import terms
from endstop.guidance.patterns.rendering import render
from endstop.guidance.patterns.syntax import parse
from endstop.guidance.schema.shapes import ANY_VALUE, Array, Keyword, Nodes, Number, Object, Shape, String

_LARGEST_BOUND = 2**53
_LONGEST = 1 << 16


class _Detail(IntEnum):
    """What the masks enforce. Whatever they do not is enforced after sampling."""

    SYNTAX = 0
    STRUCTURE = 1
    SCALARS = 2
    KEY_PATTERNS = 3


_LEFT_OUT = {
    _Detail.SCALARS: "patternProperties",
    _Detail.STRUCTURE: "patterns, lengths and bounds",
    _Detail.SYNTAX: "the schema's structure",
}


def mask_grammar(nodes: Nodes, root: int, is_spaced: bool) -> tuple[str, str | None]:
    """Returns the most detailed grammar that llguidance compiles, and what that leaves out, if anything."""
    space = " " if is_spaced else ""
    options: Any = {"whitespace_flexible": False, "item_separator": f",{space}", "key_separator": f":{space}"}
    for detail in reversed(_Detail):
        grammar = LLMatcher.grammar_from_json_schema(_SchemaWriter(nodes, detail).document(root), overrides=options)
        if grammar_error(grammar) is None:
            break
    return grammar, f"llguidance could not compile {_LEFT_OUT[detail]}" if detail in _LEFT_OUT else None


class _SchemaWriter:
    def __init__(self, nodes: Nodes, detail: _Detail) -> None:
        self._nodes = nodes
        self._detail = detail
        self._referenced: dict[int, None] = {}

    def document(self, root: int) -> dict[str, Any]:
        if self._detail is _Detail.SYNTAX:
            return {}
        schema = {"anyOf": [self._schema(root)]}
        definitions: dict[str, Any] = {}
        while unwritten := [node for node in self._referenced if str(node) not in definitions]:
            definitions |= {str(node): self._choice(node) for node in unwritten}
        return schema | {"$defs": definitions}

    def _schema(self, node: int) -> Any:
        if node == ANY_VALUE or not self._nodes[node]:
            return node == ANY_VALUE
        if not any(isinstance(shape, Array | Object) for shape in self._nodes[node]):
            return self._choice(node)
        self._referenced[node] = None
        return {"$ref": f"#/$defs/{node}"}

    def _choice(self, node: int) -> Any:
        options = [self._shape(shape) for shape in self._nodes[node]]
        return {"anyOf": options} if options[1:] else options[0]

    def _shape(self, shape: Shape) -> dict[str, Any]:
        match shape:
            case Keyword(text=text):
                return {"const": {"true": True, "false": False, "null": None}[text]}
            case String(options=list(options)):
                return {"enum": options}
            case String():
                return {"type": "string"} | (_text(shape) if self._detail >= _Detail.SCALARS else {})
            case Number():
                kind = {"type": "integer" if shape.is_integer else "number"}
                return kind | (_number(shape) if self._detail >= _Detail.SCALARS else {})
            case Array():
                items = {"prefixItems": list(map(self._schema, shape.prefix)), "items": self._schema(shape.rest)}
                return {"type": "array"} | items | _counts("Items", shape.min_items, shape.max_items, 1 << 10)
            case Object():
                return self._object(shape)

    def _object(self, shape: Object) -> dict[str, Any]:
        schema = {
            "type": "object",
            "properties": {key: self._schema(node) for key, node in shape.properties.items()},
            "required": shape.required,
            "additionalProperties": self._schema(shape.additional),
        }
        patterns = {source: parse(source, is_search=True) for source in shape.patterned}
        # llguidance would also apply a pattern to the declared keys that match it, where those have it already.
        is_plain = all(each.is_exact and not any(map(each.accepts, shape.properties)) for each in patterns.values())
        if patterns and is_plain and self._detail >= _Detail.KEY_PATTERNS:
            nodes = {_anchored(patterns[source].term): node for source, node in shape.patterned.items()}
            return schema | {"patternProperties": {source: self._schema(node) for source, node in nodes.items()}}
        others = [self._schema(node) for node in (*shape.patterned.values(), shape.additional) if self._nodes[node]]
        return schema | {"additionalProperties": {"anyOf": others}} if patterns and others else schema


def _text(shape: String) -> dict[str, Any]:
    term = terms.both(parse(source, is_search=True).term for source in shape.patterns)
    pattern = {} if term is terms.ANYTHING else {"pattern": _anchored(term)}
    return pattern | _counts("Length", shape.min_length, shape.max_length, _LONGEST)


def _number(shape: Number) -> dict[str, Any]:
    bounds = {"minimum": shape.low, "maximum": shape.high}
    if shape.is_integer:
        bounds = {name: bound for name, bound in bounds.items() if math.isfinite(bound)}
        for name, rounded, inwards in (("minimum", math.ceil, 1), ("maximum", math.floor, -1)):
            if name in bounds:
                bounds[name] = rounded(bounds[name]) + inwards * (
                    bounds[name] in shape.avoided and bounds[name] % 1 == 0
                )
    return {name: bound for name, bound in bounds.items() if abs(bound) < _LARGEST_BOUND and "e" not in repr(bound)}


def _counts(what: str, least: int, most: float, largest: int) -> dict[str, Any]:
    return ({f"min{what}": min(least, largest)} if least else {}) | ({f"max{what}": most} if most <= largest else {})


def _anchored(term: terms.Term) -> str:
    return f"^(?:{render(term)})$"
