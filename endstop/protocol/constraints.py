"""Describes what a reply must hold: the constraint on its content, and the tools that it may call."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from endstop.protocol.errors import RequestError

ConstraintKind = Literal["schema", "regex", "choice", "grammar"]
JsonStyle = Literal["flexible", "compact", "spaced"]
OnBudget = Literal["close", "truncate"]

TEXT_INPUT_KEY = "input"  # the one argument of a tool that takes text


@dataclass(frozen=True, slots=True)
class Constraint:
    """A schema, pattern, list of choices or grammar, before it is compiled. It is its own key in every cache."""

    kind: ConstraintKind
    source: str  # for a schema or a list of choices, its JSON
    json_style: JsonStyle = "flexible"
    keeps_order: bool = True  # whether required properties must come in the schema's order

    @classmethod
    def of(cls, kind: ConstraintKind, value: Any, param: str, keeps_order: bool = True) -> Self:
        """Makes a constraint from the value of the field `param`, which is text or JSON data."""
        try:
            source = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)
        except ValueError:
            raise RequestError(f"{param} has a number too large for a double.", param) from None
        return cls(kind, source, keeps_order=keeps_order)

    def in_style(self, json_style: JsonStyle) -> Self:
        return replace(self, json_style=json_style) if self.kind == "schema" else self

    @property
    def may_quote(self) -> bool:
        """Whether it may have `x-quote`, by a test that is quick and errs towards yes."""
        return self.kind == "schema" and "x-quote" in self.source


@dataclass(frozen=True, slots=True)
class Tool:
    """A function that the model may call. Under a pattern or a grammar, its one argument is a text that matches."""

    name: str
    arguments: Constraint
    param: str = "tools"  # the client's field that held the schema, for errors
