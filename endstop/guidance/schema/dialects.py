"""Rewrites the habits of OpenAPI and JavaScript in a schema as standard JSON Schema that a validator understands."""

from typing import Any

from endstop.guidance.patterns.dialects import without_legacy_syntax

_DATA = {"enum", "const", "default", "examples", "example"}  # keywords whose values are not schemas
_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas", "dependencies"}
_SCHEMA_MAPS |= {"schemas"}  # of OpenAPI's `components`
_APPLICATORS = ("$ref", "allOf", "oneOf", "not", "if", "then", "else")


def standardise(schema: Any) -> Any:
    """Returns a copy of the schema in which `nullable` admits null.

    Subschemas stay where a `$ref` expects them, but for those of a nullable schema's own `allOf`, `not` and the like.
    """
    if isinstance(schema, list):
        return [standardise(each) for each in schema]
    if not isinstance(schema, dict):
        return schema
    copy = {name: _standardise_keyword(name, value) for name, value in schema.items()}
    return _with_null(copy) if copy.get("nullable") is True else copy


def _standardise_keyword(name: str, value: Any) -> Any:
    if name in _DATA:
        return value
    if name not in _SCHEMA_MAPS or not isinstance(value, dict):
        return standardise(value)
    respell = without_legacy_syntax if name == "patternProperties" else str
    return {respell(key): standardise(child) for key, child in value.items()}


def _with_null(schema: dict[str, Any]) -> dict[str, Any]:
    """Widens each keyword that would refuse null. One that is malformed is left for the validator to report."""
    kinds = schema.get("type")
    if isinstance(kinds, str):
        kinds = [kinds]
    if isinstance(kinds, list) and "null" not in kinds:
        schema["type"] = [*kinds, "null"]
    if "const" in schema:
        schema["enum"] = [schema.pop("const")]
    if isinstance(values := schema.get("enum"), list) and None not in values:
        schema["enum"] = [*values, None]
    if any(name in schema for name in _APPLICATORS):
        schema["anyOf"] = [{name: schema.pop(name) for name in (*_APPLICATORS, "anyOf") if name in schema}]
    if isinstance(options := schema.get("anyOf"), list):
        schema["anyOf"] = [*options, {"type": "null"}]
    return schema
