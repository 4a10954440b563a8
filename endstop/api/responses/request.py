"""The body that /v1/responses accepts."""

from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field, model_validator

from endstop.api.conversation import (
    MAX_MESSAGES,
    MAX_TOOLS,
    Function,
    ReasoningEffort,
    count_first,
    lower_tools,
    template_variables,
)
from endstop.api.fields import ANY_OBJECT, Body, Items, Schema
from endstop.api.generation import GenerationFields, NumLogprobs, TokenBudget
from endstop.api.responses.items import InputItem, lower_items, needs_state
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import Conversation, GenerationInput
from endstop.protocol.messages import TextOptions

_STATEFUL = ("previous_response_id", "conversation", "prompt", "background", "context_management", "store")


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    strict: bool | None = None
    schema_: Schema | None = Field(None, alias="schema")


class TextSettings(Body):
    ignored = frozenset({"verbosity"})

    format: TextFormat = TextFormat(type="text", schema=None)


class ReasoningSettings(Body):
    ignored = frozenset({"summary", "generate_summary"})  # the thinking itself is returned

    effort: ReasoningEffort | None = None


class FlatTool(Body):
    type: Literal["function"]


class FlatFunction(Function, FlatTool):
    """A function tool. Its type is checked first, so that a built-in tool is refused for what it is."""


class FlatName(FlatTool):
    name: str


class FlatChoice(Body):
    type: Literal["none", "auto", "required", "function", "allowed_tools"]
    name: str | None = None
    mode: Literal["auto", "required"] = "auto"
    tools: Items[FlatName] = []

    def mode_and_names(self) -> tuple[str, list[str] | None]:
        """Returns whether a call is forbidden, allowed or required, and the tools to which the choice is narrowed."""
        if self.type == "allowed_tools":
            return self.mode, [each.name for each in self.tools]
        if self.type != "function":
            return self.type, None
        if self.name is None:
            raise RequestError("tool_choice.name is required.", "tool_choice.name")
        return "required", [self.name]


class ResponsesRequest(GenerationFields):
    ignored = frozenset(
        {"user", "service_tier", "safety_identifier", "stream_options", "max_tool_calls", *_STATEFUL}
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
    max_output_tokens: TokenBudget | None = None
    text: TextSettings = TextSettings()
    reasoning: ReasoningSettings = ReasoningSettings()
    tools: Annotated[Items[FlatFunction], Field(max_length=MAX_TOOLS)] = []
    tool_choice: Annotated[
        FlatChoice,
        BeforeValidator(
            lambda it: {"type": it} if isinstance(it, str) else it, json_schema_input_type=str | FlatChoice
        ),
    ] = FlatChoice(type="auto")
    parallel_tool_calls: bool = True
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"]] = []
    top_logprobs: NumLogprobs = 0
    metadata: dict[str, str] = {}
    chat_template_kwargs: dict[str, Any] = {}

    @model_validator(mode="wrap")
    @classmethod
    def _check_stateless(cls, data: Any, handler: Any) -> Any:
        if isinstance(data, dict) and (name := next((name for name in _STATEFUL if data.get(name)), None)):
            raise needs_state(name, "Set it to false.") if data[name] is True else needs_state(name)
        return handler(data)

    def lower(self) -> GenerationInput:
        messages, image_urls = lower_items(self.input)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": [{"type": "text", "text": self.instructions}]})
        mode, names = self.tool_choice.mode_and_names()
        conversation = Conversation(
            messages=messages,
            image_urls=image_urls,
            **lower_tools(self.tools, mode, names, "tools[{}].parameters"),
            allows_parallel_calls=self.parallel_tool_calls and self.tool_choice.type != "function",
            template_variables=template_variables(self.reasoning.effort, self.chat_template_kwargs),
            param="input",
        )
        wants_logprobs = self.top_logprobs > 0 or "message.output_text.logprobs" in self.include
        constraint, constraint_param = self._lower_constraint()
        return self._generation_input(
            conversation,
            self.top_logprobs if wants_logprobs else None,
            max_tokens=self.max_output_tokens,
            constraint=constraint,
            text=TextOptions(starts_text=True),
            field_names={"prompt": "input", "max_tokens": "max_output_tokens", "constraint": constraint_param},
        )

    def _lower_constraint(self) -> tuple[Constraint | None, str]:
        """Returns the request's constraint, if it has one, and the field that holds it."""
        kind, schema, param = self.text.format.type, self.text.format.schema_, "text.format.schema"
        if kind == "text":
            if schema is not None:
                raise RequestError('text.format: type is "text", but there is a schema.', "text.format")
            return None, ""
        if schema is None:
            if kind == "json_schema":
                raise RequestError(f"{param} is required.", param)
            schema, param = ANY_OBJECT, "text.format"
        return Constraint.of("schema", schema, param), param
