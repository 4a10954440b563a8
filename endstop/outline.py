"""The parts that a reply has besides its content: thinking before it, and tool calls in it.

Preprocess works the outline out. A model's guide keeps to it, and postprocess reads the text by it.
"""

from dataclasses import dataclass
from itertools import product
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from endstop.messages import Constraint


@dataclass(frozen=True, slots=True)
class CallFormat:
    """How a family of models writes a call: a marker, a lead, the name, `middle`, and the arguments as JSON."""

    starts: tuple[tuple[str, str], ...]  # each marker with a lead; a required call begins with the first
    middle: str
    again: tuple[str, str]  # the marker and the lead between one call's arguments and the next one's name
    is_only_at_start: bool = False  # of the content
    special_tokens: tuple[str, ...] = ()  # parts of the above that a tokenizer may have as special tokens


_NAME = '{"name": "'
CALL_FORMATS = {
    "hermes": CallFormat(
        starts=(("<tool_call>", "\n" + _NAME),),
        middle='", "arguments": ',
        again=("}</tool_call><tool_call>", "\n" + _NAME),
        special_tokens=("<tool_call>", "</tool_call>"),
    ),
    "llama3": CallFormat(
        starts=(('{"name"', ': "'), ("<|python_tag|>", _NAME), ('{"type":"function"', ', "name": "')),
        middle='", "parameters": ',
        again=("};", " " + _NAME),
        is_only_at_start=True,
        special_tokens=("<|python_tag|>",),
    ),
    "mistral": CallFormat(
        starts=(("[TOOL_CALLS]", "[" + _NAME), ("[TOOL_CALLS]", " [" + _NAME)),
        middle='", "arguments": ',
        again=("},", " " + _NAME),
        special_tokens=("[TOOL_CALLS]",),
    ),
    "mistral_args": CallFormat(
        starts=(("[TOOL_CALLS]", ""),),
        middle="[ARGS]",
        again=("[TOOL_CALLS]", ""),
        special_tokens=("[TOOL_CALLS]", "[ARGS]"),
    ),
}


@dataclass(frozen=True, slots=True)
class Tool:
    name: str
    arguments: "Constraint"


@dataclass(frozen=True, slots=True)
class Calls:
    format: CallFormat
    tools: tuple[Tool, ...]
    is_required: bool = False
    is_parallel: bool = True
    opened: str = ""  # the beginning of a required call, where the prompt has it already


@dataclass(frozen=True, slots=True)
class Thinking:
    opener: str
    closer: str
    gap: str  # between the closer and the answer
    has_begun: bool = False  # in the prompt; otherwise the model may open it


@dataclass(frozen=True, slots=True)
class Outline:
    thinking: Thinking | None = None
    calls: Calls | None = None

    @property
    def special_tokens(self) -> tuple[str, ...]:
        tags = (self.thinking.opener, self.thinking.closer) if self.thinking else ()
        return tags + (self.calls.format.special_tokens if self.calls else ())

    def call_markers(self, has_document: bool) -> dict[str, list[tuple[str, Tool]]]:
        """What may begin a call. With each: the text from there to a tool's arguments, and the tool.

        Plain JSON is a call only once it names a tool and its arguments' key, and never where a document could be.
        """
        if (calls := self.calls) is None:
            return {}
        markers: dict[str, list[tuple[str, Tool]]] = {}
        for tool, (marker, lead) in product(calls.tools, calls.format.starts):
            rest = lead + tool.name + calls.format.middle
            if not marker.startswith("{"):
                markers.setdefault(marker, []).append((rest, tool))
            elif not has_document:
                markers[(marker + rest).replace(" ", "")] = [(" ", tool)]
        return markers
