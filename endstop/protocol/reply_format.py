"""Describes how a model lays out a reply: its thinking, its content and its tool calls.

The fixed text of a call is given as patterns, in which four control characters stand for the parts that vary.
"""

from dataclasses import dataclass
from typing import NamedTuple

from endstop.protocol.constraints import Tool

NAME = "\x01"  # the tool's name
INDEX = "\x02"  # the number of the call within its reply
ID_CHARACTER = "\x03"  # one letter, digit, `_` or `-` of an id that the model makes up
OPTIONAL_ID_CHARACTER = "\x04"


class CallStart(NamedTuple):
    """The text before a call's arguments: a marker, which commits the model to a call, and the rest.

    In `<tool_call>{"name": "f", "arguments": {}}`, the marker is `<tool_call>`.
    """

    marker: str
    rest: str
    may_follow_content: bool = True

    @property
    def text(self) -> str:
        return self.marker + self.rest


class ValueSyntax(NamedTuple):
    """How a tagged argument's value of some types is written."""

    lead: str  # between the key and the value
    then_key: str  # between the value and the next key
    then_end: str  # between the last value and the end of the arguments
    first_characters: str | None  # those with which its JSON may begin. None is a string written as raw text.


class ArgumentSyntax(NamedTuple):
    """How arguments are written if they are not JSON, as in `<arg_key>city</arg_key><arg_value>Rome</arg_value>`."""

    first_key: str  # between a `CallStart` and the first key
    empty: str  # in place of that, for a call with no arguments
    values: tuple[ValueSyntax, ...]  # where a text can be read in two ways, the first wins
    terminators: tuple[str, ...]  # what raw text cannot hold, since it would end the value
    quote: str = ""  # around a raw string within an array or an object, if the format has those


@dataclass(frozen=True, slots=True)
class CallFormat:
    """How a family of models writes tool calls."""

    name: str
    starts: tuple[CallStart, ...]  # a required call begins with the first
    again: tuple[CallStart, ...]  # from the end of one call's arguments to the next one's
    closing: str  # after the last call's arguments
    arguments: ArgumentSyntax | None = None  # None is JSON
    first_index: int = 0

    def fill(self, pattern: str, name: str, index: int) -> str:
        return pattern.replace(NAME, name).replace(INDEX, str(self.first_index + index))


@dataclass(frozen=True, slots=True)
class ToolCalling:
    """The calls that one reply may or must make."""

    format: CallFormat
    tools: tuple[Tool, ...]
    is_required: bool = False
    is_parallel: bool = True
    may_be_cut: bool = False  # a call that outruns the budget is left unfinished, and not closed
    prefilled: str = ""  # the beginning of a required call, if the prompt already ends with it


@dataclass(frozen=True, slots=True)
class ThinkingTags:
    """The markers around a model's thinking."""

    opener: str
    closer: str
    gap: str  # white space between the closer and the answer
    space: str = ""  # and before the opener
    has_begun: bool = False  # whether the prompt ends with the opener; if not, the model may write it


class ContentTags(NamedTuple):
    """The markers around the content, in a format that has channels."""

    openers: tuple[str, ...] = ()  # a guided reply begins with the first
    closer: str = ""


@dataclass(frozen=True, slots=True)
class ReplyFormat:
    """The parts that a reply may have besides its content: thinking before it, and tool calls after it."""

    thinking: ThinkingTags | None = None
    calls: ToolCalling | None = None
    content: ContentTags = ContentTags()  # noqa: RUF009
    special_tokens: tuple[str, ...] = ()  # the control tokens in any of those
    skips_special_tokens: bool = True
