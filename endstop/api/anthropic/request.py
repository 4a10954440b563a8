"""The body that /v1/messages and /v1/messages/count_tokens take."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from endstop.api.anthropic.blocks import Parts, Turn, lower_parts, lower_turns
from endstop.api.conversation import MAX_MESSAGES, count_first
from endstop.api.fields import Body, Items, Schema
from endstop.api.generation import GenerationFields, Stop, TokenBudget
from endstop.api.thinking import ReasoningEffort, ThinkingFields
from endstop.api.tools import MAX_TOOLS, Function, lower_tools
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import Conversation, GenerationInput
from endstop.protocol.messages import TextOptions

_MODES = {"auto": "auto", "none": "none", "any": "required", "tool": "required"}


class AnthropicTool(Function):
    """A client's own tool. One of any other type is defined by Anthropic's servers, and is left out."""

    ignored = frozenset({"cache_control", "eager_input_streaming"})  # arguments always stream as they are written

    type: str = "custom"
    parameters: dict[str, Any] | None = Field(None, alias="input_schema")

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        if data.get("type") == "function" or "parameters" in data:
            raise ValueError("this is OpenAI's form of a tool. Here it has a name, a description and an input_schema")
        return data if data.get("type") in (None, "custom") else {"type": data["type"], "name": "hosted"}

    def left_out(self) -> Iterator[str]:
        return super().left_out() if self.type == "custom" else iter([f"type={self.type}"])


class AnthropicToolChoice(Body):
    type: Literal["auto", "none", "any", "tool"]
    name: str | None = None
    disable_parallel_tool_use: bool = False

    @model_validator(mode="after")
    def _check_name(self) -> Self:
        if self.type == "tool":
            self._require("name")
        return self


class OutputFormat(Body):
    type: Literal["json_schema"]
    schema_: Schema = Field(alias="schema")


class OutputConfig(Body):
    format: OutputFormat | None = None
    effort: ReasoningEffort | None = None


class MessagesRequest(GenerationFields, ThinkingFields):
    ignored = frozenset({"metadata", "service_tier", "cache_control"})
    unsupported: ClassVar = GenerationFields.unsupported | {"compaction": []}

    messages: Annotated[Items[Turn], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(count_first)]
    system: Parts = []
    max_tokens: TokenBudget = None
    stop_sequences: Annotated[Items[Stop], Field(max_length=256)] = []
    tools: Annotated[Items[AnthropicTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: AnthropicToolChoice = AnthropicToolChoice(type="auto")
    output_config: OutputConfig = OutputConfig()
    output_format: OutputFormat | None = Field(None, description="The older place of output_config.format.")

    @classmethod
    def _check_harmless(cls, name: str, value: Any) -> None:
        if name == "thread":  # on this code, Anthropic's tool runner sends the whole conversation instead
            message = "thread is set, but this server keeps no threads. Send the whole conversation, without it."
            raise RequestError(message, "thread", "thread_unsupported_request")
        super()._check_harmless(name, value)

    @property
    def wants_thinking(self) -> bool:
        """Unlike OpenAI's, this API thinks only when it is asked to."""
        return bool(self.template_variables(default=False)["enable_thinking"])

    def lower(self) -> GenerationInput:
        output, param = self.output_config.format, "output_config.format.schema"
        if output is None:
            output, param = self.output_format, "output_format.schema"
        conversation = self._conversation()
        return self._generation_input(
            conversation,
            None,
            max_tokens=self.max_tokens,
            constraint=output and Constraint.of("schema", output.schema_, param),
            text=TextOptions(tuple(self.stop_sequences), starts_text=not conversation.continue_final_message),
            field_names={"prompt": "messages", "constraint": param},
        )

    def _conversation(self) -> Conversation:
        image_urls: dict[str, str] = {}
        system = lower_parts(self.system, "system", image_urls)
        messages = lower_turns(self.messages, image_urls)
        last, choice = messages[-1], self.tool_choice
        is_prefill = last["role"] == "assistant" and "tool_calls" not in last
        if is_prefill and len(messages) > 1 and not any(part.get("text") for part in last["content"]):
            messages, is_prefill = messages[:-1], False
        if any(part.get("text") != "" for part in system):
            messages.insert(0, {"role": "system", "content": system})
        offered = [it.offered(f"tools[{i}].input_schema") for i, it in enumerate(self.tools) if it.type == "custom"]
        names = [choice.name or ""] if choice.type == "tool" else None
        return Conversation(
            messages=messages,
            image_urls=image_urls,
            **lower_tools(offered, _MODES[choice.type], names),
            allows_parallel_calls=not (choice.disable_parallel_tool_use or names),
            add_generation_prompt=not is_prefill,
            continue_final_message=is_prefill,
            template_variables=self.template_variables(self.output_config.effort, default=False),
        )
