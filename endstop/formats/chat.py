"""Turns a conversation into the text of a prompt, and works out the format of the reply to it."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from endstop.formats import tool_prompts
from endstop.formats.message_style import in_style
from endstop.formats.model_format import ModelFormat
from endstop.formats.patterns import atoms, certain_part, is_tag
from endstop.formats.schema_prompts import SchemaPrompter
from endstop.models.tokenizers.encoder import PromptEncoder
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import ChatMessage, Conversation
from endstop.protocol.reply_format import NAME, ContentTags, ReplyFormat, ThinkingTags, ToolCalling


class ChatFormat:
    """One model's chat template, and the way in which it writes calls and thinking."""

    def __init__(
        self,
        encoder: PromptEncoder,
        takes_parts: bool,
        end_tokens: Sequence[str],
        tool_format: str = "auto",
        reasoning: bool | str = "auto",
    ) -> None:
        """A vision-language model's template `takes_parts` as a message's content, and any other a string."""
        self._encoder = encoder
        self._takes_parts = takes_parts
        self.format = ModelFormat.derive(self._render_probe, encoder.source, end_tokens, tool_format, reasoning)
        found = (token for text in self.format.texts for token in encoder.control_tokens.found_in(text))
        self._special_tokens = tuple(dict.fromkeys(found))
        self.schemas = SchemaPrompter(self.render, encoder.source)

    def render(self, conversation: Conversation) -> str:
        """Returns the conversation as the chat template writes it. Only `PromptEncoder.encode` can tokenise that."""
        control, messages = self._encoder.control_tokens, list(conversation.messages)
        if not self._takes_parts:
            messages = [message | {"content": tool_prompts.text_of(message["content"])} for message in messages]
        variables = dict(conversation.template_variables)
        if "reasoning_effort" in variables and not self._takes_effort(variables["reasoning_effort"]):
            del variables["reasoning_effort"]
        escaped = self._escaped(replace(conversation, messages=messages, template_variables=variables), control.escape)
        text = self._render_escaped(escaped)

        # A template may join a client's texts, or cut a word such as `/think` out of one, and so make a new marker.
        cautious = self._escaped(escaped, control.escape_beginnings)
        if cautious == escaped:
            return text
        cautious_text = self._render_escaped(cautious)
        return text if control.found_in(text) == control.found_in(cautious_text) else cautious_text

    def prompt(self, conversation: Conversation) -> tuple[str, ReplyFormat | None]:
        """Returns the prompt for a reply, and the reply's format if it may have more than content."""
        text, content = self.render(conversation), self.format.content
        thinking = self._thinking_after(text, conversation.continue_final_message)
        if conversation.continue_final_message and not thinking:
            content = ContentTags((), content.closer)
        if not conversation.tools:
            has_markers = thinking or content.openers
            return text, ReplyFormat(thinking, None, content, self._special_tokens) if has_markers else None
        calls = self._calls(conversation, comes_first=thinking is None)
        if calls.prefilled and (tags := self.format.thinking) and text.endswith(tags.closer):
            text += tags.gap
        return text + calls.prefilled, ReplyFormat(thinking, calls, content, self._special_tokens)

    def prefill(self, conversation: Conversation) -> str:
        """Returns the part of the reply's content that the client has written itself. Thinking is no part of that."""
        if not conversation.continue_final_message:
            return ""
        text = tool_prompts.text_of(conversation.messages[-1]["content"])
        if (tags := self.format.thinking) and text.lstrip().startswith(tags.opener):
            return text.partition(tags.closer)[2].lstrip()
        return text

    def _escaped(self, conversation: Conversation, escape: Callable[[Any, Collection[str]], Any]) -> Conversation:
        # Templates look for these in what an assistant said earlier, to take its thinking out.
        own_tags = (tags.opener, tags.closer) if (tags := self.format.thinking) else ()
        return replace(
            conversation,
            messages=[escape(it, own_tags if it["role"] == "assistant" else ()) for it in conversation.messages],
            tool_definitions=escape(conversation.tool_definitions, ()),
            template_variables=escape(conversation.template_variables, ()),
        )

    def _render_escaped(self, conversation: Conversation) -> str:
        """Many templates write a schema out in a notation of their own, and fail on all but the plainest."""
        try:
            return self._apply_template(conversation)
        except RequestError:
            if not (conversation.tool_definitions and self.format.style.shows_tools):
                raise
        plain_tools = [tool_prompts.with_plain_parameters(tool) for tool in conversation.tool_definitions]
        return self._apply_template(replace(conversation, tool_definitions=plain_tools))

    def _apply_template(self, conversation: Conversation) -> str:
        style, messages, tools = self.format.style, conversation.messages, conversation.tool_definitions
        involves_tools = tools or any("tool_calls" in it or it["role"] == "tool" for it in messages)
        return self._encoder.render(
            in_style(tool_prompts.with_tools_as_text(messages, tools, style, self.format.calls), style),
            conversation.add_generation_prompt,
            conversation.continue_final_message,
            conversation.template_variables,
            tools if involves_tools and style.shows_tools else None,
            conversation.param,
        )

    def _takes_effort(self, effort: Any) -> bool:
        """A template may refuse a level of effort that it has no name for."""
        try:
            self._render_probe([{"role": "user", "content": "Hi"}], None, True, reasoning_effort=effort)
        except RequestError:
            return False
        return True

    def _render_probe(
        self, messages: list[ChatMessage], tools: Sequence[Any] | None, opens_turn: bool, **variables: Any
    ) -> str:
        if self._takes_parts:
            messages = [it | {"content": [{"type": "text", "text": it["content"]}]} for it in messages]
        return self._encoder.render(messages, opens_turn, False, variables, tools)

    def _thinking_after(self, text: str, is_continued: bool) -> ThinkingTags | None:
        """Returns how the reply to a prompt may think. A template may open the thinking, or close it to turn it off."""
        if (tags := self.format.thinking) is None or self.format.has_closed_thinking(text):
            return None
        if text.rstrip().endswith(tags.opener):
            return replace(tags, has_begun=True)
        return None if is_continued else tags

    def _calls(self, conversation: Conversation, comes_first: bool) -> ToolCalling:
        call_format, tools, prefilled = self.format.calls, conversation.tools, ""
        if call_format.arguments:  # the JSON is ours and not the model's, so no style applies
            tools = tuple(replace(tool, arguments=tool.arguments.in_style("flexible")) for tool in tools)
        if conversation.requires_call and comes_first:
            # What is certain goes in the prompt, where it costs no budget. It stops where a token would.
            certain = certain_part(call_format.starts[0].text.encode()).decode()
            beginnings = accumulate(atoms(certain if len(tools) == 1 else certain.partition(NAME)[0]))
            stops = [each for each in beginnings if each.endswith('":') or is_tag(atoms(each)[-1])]
            prefilled = call_format.fill(stops[-1], tools[0].name, 0) if stops else ""
        return ToolCalling(
            call_format,
            tools,
            is_required=conversation.requires_call,
            is_parallel=conversation.allows_parallel_calls,
            may_be_cut=conversation.withholds_cut_call,
            prefilled=prefilled,
        )
