"""The many spellings of a constraint that clients send, and the one `Constraint` that they come to."""

import json
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, PrivateAttr, model_validator
from pydantic_core import PydanticCustomError, from_json

from endstop.api.fields import Body, Items
from endstop.errors import RequestError
from endstop.messages import Constraint, ConstraintKind
from endstop.validation import one_message

_ANY_OBJECT = {"type": "object"}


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
Choices = Annotated[Items[str], Field(min_length=1)]
_Found = Iterator[tuple[str, ConstraintKind, Any]]  # a field's path, its kind, and its value if it has one


class NamedSchema(Body):
    ignored = frozenset({"name", "description", "strict"})  # every schema is strict

    schema_: Schema = Field(alias="schema")


class ResponseFormat(Body):
    ignored = frozenset({"name", "strict"})

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    schema_: Schema | None = Field(None, alias="schema", description="llama.cpp's place for the schema.")

    @model_validator(mode="after")
    def _check_schema(self) -> Self:
        has_schema = self.json_schema is not None or self.schema_ is not None
        if self.type == "json_schema" and not has_schema:
            raise ValueError('type is "json_schema", so json_schema is required')
        if self.type == "text" and has_schema:
            raise ValueError('type is "text", but there is a schema')
        return self

    def found(self) -> _Found:
        yield "response_format.json_schema.schema", "schema", self.json_schema and self.json_schema.schema_
        yield "response_format.schema", "schema", self.schema_
        if self.type == "json_object" and self.json_schema is None and self.schema_ is None:
            yield "response_format", "schema", _ANY_OBJECT


class StructuredOutputs(Body):
    ignored = frozenset({"backend", "disable_fallback", "disable_any_whitespace"})
    unsupported: ClassVar = {"disable_additional_properties": [False], "whitespace_pattern": [""]}

    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None

    def found(self) -> _Found:
        yield "structured_outputs.json", "schema", self.json_
        yield "structured_outputs.json_object", "schema", _ANY_OBJECT if self.json_object else None
        yield "structured_outputs.regex", "regex", self.regex
        yield "structured_outputs.choice", "choice", self.choice
        yield "structured_outputs.grammar", "grammar", self.grammar


class ConstraintFields(Body):
    """At most one of these may hold a constraint."""

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: Schema | None = None
    guided_regex: str | None = None
    guided_choice: Choices | None = None
    guided_grammar: str | None = None
    json_schema: Schema | None = None
    regex: str | None = None
    ebnf: str | None = None
    grammar: str | None = None
    json_style: Literal["compact", "spaced"] = Field("compact", description="Spaced has a space after , and :.")
    on_budget: Literal["close", "truncate"] = "close"

    _constraint: tuple[str, Constraint | None] = PrivateAttr(("", None))

    @model_validator(mode="after")
    def _find_constraint(self) -> Self:
        given = [each for each in self._found() if each[2] is not None]
        if len(given) > 1:
            message = f"{given[0][0]} and {given[1][0]} are both constraints, but a request can have one."
            raise RequestError(message, given[1][0], "invalid_constraint")
        for param, kind, value in given:
            try:
                source = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
            except ValueError:
                raise RequestError(f"{param} has a number too large for a double.", param) from None
            self._constraint = param, Constraint(kind, source, kind == "schema" and self.json_style == "spaced")
        return self

    @property
    def constraint(self) -> Constraint | None:
        return self._constraint[1]

    @property
    def constraint_param(self) -> str:
        return self._constraint[0]

    def _found(self) -> _Found:
        for section in (self.response_format, self.structured_outputs):
            yield from section.found() if section else ()
        yield "guided_json", "schema", self.guided_json
        yield "guided_regex", "regex", self.guided_regex
        yield "guided_choice", "choice", self.guided_choice
        yield "guided_grammar", "grammar", self.guided_grammar
        yield "json_schema", "schema", self.json_schema
        yield "regex", "regex", self.regex
        yield "ebnf", "grammar", self.ebnf
        yield "grammar", "grammar", self.grammar
