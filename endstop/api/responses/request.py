"""The body that /v1/responses accepts."""

from collections.abc import Sequence
from typing import Annotated, ClassVar, Literal

from pydantic import BeforeValidator, Field

from endstop.api.conversation import MAX_MESSAGES, count_first, text_part
from endstop.api.fields import ANY_OBJECT, Body, Items, Schema
from endstop.api.generation import GenerationFields, NumLogprobs, TokenBudget
from endstop.api.responses.items import InputItem, lower_items
from endstop.api.responses.tools import AnyTool, ChoiceOrMode, FlatChoice, offered_tools
from endstop.api.thinking import ThinkingFields
from endstop.api.tools import MAX_TOOLS, lower_tools
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import Conversation, GenerationInput
from endstop.protocol.messages import TextOptions


class TextFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    name: str = "response"
    description: str | None = None
    strict: bool | None = None
    schema_: Schema | None = Field(None, alias="schema")


class TextSettings(Body):
    ignored = frozenset({"verbosity"})

    format: TextFormat = TextFormat(type="text", schema=None)


class ResponsesRequest(GenerationFields, ThinkingFields):
    ignored = frozenset(
        {"user", "service_tier", "safety_identifier", "stream_options"}
        | {"prompt_cache_key", "prompt_cache_retention", "prompt_cache_options"}
    )
    unsupported: ClassVar = GenerationFields.unsupported | {"truncation": ["disabled"], "context_management": [[]]}

    input: Annotated[
        Items[InputItem],
        Field(max_length=MAX_MESSAGES),
        BeforeValidator(count_first),
        BeforeValidator(
            lambda it: [{"role": "user", "content": it}] if isinstance(it, str) else it,
            json_schema_input_type=str | list[InputItem],
        ),
    ] = []
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool | None = Field(None, description="true keeps it on disk. Left out, it is kept for a while in memory.")
    max_output_tokens: TokenBudget = None
    text: TextSettings = TextSettings()
    tools: Annotated[Items[AnyTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ChoiceOrMode = FlatChoice(type="auto")
    parallel_tool_calls: bool = True
    include: Items[Literal["message.output_text.logprobs", "reasoning.encrypted_content"] | str] = []
    top_logprobs: NumLogprobs = 0
    metadata: dict[str, str] = {}

    def lower(self, items: Sequence[tuple[str, InputItem]] = ()) -> GenerationInput:
        """`items` is the whole conversation, with what the request names in the store. Each comes with its field."""
        if not items:
            raise RequestError("input is required, and must have at least 1 item.", "input")
        messages, image_urls = lower_items(items)
        if self.instructions:
            messages.insert(0, {"role": "system", "content": [text_part(self.instructions)]})
        conversation = Conversation(
            messages=messages,
            image_urls=image_urls,
            **lower_tools(offered_tools(self.tools), *self.tool_choice.mode_and_names(self.tools)),
            allows_parallel_calls=self.parallel_tool_calls and not self.tool_choice.is_named,
            template_variables=self.template_variables(),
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
