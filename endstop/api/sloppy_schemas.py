"""Reads a tool's schema as it was meant. Agents pass on whatever their MCP servers wrote, and cannot mend it."""

import contextlib
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote, unquote

_TYPES = {name: name for name in ("string", "integer", "number", "boolean", "array", "object", "null")}
_TYPES |= {"str": "string", "text": "string", "int": "integer", "long": "integer", "float": "number"}
_TYPES |= {"double": "number", "bool": "boolean", "list": "array", "tuple": "array", "dict": "object", "none": "null"}

_ONE_SCHEMA = {"items", "additionalItems", "additionalProperties", "unevaluatedItems", "unevaluatedProperties"}
_ONE_SCHEMA |= {"contains", "propertyNames", "not", "if", "then", "else"}
_SCHEMA_LISTS = {"allOf", "anyOf", "oneOf", "prefixItems", "items"}
_DEFINITIONS = ("$defs", "definitions")
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas", *_DEFINITIONS}
_NUMBERS = {f"{bound}{what}" for bound in ("min", "max") for what in ("imum", "Length", "Items", "Properties")}
_NUMBERS |= {"exclusiveMinimum", "exclusiveMaximum", "multipleOf"}
_KINDS: dict[str, type] = {
    **dict.fromkeys(("title", "description", "format", "pattern", "$ref", "$schema", "$comment"), str),
    **dict.fromkeys(("uniqueItems", "deprecated", "readOnly", "writeOnly"), bool),
    **dict.fromkeys(("enum", "examples"), list),
}
_MAY_BE_NULL = ("const", "default")
_ABSENT: Any = object()


def as_meant(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy with the usual mistakes mended, and without what cannot be. A sound schema comes back equal."""
    root: dict[str, Any] = _mended(schema)
    subschemas = list(_subschemas(root, "#"))
    if any("$id" in each for _, each in subschemas[1:]):  # a reference is then relative to one of those
        return root
    definitions = {
        name: f"{pointer}/{keyword}/{_step(name)}"
        for pointer, each in reversed(subschemas)
        for keyword in _DEFINITIONS
        for name in each.get(keyword, ())
    }
    for _, each in subschemas:
        if "$ref" in each and _is_dangling(each["$ref"], root):
            # A schema that was pasted into another still looks for its definitions at the root.
            if moved := definitions.get(each["$ref"].rpartition("/")[2]):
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
    if isinstance(properties := schema.get("properties"), dict):
        _gather_required(mended, properties)
    for bound, exclusive in (("minimum", "exclusiveMinimum"), ("maximum", "exclusiveMaximum")):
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
    if name in _NUMBERS and isinstance(value, str):
        with contextlib.suppress(ValueError, OverflowError):
            return int(number) if (number := float(value)) == int(number) else number
        return _ABSENT
    is_malformed = name in _SCHEMA_LISTS or name in _SCHEMA_MAPS or not isinstance(value, _KINDS.get(name, object))
    return _ABSENT if is_malformed or (name == "enum" and not value) else value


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


def _is_dangling(reference: str, root: dict[str, Any]) -> bool:
    document, _, fragment = reference.partition("#")
    if document:
        return "$id" not in root and "id" not in root
    target: Any = root
    try:
        for step in unquote(fragment).split("/")[1:]:
            target = target[int(step) if isinstance(target, list) else step.replace("~1", "/").replace("~0", "~")]
    except (LookupError, TypeError, ValueError):
        return True
    return False
