"""The body that /v1/chat/completions takes."""

from typing import Annotated, ClassVar

from pydantic import Field

from endstop.api.chat.messages import Messages, image_urls_of, lower_messages
from endstop.api.chat.tools import ChatTool, LegacyChoice, ToolChoice, ToolChoiceOrMode
from endstop.api.choices.request import ChoicesRequest
from endstop.api.fields import Items, ModelName
from endstop.api.generation import NumLogprobs
from endstop.api.thinking import ThinkingFields
from endstop.api.tools import MAX_TOOLS, Function, lower_tools
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import Conversation, GenerationInput


class ConversationFields(ThinkingFields):
    """The fields that make a chat prompt. /tokenize takes them too."""

    unsupported: ClassVar = {"chat_template": [], "documents": [[]], "mm_processor_kwargs": [{}]}

    model: ModelName = None
    messages: Messages
    tools: Annotated[Items[ChatTool], Field(max_length=MAX_TOOLS)] = []
    tool_choice: ToolChoiceOrMode = ToolChoice(type="auto")
    parallel_tool_calls: bool = True
    functions: Annotated[Items[Function], Field(max_length=MAX_TOOLS, description="The older form of tools.")] = []
    function_call: LegacyChoice | None = None
    add_generation_prompt: bool | None = Field(None, description="On, unless continue_final_message is.")
    continue_final_message: bool = False
    add_special_tokens: bool = False

    @property
    def choice(self) -> ToolChoice:
        return self.function_call if self.function_call and not self.tools else self.tool_choice

    def conversation(self) -> Conversation:
        if self.functions and self.tools:
            raise RequestError("The request has both functions and tools. Put them all in tools.", "functions")
        if self.tools and self.function_call and self.function_call.function:
            raise RequestError("function_call is for functions. With tools, use tool_choice.", "function_call")
        offered = [each for index, tool in enumerate(self.tools) for each in tool.offered(f"tools[{index}]")]
        offered += (each.offered(f"functions[{index}].parameters") for index, each in enumerate(self.functions))
        adds_turn = self.add_generation_prompt
        return Conversation(
            messages=lower_messages(self.messages),
            image_urls=image_urls_of(self.messages),
            **lower_tools(offered, *self.choice.mode_and_names()),
            allows_parallel_calls=self.parallel_tool_calls and not (self.choice.function or self.functions),
            add_generation_prompt=not self.continue_final_message if adds_turn is None else adds_turn,
            continue_final_message=self.continue_final_message,
            template_variables=self.template_variables(),
        )


class ChatRequest(ChoicesRequest, ConversationFields):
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
