"""Turns a conversation into the text of a prompt, and works out the format of the reply to it."""

from dataclasses import replace

from endstop.formats import tool_prompts
from endstop.formats.model_formats import CALL_FORMATS, detect_call_format, detect_thinking_tags
from endstop.formats.schema_prompts import SchemaPrompter
from endstop.models.tokenizers.encoder import PromptEncoder
from endstop.protocol.constraints import ReplyFormat, ThinkingTags, ToolCalling
from endstop.protocol.errors import ConfigError
from endstop.protocol.inputs import Conversation


class ChatFormat:
    """One model's chat template, and the way in which it writes calls and thinking."""

    def __init__(self, encoder: PromptEncoder, takes_parts: bool, tool_format: str, reasoning: bool | str) -> None:
        """A vision-language model's template `takes_parts` as a message's content, and any other a string."""
        self._encoder = encoder
        self._takes_parts = takes_parts
        self._thinking = detect_thinking_tags(encoder.source, reasoning is True) if reasoning else None
        detected = detect_call_format(lambda messages, tools: encoder.render(messages, True, False, {}, tools))
        if detected is None and tool_format not in ("auto", "hermes"):
            raise ConfigError(f"tool_format is {tool_format}, but the chat template does not write tools and calls.")
        name = detected if tool_format == "auto" else tool_format
        # None where the template writes no calls, or writes them in a format that we do not know.
        self._own_format = name if detected and name in CALL_FORMATS else None
        self.schemas = SchemaPrompter(self.render, encoder.source)

    def render(self, conversation: Conversation) -> str:
        """Returns the conversation as the chat template writes it."""
        messages, tools = list(conversation.messages), None
        if not self._takes_parts:
            messages = [message | {"content": tool_prompts.text_of(message["content"])} for message in messages]
        if self._own_format is None:
            messages = tool_prompts.for_any_template(messages, conversation.tool_definitions)
        elif conversation.tool_definitions or any("tool_calls" in it or it["role"] == "tool" for it in messages):
            messages, tools = tool_prompts.for_own_template(messages, self._own_format), conversation.tool_definitions
        return self._encoder.render(
            messages,
            conversation.add_generation_prompt,
            conversation.continue_final_message,
            conversation.template_variables,
            tools,
            conversation.param,
        )

    def prompt(self, conversation: Conversation) -> tuple[str, ReplyFormat | None]:
        """Returns the prompt for a reply, and the reply's format if it may have more than content."""
        text = self.render(conversation)
        thinking = self._thinking_after(text, conversation.continue_final_message)
        if not conversation.tools:
            return text, ReplyFormat(thinking) if thinking else None
        calls = self._calls(conversation, comes_first=thinking is None)
        return text + calls.prefilled, ReplyFormat(thinking, calls)

    def prefill(self, conversation: Conversation) -> str:
        """Returns the part of the reply's content that the client has written itself. Thinking is no part of that."""
        if not conversation.continue_final_message:
            return ""
        text = tool_prompts.text_of(conversation.messages[-1]["content"])
        if (tags := self._thinking) and text.lstrip().startswith(tags.opener):
            return text.partition(tags.closer)[2].lstrip()
        return text

    def _thinking_after(self, text: str, is_continued: bool) -> ThinkingTags | None:
        """Returns how the reply to a prompt may think. A template may open the thinking, or close it to turn it off."""
        if (tags := self._thinking) is None or text.rstrip().endswith(tags.closer):
            return None
        if text.rstrip().endswith(tags.opener):
            return replace(tags, has_begun=True)
        return None if is_continued else tags

    def _calls(self, conversation: Conversation, comes_first: bool) -> ToolCalling:
        call_format, tools, prefilled = CALL_FORMATS[self._own_format or "hermes"], conversation.tools, ""
        if conversation.requires_call and comes_first:
            # What is certain goes in the prompt, where it costs no budget. It stops where a token would.
            prefilled = "".join(call_format.starts[0])
            if len(tools) == 1:
                prefilled = (prefilled + tools[0].name + call_format.middle).rstrip()
            else:
                prefilled = prefilled.rstrip(' "')
        return ToolCalling(
            call_format, tools, conversation.requires_call, conversation.allows_parallel_calls, prefilled
        )
