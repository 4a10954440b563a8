"""Reads a tool's schema as it was meant. Agents pass on whatever their MCP servers wrote, and cannot mend it."""

import contextlib
import math
import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

from pydantic_core import from_json

from endstop.guidance.patterns.dialects import in_python_syntax

_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")}
_TYPES |= {"str": "string", "text": "string", "int": "integer", "long": "integer", "float": "number"}
_TYPES |= {"double": "number", "bool": "boolean", "list": "array", "tuple": "array", "dict": "object", "none": "null"}

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties", "unevaluatedItems", "unevaluatedProperties"}
_ONE_SCHEMA |= {"contains", "propertyNames", "not", "if", "then", "else", "components"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_DEFINITIONS = ("$defs", "definitions", "schemas")  # OpenAPI's are in `components.schemas`
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", *_DEFINITIONS}
_COUNTS = {f"{bound}{what}" for bound in ("min", "max") for what in ("Length", "Items", "Properties", "Contains")}
_EXCLUSIVE_BOUNDS = {"exclusiveMinimum": "minimum", "exclusiveMaximum": "maximum"}
_NUMBERS = {*_COUNTS, *_EXCLUSIVE_BOUNDS, "minimum", "maximum", "multipleOf"}
_KINDS: dict[str, type] = {
    **dict.fromkeys(("title", "description", "format", "pattern", "$ref", "$schema", "$comment"), str),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), bool),
    **dict.fromkeys(("enum", "examples"), list),
}
_NAMING = ("$id", "id", "$anchor", "$dynamicAnchor")
_UNICODE_CLASS = re.compile(r"\\[pP]\{[^}]*\}")
_MAY_BE_NULL = ("const", "default")
_ABSENT: Any = object()


def parameters_as_meant(parameters: dict[str, Any]) -> dict[str, Any]:
    """Mends the schema of a function's arguments, which can only be meant as an object's."""
    are_typed = all(isinstance(each, dict) and isinstance(each.get("type"), str) for each in parameters.values())
    if are_typed and not parameters.keys() & {*_ONE_SCHEMA, *_SCHEMA_MAPS, *_MAY_BE_NULL}:
        parameters = {"type": "object", "properties": parameters}
    schema = as_meant(parameters)
    return schema | {"type": "object"} if schema.get("type") == "null" else schema


