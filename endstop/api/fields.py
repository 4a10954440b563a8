"""The base class of every request body and its parts, and the field types that dialects share."""

import re
from collections.abc import Iterator
from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic.json_schema import SkipJsonSchema
from pydantic_core import PydanticCustomError, from_json

from endstop.api.misspelling import SpellChecker
from endstop.protocol.validation import one_message, quote

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # an error for each of a million items would take seconds
Omitted = Annotated[T | None, Field(exclude_if=lambda value: value is None)]  # a reply's field that is never null
ModelName = Annotated[str | None, Field(description="May be left out when only one model serves the route.")]
CacheSalt = Annotated[str, Field(min_length=1, max_length=1024, description="Keeps cached prefixes apart.")]
Priority = Annotated[int, Field(ge=-(2**63), lt=2**63, description="Among a tenant's requests, the lowest goes first.")]

ANY_OBJECT = {"type": "object"}  # the schema of "JSON mode"
MAX_UNKNOWN_FIELDS = 256  # in one object

_ESCAPES = re.compile(rb"(\\\\|\\ud[89ab]\w\w\\ud[c-f]\w\w)|\\ud[89a-f][0-9a-f]{2}", re.IGNORECASE)


def parse_json(text: str | bytes | bytearray) -> Any:
    """Parses JSON, and raises `ValueError` for NaN or bottomless nesting, which the standard library would take.

    Half of a surrogate pair, as JavaScript leaves when it cuts a string, becomes U+FFFD.
    """
    data = text.encode() if isinstance(text, str) else text
    return from_json(_ESCAPES.sub(lambda escape: escape[1] or rb"\ufffd", data), allow_inf_nan=False)


def parsed_schema(schema: Any) -> Any:
    try:
        return parse_json(schema) if isinstance(schema, str) else schema
    except ValueError as error:
        raise PydanticCustomError("json", "is not valid JSON: {cause}", {"cause": str(error)}) from None


Schema = Annotated[
    dict[str, Any] | bool,
    one_message("must be a JSON Schema, as an object or as a string of JSON"),
    BeforeValidator(parsed_schema, json_schema_input_type=dict[str, Any] | bool | str),
]


class Body(BaseModel):
    """A JSON object of a request. A null field counts as absent.

    An unknown field is left out and noted, unless it looks like one of ours misspelt, or is known to matter.
    """

    model_config = ConfigDict(strict=True, allow_inf_nan=False)

    ignored: ClassVar[frozenset[str]] = frozenset()  # fields that cannot change the result, and are not noted
    unsupported: ClassVar[dict[str, list[Any]]] = {}  # fields that we lack, each with the values that ask for nothing

    unknown_fields: SkipJsonSchema[tuple[str, ...]] = Field(default=(), exclude=True)

    @model_validator(mode="before")
    @classmethod
    def _sort_fields(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        known: dict[str, Any] = {}
        declared, unknown = _names(cls), []
        for name, value in cls._respelt(data).items():
            if value is None:
                continue
            if name in declared:
                # JSON has one kind of number, and some clients write 2 as 2.0.
                known[name] = int(value) if isinstance(value, float) and value.is_integer() else value
            elif name not in cls.ignored and value not in cls.unsupported.get(name, ()):
                cls._check_harmless(name, value)
                unknown.append(name)
                if len(unknown) > MAX_UNKNOWN_FIELDS:
                    raise ValueError(f"it has over {MAX_UNKNOWN_FIELDS} unknown fields")
        return known | {"unknown_fields": tuple(unknown)} if unknown else known

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        """Returns the object with other servers' spellings of its fields replaced by ours."""
        return data

    @classmethod
    def _check_harmless(cls, name: str, value: Any) -> None:
        if harmless := cls.unsupported.get(name):
            rule = f"is {quote(value)}, but any value other than {' or '.join(map(quote, harmless))} is not supported"
        elif name in cls.unsupported:
            rule = "is not supported on this route, and would change the result. Remove it"
        elif meant := _spell_checker(cls).meant_by(str(name)):
            rule = f"is not supported. Did you mean {meant}? Rename or remove it"
        else:
            return
        raise PydanticCustomError("refused_field", "{name} {rule}", {"name": name, "rule": rule})

    def _require(self, *names: str) -> None:
        """Refuses an object that lacks a field which its other fields make necessary."""
        for name in names:
            if getattr(self, name) is None:
                raise PydanticCustomError("missing_field", name)

    def left_out(self) -> Iterator[str]:
        """Yields the path of each field that was sent but has no effect, in this object or at any depth within it."""
        yield from self.unknown_fields
        for name, value in self.__dict__.items():
            if isinstance(value, Body):
                yield from (f"{name}.{path}" for path in value.left_out())
            elif isinstance(value, list) and value and isinstance(value[0], Body):
                yield from (f"{name}[{index}].{path}" for index, each in enumerate(value) for path in each.left_out())


def renamed(data: dict[str, Any], names: dict[str, str]) -> dict[str, Any]:
    """Gives fields the names that `names` maps them to. Two spellings of one field must have the same value."""
    result: dict[str, Any] = {}
    spellings: dict[str, str] = {}
    for name, value in data.items():
        if value is not None:
            ours = names.get(name, name)
            if result.setdefault(ours, value) != value:
                raise ValueError(f"{spellings[ours]} and {name} are the same field, but have different values")
            spellings[ours] = name
    return result


@cache
def _names(shape: type[Body]) -> frozenset[str]:
    return frozenset(field.alias or name for name, field in shape.model_fields.items()) - {"unknown_fields"}


@cache
def _spell_checker(shape: type[Body]) -> SpellChecker:
    return SpellChecker(sorted(_names(shape)))
