"""The rules that every part of a request body follows."""

from functools import cache
from typing import Annotated, Any, ClassVar, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

T = TypeVar("T")
Items = Annotated[list[T], Field(fail_fast=True)]  # an error for each of a million items would take seconds
CacheSalt = Annotated[str, Field(min_length=1, max_length=1024, description="Keeps cached prefixes apart.")]


class Body(BaseModel):
    """Null means absent. Any field that is neither declared nor listed here is refused: it may matter."""

    model_config = ConfigDict(extra="forbid", strict=True, allow_inf_nan=False)

    ignored: ClassVar[frozenset[str]] = frozenset()  # cannot change the result
    unsupported: ClassVar[dict[str, list[Any]]] = {}  # with the values that ask for nothing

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
        surplus = (name for name in present if name not in declared)
        return {
            name: present[name] for name in (*declared, next(surplus, None)) if name in present
        }  # one error will do


class Addressed(Body):
    model: str | None = Field(None, description="May be left out when only one model serves the route.")


@cache
def _names(shape: type[Body]) -> list[str]:
    return [field.alias or name for name, field in shape.model_fields.items()]
