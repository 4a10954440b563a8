"""Describes what a reply must be: the constraint on its content, and the format of its thinking and tool calls."""

import json
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from endstop.protocol.errors import RequestError

ConstraintKind = Literal["schema", "regex", "choice", "grammar"]
JsonStyle = Literal["flexible", "compact", "spaced"]
OnBudget = Literal["close", "truncate"]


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
    """A function that the model may call."""

    name: str
    arguments: Constraint
    param: str = "tools"  # the client's field that held the schema, for errors


@dataclass(frozen=True, slots=True)
class CallFormat:
    """How a family of models writes a tool call: a marker, a lead, the name, `middle`, and the arguments as JSON.

    In `<tool_call>{"name": "f", "arguments": {}}`, the marker is `<tool_call>` and the lead is `{"name": "`.
    """

    starts: tuple[tuple[str, str], ...]  # each marker with its lead; a required call begins with the first
    middle: str
    again: tuple[str, str]  # the marker and the lead between one call's arguments and the next one's name
    is_only_at_start: bool = False  # whether a call must come before any content
    special_tokens: tuple[str, ...] = ()  # parts of the above that a tokenizer may have as special tokens


@dataclass(frozen=True, slots=True)
class ToolCalling:
    """The calls that one reply may or must make."""

    format: CallFormat
    tools: tuple[Tool, ...]
    is_required: bool = False
    is_parallel: bool = True
    prefilled: str = ""  # the beginning of a required call, if the prompt already ends with it


@dataclass(frozen=True, slots=True)
class ThinkingTags:
    """The markers around a model's thinking."""

    opener: str
    closer: str
    gap: str  # between the closer and the answer
    has_begun: bool = False  # whether the prompt ends with the opener; if not, the model may write it


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """The parts that a reply may have besides its content: thinking before it, and tool calls after it."""

    thinking: ThinkingTags | None = None
    calls: ToolCalling | None = None
    skips_special_tokens: bool = True

    @property
    def special_tokens(self) -> tuple[str, ...]:
        """The markers that a tokenizer may have as special tokens."""
        tags = (self.thinking.opener, self.thinking.closer) if self.thinking else ()
        return tags + (self.calls.format.special_tokens if self.calls else ())
