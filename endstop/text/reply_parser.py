"""Splits a reply's text into thinking, content and tool calls, as it arrives."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from endstop.messages import CallDelta
from endstop.outline import Outline
from endstop.text.markers import Hit, Watch, squeezed

TOOL_NAME = r"[A-Za-z0-9_.:/-]+"


@dataclass
class Parts:
    reasoning: str = ""
    content: str = ""
    calls: list[CallDelta] = field(default_factory=list)


class ReplyParser:
    """A guide has held the calls to their format, so nothing here is a guess.

    Each state takes some text, and returns what is left for the state that it has moved to.
    """

    def __init__(self, outline: Outline, has_document: bool, hidden: Sequence[str] = ()) -> None:
        """`hidden` are special tokens, which are dropped from free text where they begin nothing."""
        self._hidden = () if has_document else hidden
        self._thinking, self._calls = outline.thinking, outline.calls
        self._has_document = has_document
        self._markers = tuple(outline.call_markers(has_document))
        self._parts = Parts()
        self._state: Callable[[str], str]
        self._watch = Watch()
        self._head = self._gap = ""
        self._num_calls = self._depth = 0
        self._is_in_string = self._is_escaped = self._has_thought = False
        if self._thinking and self._thinking.has_begun:
            self._begin_thinking()
        elif self._thinking:
            self._state = self._first_token
        else:
            self._begin_answer()
        if self._calls and self._calls.opened:
            self._head = self._calls.opened

    @property
    def is_thinking(self) -> bool:
        return self._state == self._thought

    @property
    def holds_content(self) -> bool:
        return self._state == self._content and bool(self._watch.held)

    def add(self, piece: str) -> Parts:
        """`piece` is one token's text."""
        self._parts = Parts()
        while piece:
            piece = self._state(piece)
        return self._parts

    def flush(self) -> Parts:
        held = self._watch.held
        return Parts(reasoning=held.rstrip() * self.is_thinking, content=held * (self._state == self._content))

    def _first_token(self, text: str) -> str:
        """Before a document or a required call, only a whole token opens the thinking."""
        assert self._thinking
        if text == self._thinking.opener:
            self._begin_thinking()
            return ""
        self._begin_answer()
        if self._state == self._content and not self._has_document:
            self._watch = self._watch._replace(at_start=(*self._watch.at_start, self._thinking.opener))
        return text

    def _begin_thinking(self) -> None:
        assert self._thinking
        self._state, self._watch = self._thought, Watch(anywhere=(self._thinking.closer,))

    def _thought(self, text: str) -> str:
        assert self._thinking
        before, hit = self._scan(text)
        self._parts.reasoning += before if self._has_thought else before.lstrip()
        self._has_thought |= bool(before.strip())
        if hit:
            self._state, self._watch, self._gap = self._after_thought, Watch(), self._thinking.gap
        return hit.after if hit else ""

    def _after_thought(self, text: str) -> str:
        while self._gap and text[:1] == self._gap[0]:
            text, self._gap = text[1:], self._gap[1:]
        if text or not self._gap:
            self._begin_answer()
        return text

    def _begin_answer(self) -> None:
        is_anchored = self._has_document or (self._calls and self._calls.format.is_only_at_start)
        self._watch = Watch(at_start=self._markers) if is_anchored else Watch(anywhere=self._markers)
        self._state = self._name if self._calls and self._calls.is_required else self._content

    def _content(self, text: str) -> str:
        before, hit = self._scan(text)
        self._parts.content += before
        if hit and self._calls and hit.marker in self._markers:
            self._state, middle = self._name, self._calls.format.middle
            self._head = hit.marker.replace(squeezed(middle), middle.rstrip())  # it may have the name in it
        elif hit:
            self._begin_thinking()
        return hit.after if hit else ""

    def _name(self, text: str) -> str:
        assert self._calls
        head, middle, rest = (self._head + text).partition(self._calls.format.middle.rstrip())
        self._head = "" if middle else head
        if middle and (name := re.search(TOOL_NAME + "$", head)):
            self._parts.calls.append(CallDelta(self._num_calls, name[0], ""))
            self._state = self._arguments
        return rest

    def _arguments(self, text: str) -> str:
        assert self._calls
        text, end = text if self._depth else text.lstrip(), 0
        for end, character in enumerate(text, 1):  # noqa: B007
            if self._is_in_string:
                self._is_in_string = self._is_escaped or character != '"'
                self._is_escaped = not self._is_escaped and character == "\\"
            else:
                self._is_in_string = character == '"'
                self._depth += (character == "{") - (character == "}")
                if self._depth == 0:
                    break
        if end:
            self._parts.calls.append(CallDelta(self._num_calls, None, text[:end]))
        if end and self._depth == 0:
            self._num_calls += 1
            self._state, self._watch = self._between_calls, Watch(at_start=self._calls.format.again[:1])
        return text[end:]

    def _between_calls(self, text: str) -> str:
        if hit := self._scan(text)[1]:
            self._state = self._name
        return hit.after if hit else ""

    def _scan(self, text: str) -> tuple[str, Hit | None]:
        result = self._watch.feed(text)
        released, hit = result[0], result if isinstance(result, Hit) else None
        if not isinstance(result, Hit):
            self._watch = result[1]
        for token in self._hidden:
            released = released.replace(token, "")
        return released, hit
