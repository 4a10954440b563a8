"""One model's way from a conversation to the text of a prompt, and to the outline of the reply."""

import json
from dataclasses import replace

from endstop.api.conversation import Conversation
from endstop.api.requests import ChatRequest
from endstop.errors import ConfigError
from endstop.messages import Constraint
from endstop.outline import CALL_FORMATS, Calls, Outline, Thinking, Tool
from endstop.text import tool_prompts
from endstop.text.encoder import PromptEncoder


class ChatFormat:
    def __init__(
        self, encoder: PromptEncoder, keeps_parts: bool, tool_format: str = "auto", reasoning: bool | str = "auto"
    ) -> None:
        self._encoder = encoder
        self._keeps_parts = keeps_parts
        found = tool_prompts.own_call_format(lambda messages, tools: encoder.render(messages, True, False, {}, tools))
        if found is None and tool_format not in ("auto", "hermes"):
            raise ConfigError(f"tool_format is {tool_format}, but the chat template does not write tools and calls.")
        # None where the template knows no tools, or writes calls in a way that we do not read.
        self._own_format = found and tool_format if tool_format != "auto" else found if found in CALL_FORMATS else None
        self._thinking = tool_prompts.thinking_tags(encoder.source, reasoning is True) if reasoning else None

    def render(self, body: Conversation) -> str:
        messages, tools = [message.for_template(self._keeps_parts) for message in body.messages], None
        if self._own_format is None:
            messages = tool_prompts.for_any_template(messages, body.shown_tools)
        elif body.shown_tools or any(message.tool_calls or message.role == "tool" for message in body.messages):
            messages, tools = tool_prompts.for_own_template(messages, self._own_format), body.shown_tools
        adds_turn = (
            not body.continue_final_message if body.add_generation_prompt is None else body.add_generation_prompt
        )
        return self._encoder.render(messages, adds_turn, body.continue_final_message, body.template_variables, tools)

    def prompt(self, body: ChatRequest) -> tuple[str, Outline | None]:
        text = self.render(body)
        thinking = self._thinking_after(text, body.continue_final_message)
        calls = self._calls(body, is_first=thinking is None)
        return text + (calls.opened if calls else ""), Outline(thinking, calls) if thinking or calls else None

    def _thinking_after(self, text: str, is_continued: bool) -> Thinking | None:
        """A template may open the thinking itself, or close it to turn it off."""
        if (tags := self._thinking) is None or text.rstrip().endswith(tags.closer):
            return None
        if text.rstrip().endswith(tags.opener):
            return replace(tags, has_begun=True)
        return None if is_continued else tags

    def _calls(self, body: ChatRequest, is_first: bool) -> Calls | None:
        if not (functions := body.callable_tools.values()):
            return None
        is_spaced = body.json_style == "spaced" or "json_style" not in body.model_fields_set  # as models write calls
        tools = tuple(
            Tool(it.name, Constraint("schema", json.dumps(it.arguments_schema, ensure_ascii=False), is_spaced))
            for it in functions
        )
        call_format, is_required = CALL_FORMATS[self._own_format or "hermes"], body.tool_choice.mode == "required"
        opened = ""
        if is_required and is_first:
            # What is certain goes in the prompt, where it costs no budget. It stops where a token would.
            opened = "".join(call_format.starts[0])
            opened = (opened + tools[0].name + call_format.middle).rstrip() if len(tools) == 1 else opened.rstrip(' "')
        return Calls(
            call_format, tools, is_required, body.parallel_tool_calls and not body.tool_choice.function, opened
        )
