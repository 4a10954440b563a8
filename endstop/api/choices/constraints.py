"""The many spellings of a constraint that chat and completions clients send."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from endstop.api.fields import ANY_OBJECT, Body, Items, Schema
from endstop.api.generation import GenerationFields
from endstop.protocol.constraints import Constraint, ConstraintKind
from endstop.protocol.errors import RequestError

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
            yield "response_format", "schema", ANY_OBJECT


class StructuredOutputs(Body):
    ignored = frozenset({"backend", "disable_fallback", "disable_any_whitespace"})
    unsupported: ClassVar = {
        "disable_additional_properties": [False],
        "whitespace_pattern": [""],
        **{name: [] for name in ("structural_tag", "json_schema", "schema", "ebnf")},
    }

    json_: Schema | None = Field(None, alias="json")
    json_object: bool = False
    regex: str | None = None
    choice: Choices | None = None
    grammar: str | None = None

    def found(self) -> _Found:
        yield "structured_outputs.json", "schema", self.json_
        yield "structured_outputs.json_object", "schema", ANY_OBJECT if self.json_object else None
        yield "structured_outputs.regex", "regex", self.regex
        yield "structured_outputs.choice", "choice", self.choice
        yield "structured_outputs.grammar", "grammar", self.grammar


class ConstraintFields(GenerationFields):
    """The fields that may hold a constraint. A request may use only one of them."""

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

    def _lower_constraint(self) -> tuple[Constraint | None, str]:
        """Returns the request's constraint, if it has one, and the field that holds it."""
        given = [each for each in self._found() if each[2] is not None]
        if len(given) > 1:
            message = f"{given[0][0]} and {given[1][0]} are both constraints, but a request can have one."
            raise RequestError(message, given[1][0], "invalid_constraint")
        if not given:
            return None, ""
        param, kind, value = given[0]
        return Constraint.of(kind, value, param), param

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
