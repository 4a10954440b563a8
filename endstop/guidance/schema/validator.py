"""Checks a whole document against its schema with jsonschema_rs. This has the last word on what is valid."""

import json
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

import jsonschema_rs

from endstop.guidance.patterns.syntax import parse
from endstop.guidance.schema.numbers import is_multiple

_CLASSES: dict[str, Any] = {
    "2020-12": jsonschema_rs.Draft202012Validator,
    "2019-09": jsonschema_rs.Draft201909Validator,
    "draft-07": jsonschema_rs.Draft7Validator,
    "draft-06": jsonschema_rs.Draft6Validator,
    "draft-04": jsonschema_rs.Draft4Validator,
}
DRAFTS = tuple(_CLASSES)


class Validator:
    """A JSON Schema validator that fetches no remote reference. A bad schema raises `jsonschema_rs.ValidationError`.

    A client's validator may or may not check formats, so a document must be valid either way.
    """

    def __init__(self, schema: Any, draft: str) -> None:
        keywords = {"pattern": _Pattern, "multipleOf": _MultipleOf}
        format_settings = (False, True) if '"format"' in json.dumps(schema) else (False,)
        self._validators = [
            _CLASSES[draft](schema, validate_formats=checks_formats, offline=True, keywords=keywords)
            for checks_formats in format_settings
        ]

    def accepts(self, document: bytes) -> bool:
        try:
            value = json.loads(document)
            return all(validator.is_valid(value) for validator in self._validators)
        except (ValueError, RecursionError):
            return False

    def objections(self, document: bytes) -> Iterator[list[str | int]]:
        """Returns the path in the schema of each keyword that the document fails."""
        return (error.schema_path for each in self._validators for error in each.iter_errors(json.loads(document)))


class _Pattern:
    """Replaces jsonschema_rs's `pattern` keyword with one that uses Python's dialect and has a time limit."""

    def __init__(self, schema: Any, source: str, path: Any) -> None:
        self._source = source

    def validate(self, value: Any) -> None:
        if isinstance(value, str) and not _is_found(self._source, value):
            raise ValueError("no match")


@lru_cache(maxsize=1 << 10)  # a document's finished strings are checked again with each token
def _is_found(source: str, text: str) -> bool:
    return parse(source, is_search=True).accepts(text)


class _MultipleOf:
    """Replaces jsonschema_rs's `multipleOf` keyword with one that divides in decimal."""

    def __init__(self, schema: Any, step: float, path: Any) -> None:
        self._step = step

    def validate(self, value: Any) -> None:
        if isinstance(value, int | float) and not isinstance(value, bool) and not is_multiple(value, self._step):
            raise ValueError("not a multiple")
