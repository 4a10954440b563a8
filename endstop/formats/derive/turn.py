"""Finds where a reply begins in a template's output, and the markers around its thinking and its content."""

import os
from collections.abc import Sequence
from itertools import accumulate

from endstop.formats.derive.probes import ANSWER, QUESTION, THOUGHT, Prober
from endstop.formats.known_formats import mentioned_thinking_tags
from endstop.formats.patterns import atoms, is_tag
from endstop.protocol.inputs import ChatMessage
from endstop.protocol.reply_format import ThinkingTags


class Turn:
    """The layout of an assistant's turn: a header, thinking, and the content between an opener and a closer."""

    def __init__(self, prober: Prober, template: str, end_tokens: Sequence[str]) -> None:
        self._prober, self._end_tokens = prober, end_tokens
        opening = prober.prompt().rpartition(QUESTION)[2]
        plain, has_answer, closer = prober.reply({"role": "assistant", "content": ANSWER}).partition(ANSWER)
        thinker = prober.reply({"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT})
        before_thought, _, after_thought = thinker.partition(THOUGHT)
        between, has_thought, _ = after_thought.partition(ANSWER)

        self._header = common_start(opening, plain, *([before_thought] if has_thought else []))
        if (rest := plain[len(self._header) :]).strip() and opening.endswith(rest) and opening != plain:
            self._header = plain  # the template puts more before the header when it opens a turn
        self.thinking = mentioned_thinking_tags(template)
        if has_thought:
            self.thinking = self._thinking_tags(opening, plain, before_thought, between) or self.thinking
        # In a format with channels, a thought ends as the message before it does.
        self.begins_after_closer = bool(self.thinking and self._header.rstrip().endswith(self.thinking.closer))
        opener = self._past_thinking(plain) if has_answer else ""
        self.content_opener = opener.strip() if any(map(is_tag, atoms(opener))) else ""
        self.content_closer = self.before_end(closer)

    def written(self, message: ChatMessage) -> str:
        """Returns what the model itself would write for a message with no thinking."""
        return self._past_thinking(self._prober.reply(message))

    def before_end(self, text: str) -> str:
        """Returns the text up to the first token that ends a reply."""
        return min((text.partition(token)[0] for token in self._end_tokens), key=len, default=text).rstrip()

    def _past_thinking(self, text: str) -> str:
        """Takes the header from a rendered reply, and an empty thought or whatever part of one the template writes."""
        text = text[len(common_start(self._header, text)) :]
        if tags := self.thinking:
            for tag in (tags.opener, tags.closer):
                if text.lstrip().startswith(tag):
                    text = text.lstrip().removeprefix(tag).removeprefix(tags.gap if tag == tags.closer else "")
        return text

    def _thinking_tags(self, opening: str, plain: str, before: str, between: str) -> ThinkingTags | None:
        """`before` and `between` are the texts before a thought, and from there to the content."""
        start = len(self._header)
        opener = before[start:] if before[start:].strip() else opening[start:].partition(between.strip() or ANSWER)[0]
        if not opener.strip():  # it is in every reply, so it is the least that tells the thought's start from its end
            ends = accumulate(reversed(atoms(self._header.rstrip())), lambda text, atom: atom + text)
            opener = next((end for end in ends if is_tag(atoms(end)[0]) and end not in between), "")
            self._header = self._header.rstrip().removesuffix(opener)
        content_opener = plain[len(self._header) :].strip().removeprefix(opener.strip()).strip()
        if content_opener and content_opener != between.strip():
            between = between.rstrip().removesuffix(content_opener)
        if not (opener.strip() and between.strip()):
            return None
        gap, space = between[len(between.rstrip()) :], opener[: -len(opener.lstrip())]
        return ThinkingTags(opener.strip(), between.strip(), gap, space)


def common_start(*texts: str) -> str:
    """Returns the longest beginning that the texts share, without cutting a tag or a word."""
    return "".join(os.path.commonprefix([atoms(text) for text in texts]))
