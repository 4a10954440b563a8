"""Rewrites a schema's `not` as positive keywords. Where no exact rewrite exists, the result allows more."""

from collections.abc import Iterator
from typing import Any

from endstop.guidance.schema.rules import NEVER, Rule

TYPES = frozenset({"null", "boolean", "integer", "number", "string", "array", "object"})
_NUMERIC = {"integer", "number"}
_OPPOSITE_BOUNDS = {
    "minimum": "exclusiveMaximum",
    "maximum": "exclusiveMinimum",
    "exclusiveMinimum": "maximum",
    "exclusiveMaximum": "minimum",
}
_COUNTED_TYPES = {"Length": "string", "Items": "array", "Properties": "object"}


def negate(rule: Rule) -> Rule:
    """Returns a rule for the values that fail `rule`: an `anyOf` of the ways to fail one of its keywords.

    The result may use the keywords `notEnum`, `notPattern` and `notMultipleOf`, which no draft has.
    """
    ways = [way for name, value in rule.keywords.items() for way in _failures(rule, name, value)]
    return Rule({"anyOf": [Rule(way, rule.path) for way in ways]}, rule.path)


def _failures(rule: Rule, name: str, value: Any) -> Iterator[dict[str, Any]]:
    """Yields the keywords of a rule for each way in which a value can fail the keyword `name`."""

    def opposite(other: Rule) -> Rule:
        return Rule({"not": other}, other.path)

    keywords = rule.keywords
    match name:
        case "type":
            yield {"type": TYPES - value} | ({"notMultipleOf": 1} if "integer" in value else {})
        case "enum":
            yield {"notEnum": value}
        case "multipleOf":
            yield {"type": _NUMERIC, "notMultipleOf": value}
        case "pattern":
            yield {"type": {"string"}, "notPattern": value}
        case _ if name in _OPPOSITE_BOUNDS:
            yield {"type": _NUMERIC, _OPPOSITE_BOUNDS[name]: value}
        case _ if name[3:] in _COUNTED_TYPES:
            bound = {f"max{name[3:]}": value - 1} if name.startswith("min") else {f"min{name[3:]}": value + 1}
            yield {"type": {_COUNTED_TYPES[name[3:]]}} | bound
        case "required":
            yield from ({"type": {"object"}, "properties": {key: NEVER}} for key in value)
        case "properties":
            for key, child in value.items():
                yield {"type": {"object"}, "required": [key], "properties": {key: opposite(child)}}
        case "dependentSchemas":
            yield from ({"type": {"object"}, "required": [key], "not": child} for key, child in value.items())
        case "patternProperties":
            for source, child in value.items():
                yield {"type": {"object"}, "minProperties": 1, "patternProperties": {source: opposite(child)}}
        case "additionalProperties" | "unevaluatedProperties" | "propertyNames" if value.keywords:
            if name == "propertyNames":  # the next yield covers this case, but here a value is easier to find
                yield {"type": {"object"}, "minProperties": 1, name: opposite(value)}
            yield {"type": {"object"}, "minProperties": 1}
        case "prefixItems":
            for index, child in enumerate(value):
                yield {"type": {"array"}, "minItems": index + 1, "prefixItems": [*[Rule()] * index, opposite(child)]}
        case "items" if value.keywords:
            skipped = [Rule() for _ in keywords.get("prefixItems", ())]
            yield {"type": {"array"}, "prefixItems": skipped, "contains": opposite(value)}
        case "contains" if keywords.get("minContains", 1) == 1:
            yield {"type": {"array"}, "items": opposite(value)}
        case "contains" | "maxContains" | "unevaluatedItems":
            yield {"type": {"array"}}
        case "uniqueItems":
            yield {"type": {"array"}, "minItems": 2}
        case "not":
            yield {"allOf": [value]}
        case "allOf":
            yield from ({"not": child} for child in value)
        case "anyOf" | "oneOf":
            yield {"allOf": [opposite(child) for child in value]}
            if name == "oneOf":
                yield from ({"allOf": [child], "anyOf": value[:index]} for index, child in enumerate(value))
        case "then" if "if" in keywords:
            yield {"allOf": [keywords["if"]], "not": value}
        case "else" if "if" in keywords:
            yield {"allOf": [opposite(keywords["if"])], "not": value}
