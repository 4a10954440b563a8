"""Everything about how one model's prompts and replies are laid out, from its chat template and its config."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from endstop.formats import known_formats
from endstop.formats.derive.calls import derive_calls
from endstop.formats.derive.probes import Prober, Render
from endstop.formats.derive.turn import Turn
from endstop.formats.message_style import MessageStyle
from endstop.formats.patterns import solid
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import FormatDescription, FormatSource
from endstop.protocol.reply_format import CallFormat, ContentTags, ThinkingTags


@dataclass(frozen=True)
class ModelFormat:
    """The one description that drives a model's prompt, its guide and its parser."""

    style: MessageStyle
    calls: CallFormat
    source: FormatSource  # of `calls`
    thinking: ThinkingTags | None
    content: ContentTags
    begins_after_closer: bool  # every prompt ends with the thinking's closer, which is then no sign that it is off

    @classmethod
    def derive(
        cls, render: Render, template: str, end_tokens: Sequence[str], tool_format: str, reasoning: bool | str
    ) -> Self:
        """`tool_format` and `reasoning` are the model's config keys."""
        prober = Prober(render, template)
        turn, style = Turn(prober, template, end_tokens), prober.style
        calls = None
        if style.writes_calls and (derived := derive_calls(prober, turn)):
            calls = known_formats.with_known_variants(derived)
        elif style.shows_tools and not style.writes_calls:
            calls = known_formats.format_asked_for(prober.prompt())
        source: FormatSource = "template" if calls else "fallback"
        if tool_format != "auto":
            if tool_format != "hermes" and not style.writes_calls:
                raise ConfigError(
                    f"tool_format is {tool_format}, but the chat template does not write tools and calls."
                )
            calls, source = known_formats.CALL_FORMATS[tool_format], "config"
        if not (source == "template" or (calls and style.writes_calls)):  # we write the tools, calls and results
            style = replace(style, shows_tools=False, writes_calls=False, shows_results=False)
        calls = calls or known_formats.FALLBACK

        thinking = turn.thinking or known_formats.mentioned_thinking_tags(template, is_certain=reasoning is True)
        closer = turn.content_closer.strip()
        if any(solid(start.marker).startswith(solid(closer)) for start in calls.starts):
            closer = ""  # a call may follow it
        content = ContentTags((turn.content_opener,) if turn.content_opener else (), closer)
        content = known_formats.with_known_openers(content, calls)
        return cls(style, calls, source, thinking if reasoning else None, content, turn.begins_after_closer)

    def has_closed_thinking(self, prompt: str) -> bool:
        """Whether a prompt ends with the end of a thought, as a template's does when thinking is turned off."""
        if not (self.thinking and prompt.rstrip().endswith(self.thinking.closer)):
            return False
        before = prompt.rstrip().removesuffix(self.thinking.closer).rstrip()
        return not self.begins_after_closer or before.endswith(self.thinking.opener)

    @property
    def texts(self) -> list[str]:
        """All the fixed text that a reply may have."""
        texts = [*self.content.openers, self.content.closer, *(it.text for it in self.calls.starts + self.calls.again)]
        if self.thinking:
            texts += [self.thinking.opener, self.thinking.closer]
        if syntax := self.calls.arguments:
            texts += [syntax.first_key, syntax.empty, *(text for value in syntax.values for text in value[:3])]
        return texts

    def describe(self) -> FormatDescription:
        tags = (self.thinking.opener, self.thinking.closer) if self.thinking else None
        return FormatDescription(self.calls.name, self.source, tags)
