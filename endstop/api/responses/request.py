"""The body that /v1/responses accepts."""

import contextlib
import re
from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from endstop.api.bodies import parse_body
from endstop.api.constraints import Schema
from endstop.api.conversation import MAX_MESSAGES, count_first
from endstop.api.fields import Addressed, Body, Items
from endstop.api.requests import ChatRequest
from endstop.api.responses.items import InputItem, as_messages, needs_state
from endstop.api.tools import MAX_TOOLS, Function
from endstop.errors import RequestError

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background", "context_management", "store")
_AS_IN_CHAT = (  # which checks them
    *("temperature", "top_p", "top_k", "min_p", "presence_penalty", "frequency_penalty", "repetition_penalty", "seed"),
    *("logit_bias", "min_tokens", "ignore_eos", "cache_salt", "chat_template_kwargs", "json_style", "on_budget"),
)
_OUR_NAMES = {
    r"\bmax_tokens\b": "max_output_tokens",
    r"\bresponse_format\.schema\b": "text.format.schema",
    r"\bresponse_format\b": "text.format",
    r"\breasoning_effort\b": "reasoning.effort",
    r"(?<=\])\.function\b": "",
    r"(?<!the )\bmessages\b": "input",
}
_LOGPROBS = "message.output_text.logprobs"


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    strict: bool | None = None
    schema_: Schema | None = Field(None, alias="schema")


class Text(Body):
    ignored = frozenset({"verbosity"})

    format: TextFormat = TextFormat(type="text", schema=None)


class Reasoning(Body):
    ignored = frozenset({"summary", "generate_summary"})  # the thinking itself is returned

    effort: str | None = None


class FlatTool(Body):
    type: Literal["function"]


class FlatFunction(Function, FlatTool):
    """The type is checked first, so that a built-in tool is refused for what it is."""


class FlatName(FlatTool):
    name: str


class FlatChoice(Body):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Items[FlatName] = []

    def for_chat(self) -> Any:
        if self.type == "function" and self.name is None:
            raise RequestError("tool_choice.name is required.", "tool_choice.name")
        if self.type == "allowed_tools":
            allowed = [{"function": {"name": each.name}} for each in self.tools]
            return {"type": self.type, "allowed_tools": {"mode": self.mode, "tools": allowed}}
        return {"function": {"name": self.name}} if self.type == "function" else self.type


class ResponsesRequest(Addressed):
    """Chat's sampling fields, `cache_salt`, `json_style` and `on_budget` are taken too."""

    ignored = frozenset(
        {"user", "service_tier", "safety_identifier", "stream_options", "max_tool_calls", *_STATEFUL, *_AS_IN_CHAT}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    unsupported: ClassVar = {"truncation": ["disabled"]}

    input: Annotated[
        Items[InputItem],
        Field(min_length=1, max_length=MAX_MESSAGES),
        BeforeValidator(count_first),
        BeforeValidator(
            lambda it: [{"role": "user", "content": it}] if isinstance(it, str) else it,
            json_schema_input_type=str | list[InputItem],
        ),
    ]
    instructions: str | None = None
    max_output_tokens: Annotated[int, Field(ge=1)] | None = None
    text: Text = Text()
    reasoning: Reasoning = Reasoning()
    tools: Annotated[Items[FlatFunction], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[
        FlatChoice,
        BeforeValidator(
            lambda it: {"type": it} if isinstance(it, str) else it, json_schema_input_type=str | FlatChoice
        ),
    ] = FlatChoice(type="auto")
    parallel_tool_calls: bool = True
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []
    top_logprobs: int = 0
    metadata: dict[str, str] = {}
    stream: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _check_stateless(cls, data: Any, handler: Any) -> Any:
        if isinstance(data, dict) and (name := next((name for name in _STATEFUL if data.get(name)), None)):
            raise needs_state(name, "Set it to false.") if data[name] is True else needs_state(name)
        return handler(data)


def parse_responses(data: Any) -> tuple[ResponsesRequest, ChatRequest, list[int]]:
    """With them, the index in `input` of each message."""
    body = parse_body(ResponsesRequest, data)
    system = [(0, {"role": "system", "content": body.instructions})] if body.instructions else []
    indices, messages = zip(*system, *as_messages(body.input), strict=True)
    text_format = body.text.format
    if text_format.type == "json_schema" and text_format.schema_ is None:
        raise RequestError("text.format.schema is required.", "text.format.schema")
    fields = {
        "model": body.model,
        "messages": list(messages),
        "max_tokens": body.max_output_tokens,
        "response_format": {"type": text_format.type, "schema": text_format.schema_},
        "reasoning_effort": body.reasoning.effort,
        "tools": [{"function": tool.model_dump(exclude={"type"})} for tool in body.tools],
        "tool_choice": body.tool_choice.for_chat(),
        "parallel_tool_calls": body.parallel_tool_calls,
        "logprobs": bool(body.top_logprobs) or _LOGPROBS in body.include,
        "top_logprobs": body.top_logprobs,
        "stream": body.stream,
    }
    with in_our_terms(list(indices)):
        return body, parse_body(ChatRequest, fields | {name: data.get(name) for name in _AS_IN_CHAT}), list(indices)


@contextlib.contextmanager
def in_our_terms(indices: list[int]) -> Iterator[None]:
    """Makes a refusal of the chat request name the fields that the client sent."""

    def renamed(text: str) -> str:
        text = re.sub(r"\bmessages\[(\d+)\]", lambda it: f"input[{indices[min(int(it[1]), len(indices) - 1)]}]", text)
        for theirs, ours in _OUR_NAMES.items():
            text = re.sub(theirs, ours, text)
        return text

    try:
        yield
    except RequestError as error:
        if error.param not in ("tools", "tool_choice"):  # these quote names of the client's own
            error.message, error.param = renamed(error.message), error.param and renamed(error.param)
        raise
