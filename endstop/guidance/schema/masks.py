"""Writes a compiled schema's nodes as a grammar for llguidance's masks, using only keywords that it handles well."""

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
_LARGEST_LENGTH = 1 << 16


class _Detail(IntEnum):
    """How much of the schema the masks enforce. The rest is enforced after sampling."""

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
    if detail in _LEFT_OUT:
        return grammar, f"llguidance could not compile {_LEFT_OUT[detail]}"
    return grammar, None


class _SchemaWriter:
    """Turns a table of nodes back into a JSON Schema, at one level of detail."""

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
        return {"anyOf": options} if len(options) > 1 else options[0]

    def _shape(self, shape: Shape) -> dict[str, Any]:
        match shape:
            case Keyword(text=text):
                return {"const": {"true": True, "false": False, "null": None}[text]}
            case String(options=list(options)):
                return {"enum": options}
            case String():
                return {"type": "string"} | (_string_keywords(shape) if self._detail >= _Detail.SCALARS else {})
            case Number():
                kind = {"type": "integer" if shape.is_integer else "number"}
                return kind | (_number_keywords(shape) if self._detail >= _Detail.SCALARS else {})
            case Array():
                items = {"prefixItems": list(map(self._schema, shape.prefix)), "items": self._schema(shape.rest)}
                return {"type": "array"} | items | _count_keywords("Items", shape.min_items, shape.max_items, 1 << 10)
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
        # llguidance would also apply a pattern to the declared keys that match it, whose nodes include it already.
        is_plain = all(each.is_exact and not any(map(each.accepts, shape.properties)) for each in patterns.values())
        if patterns and is_plain and self._detail >= _Detail.KEY_PATTERNS:
            nodes = {_anchored(patterns[source].term): node for source, node in shape.patterned.items()}
            return schema | {"patternProperties": {source: self._schema(node) for source, node in nodes.items()}}
        others = [self._schema(node) for node in (*shape.patterned.values(), shape.additional) if self._nodes[node]]
        return schema | {"additionalProperties": {"anyOf": others}} if patterns and others else schema


def _string_keywords(shape: String) -> dict[str, Any]:
    term = terms.both(parse(source, is_search=True).term for source in shape.patterns)
    pattern = {} if term is terms.ANYTHING else {"pattern": _anchored(term)}
    return pattern | _count_keywords("Length", shape.min_length, shape.max_length, _LARGEST_LENGTH)


def _number_keywords(shape: Number) -> dict[str, Any]:
    bounds = {"minimum": shape.low, "maximum": shape.high}
    if shape.is_integer:
        bounds = {name: bound for name, bound in bounds.items() if math.isfinite(bound)}
        for name, rounded, inwards in (("minimum", math.ceil, 1), ("maximum", math.floor, -1)):
            if name in bounds:
                is_exclusive = bounds[name] in shape.avoided and bounds[name] % 1 == 0
                bounds[name] = rounded(bounds[name])
                if is_exclusive:
                    bounds[name] += inwards
    return {name: bound for name, bound in bounds.items() if abs(bound) < _LARGEST_BOUND and "e" not in repr(bound)}


def _count_keywords(what: str, least: int, most: float, largest: int) -> dict[str, Any]:
    """Returns a pair such as `minItems` and `maxItems`, loosened so that neither is over `largest`."""
    keywords: dict[str, Any] = {}
    if least:
        keywords[f"min{what}"] = min(least, largest)
    if most <= largest:
        keywords[f"max{what}"] = most
    return keywords


def _anchored(term: terms.Term) -> str:
    return f"^(?:{render(term)})$"
