"""The base class of every request body and its parts, and the field types that dialects share."""

from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError, from_json

from endstop.protocol.validation import one_message

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # an error for each of a million items would take seconds
Omitted = Annotated[T | None, Field(exclude_if=lambda value: value is None)]  # a reply's field that is never null
ModelName = Annotated[str | None, Field(description="May be left out when only one model serves the route.")]
CacheSalt = Annotated[str, Field(min_length=1, max_length=1024, description="Keeps cached prefixes apart.")]

ANY_OBJECT = {"type": "object"}  # the schema of "JSON mode"


def _parsed(schema: Any) -> Any:
    try:
        return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema
    except ValueError as error:
        raise PydanticCustomError("json", "is not valid JSON: {cause}", {"cause": str(error)}) from None


Schema = Annotated[
    dict[str, Any] | bool,
    one_message("must be a JSON Schema, as an object or as a string of JSON"),
    BeforeValidator(_parsed, json_schema_input_type=dict[str, Any] | bool | str),
]


class Body(BaseModel):
    """A JSON object of a request. A null field counts as absent, and an unknown one is refused, since it may matter."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    ignored: ClassVar[frozenset[str]] = frozenset()  # fields that cannot change the result
    unsupported: ClassVar[dict[str, list[Any]]] = {}  # fields that we lack, each with the values that ask for nothing

    @model_validator(mode="before")
    @classmethod
    def _drop_absent(cls, data: Any) -> Any:
        if not isinstance(data, dict):
            return data
        present: dict[str | None, Any] = {}
        declared = _names(cls)
        for name, value in data.items():
            if value is None or name in cls.ignored or value in cls.unsupported.get(name, ()):
                continue
            # JSON has one kind of number, and some clients write 2 as 2.0.
            present[name] = int(value) if isinstance(value, float) and value.is_integer() else value
        first_unknown = next((name for name in present if name not in declared), None)  # one error will do
        return {name: present[name] for name in (*declared, first_unknown) if name in present}


@cache
def _names(shape: type[Body]) -> list[str]:
    return [field.alias or name for name, field in shape.model_fields.items()]
