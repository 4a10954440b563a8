"""The body that /v1/chat/completions takes."""

from typing import Annotated, Any, ClassVar

from pydantic import Field

from endstop.api.chat.messages import Messages, image_urls_of
from endstop.api.chat.tools import FunctionTool, ToolChoice, ToolChoiceOrMode
from endstop.api.choices.request import ChoicesRequest
from endstop.api.conversation import MAX_TOOLS, ReasoningEffort, lower_tools, template_variables
from endstop.api.fields import Body, Items, ModelName
from endstop.api.generation import NumLogprobs
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import Conversation, GenerationInput


class ConversationFields(Body):
    """The fields that make a chat prompt. /tokenize takes them too."""

    model: ModelName = None
    messages: Messages
    tools: Annotated[Items[FunctionTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoiceOrMode = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    add_generation_prompt: bool | None = Field(None, description="On, unless continue_final_message is.")
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: ReasoningEffort | None = None

    def conversation(self) -> Conversation:
        functions, (mode, names) = [tool.function for tool in self.tools], self.tool_choice.mode_and_names()
        adds_turn = self.add_generation_prompt
        return Conversation(
            messages=[message.lower() for message in self.messages],
            image_urls=image_urls_of(self.messages),
            **lower_tools(functions, mode, names, "tools[{}].function.parameters"),
            allows_parallel_calls=self.parallel_tool_calls and not self.tool_choice.function,
            add_generation_prompt=not self.continue_final_message if adds_turn is None else adds_turn,
            continue_final_message=self.continue_final_message,
            template_variables=template_variables(self.reasoning_effort, self.chat_template_kwargs),
        )


class ChatRequest(ChoicesRequest, ConversationFields):
    ignored = ChoicesRequest.ignored - {"parallel_tool_calls"}
    unsupported: ClassVar = {
        name: values for name, values in ChoicesRequest.unsupported.items() if not name.startswith("tool")
    }

    logprobs: bool = False
    top_logprobs: NumLogprobs = 0

    def lower(self) -> GenerationInput:
        if self.top_logprobs and not self.logprobs:
            raise RequestError(f"top_logprobs is {self.top_logprobs}, which needs logprobs to be true.", "top_logprobs")
        conversation = self.conversation()
        num_logprobs = self.top_logprobs if self.logprobs else None
        given = self._choices_input(conversation, num_logprobs, add_special_tokens=self.add_special_tokens)
        if given.constraint and given.constraint.kind != "schema" and conversation.tools:
            param = given.field_name("constraint")
            message = f"{param} cannot be used with tools, since its text could be taken for a call."
            raise RequestError(message, param, "invalid_constraint")
        return given