def as_meant(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy with the usual mistakes mended, and without what cannot be. A sound schema comes back equal."""
    root: dict[str, Any] = _mended(schema)
    subschemas = list(_subschemas(root, "#"))
    bounds = (each[name] for _, each in subschemas for name in _EXCLUSIVE_BOUNDS if name in each)
    if "draft-04" in root.get("$schema", "") and not all(isinstance(bound, bool) for bound in bounds):
        del root["$schema"]  # in that draft they could only be flags
    resources = [root, *(each for _, each in subschemas[1:] if "$id" in each)]
    names = {_last_name(each[key]) for _, each in subschemas for key in _NAMING if isinstance(each.get(key), str)}
    definitions = {
        name: f"{pointer}/{keyword}/{_step(name)}"
        for pointer, each in reversed(subschemas)
        for keyword in _DEFINITIONS
        for name in each.get(keyword, ())
    }
    for _, each in subschemas:
        if "$ref" in each and _is_dangling(each["$ref"], resources, names):
            # A schema that was pasted into another still looks for its definitions at the root.
            if len(resources) == 1 and (moved := definitions.get(_last_name(each["$ref"]))):
                each["$ref"] = moved
            else:
                del each["$ref"]
    return root


def _mended(schema: Any) -> Any:
    if isinstance(schema, bool):
        return schema
    if not isinstance(schema, dict):
        return _mended({"type": schema}) if isinstance(schema, str) else {}
    keywords = ((name, _mended_keyword(name, value)) for name, value in schema.items())
    mended = {name: value for name, value in keywords if value is not _ABSENT}
    properties = schema.get("properties")
    _gather_required(mended, properties if isinstance(properties, dict) else {})
    if "enum" in mended and mended.get("type") in ("integer", "number", "boolean"):
        mended["enum"] = [_unquoted(member) for member in mended["enum"]]
    for exclusive, bound in _EXCLUSIVE_BOUNDS.items():
        is_old_flag = isinstance(mended.get(exclusive), bool) and bound not in mended
        if is_old_flag:
            del mended[exclusive]
    return mended


def _mended_keyword(name: str, value: Any) -> Any:
    if value is None:
        return None if name in _MAY_BE_NULL else _ABSENT
    if name == "type":
        return _mended_type(value)
    if name == "required":
        names = [value] if isinstance(value, str) else value
        return [*dict.fromkeys(it for it in names if isinstance(it, str))] if isinstance(names, list) else _ABSENT
    if name in _SCHEMA_LISTS and isinstance(value, list):
        return [_mended(each) for each in value] or _ABSENT
    if name in _ONE_SCHEMA:
        return value == "true" if value in ("true", "false") else _mended(value)
    if name in _SCHEMA_MAPS and isinstance(value, dict):
        return {key: _mended(child) for key, child in value.items()}
    if name in _NUMBERS:
        return _mended_number(name, _unquoted(value))
    if name in ("dependencies", "dependentRequired"):
        return {key: it for key, it in value.items() if it is not None} if isinstance(value, dict) else _ABSENT
    if name == "pattern" and isinstance(value, str) and not _is_pattern(value):
        return _ABSENT
    is_malformed = name in _SCHEMA_LISTS or name in _SCHEMA_MAPS or not isinstance(value, _KINDS.get(name, object))
    return _ABSENT if is_malformed or (name == "enum" and not value) else value


def _unquoted(value: Any) -> Any:
    """Returns the number or boolean that a string spells, and any other value as it is."""
    if isinstance(value, str):
        with contextlib.suppress(ValueError):
            if isinstance(parsed := from_json(value, allow_inf_nan=False), int | float) and abs(parsed) != math.inf:
                return parsed
    return value


def _mended_number(name: str, value: Any) -> Any:
    if isinstance(value, bool):
        return value if name in _EXCLUSIVE_BOUNDS else _ABSENT
    if not isinstance(value, int | float):
        return _ABSENT
    if (name in _COUNTS and (value < 0 or value % 1)) or (name == "multipleOf" and value <= 0):
        return _ABSENT
    return value


def _is_pattern(source: str) -> bool:
    """Whether it is well formed. One that is, but that no guide can follow, is still refused later."""
    try:
        re.compile(in_python_syntax(_UNICODE_CLASS.sub(r"\\w", source)))  # such a class is slow to spell out
    except re.error as error:
        return "look-behind" in error.msg  # only Python needs those to have a fixed width
    except (ValueError, OverflowError, RecursionError):
        return True
    return True


def _mended_type(value: Any) -> Any:
    """A name that is no type, such as `any` or a class's, allows every type."""
    kinds = [_TYPES.get(str(each).strip().lower()) for each in (value if isinstance(value, list) else [value])]
    if not kinds or None in kinds:
        return _ABSENT
    return [*dict.fromkeys(kinds)] if isinstance(value, list) else kinds[0]


def _gather_required(mended: dict[str, Any], properties: dict[str, Any]) -> None:
    """Moves into `required` the flags on single properties, and a list that has slipped in among them."""
    names = [*mended.get("required", ())]
    names += (key for key, child in properties.items() if isinstance(child, dict) and child.get("required") is True)
    if isinstance(slipped := properties.get("required"), list):
        names += (each for each in slipped if isinstance(each, str))
        del mended["properties"]["required"]
    if mended.get("additionalProperties") is False and "patternProperties" not in mended:
        names = [name for name in names if name in properties]  # any other could never be written
    if names or "required" in mended:
        mended["required"] = [*dict.fromkeys(names)]


def _subschemas(schema: Any, pointer: str) -> Iterator[tuple[str, dict[str, Any]]]:
    if not isinstance(schema, dict):
        return
    yield pointer, schema
    for name, value in schema.items():
        if name in _SCHEMA_MAPS or (name in _SCHEMA_LISTS and isinstance(value, list)):
            for key, child in value.items() if isinstance(value, dict) else enumerate(value):
                yield from _subschemas(child, f"{pointer}/{name}/{_step(str(key))}")
        elif name in _ONE_SCHEMA:
            yield from _subschemas(value, f"{pointer}/{name}")


def _step(key: str) -> str:
    return quote(key.replace("~", "~0").replace("/", "~1"))


def _last_name(uri: str) -> str:
    return re.split("[/#]", uri.rstrip("#"))[-1]


def _is_dangling(reference: str, resources: list[dict[str, Any]], names: set[str]) -> bool:
    """`resources` are the schemas from which a pointer may start, and `names` are all the ids and anchors."""
    document, _, fragment = reference.partition("#")
    if document and _last_name(document) not in names:
        return "//json-schema.org/" not in document  # the drafts' own schemas are known
    if fragment and not fragment.startswith("/"):
        return fragment not in names
    return not any(_has_pointer(resource, fragment) for resource in resources)


def _has_pointer(target: Any, pointer: str) -> bool:
    try:
        for step in unquote(pointer).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return False
    return True
