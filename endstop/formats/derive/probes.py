"""Renders made-up conversations through a chat template, and learns what it demands of messages."""

import json
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from endstop.formats.message_style import MessageStyle, in_style
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import ChatMessage

Render = Callable[[list[ChatMessage], Sequence[Any] | None, bool], str]  # given tools, and whether to open a turn

# Words that no template has, by which each part is found again.
QUESTION, ANSWER, THOUGHT, RESULT = "probequestion", "probeanswer", "probethought", "proberesult"
FIRST_NAME, SECOND_NAME, DESCRIPTION = "probefirst", "probesecond", "probedescription"
FIRST_KEY, SECOND_KEY, TEXT = "probekeyone", "probekeytwo", "probetext"
FIRST_ID, SECOND_ID = "probeidone", "probeidtwo"

_PROPERTIES = {key: {"type": "string", "description": "A value"} for key in (FIRST_KEY, SECOND_KEY)}
_PARAMETERS = {"type": "object", "properties": _PROPERTIES, "required": [FIRST_KEY]}
_TOOLS = [
    {"type": "function", "function": {"name": name, "description": DESCRIPTION, "parameters": _PARAMETERS}}
    for name in (FIRST_NAME, SECOND_NAME)
]
_USER: ChatMessage = {"role": "user", "content": QUESTION}


def calling(*arguments: Any, content: str = "") -> ChatMessage:
    """Returns an assistant's message with a call for each of the arguments."""
    calls = [
        {"id": call_id, "type": "function", "function": {"name": name, "arguments": each}}
        for call_id, name, each in zip((FIRST_ID, SECOND_ID), (FIRST_NAME, SECOND_NAME), arguments, strict=False)
    ]
    return {"role": "assistant", "content": content, "tool_calls": calls}


class Prober:
    """Renders probes through one template. Each method gives "" for a probe that the template refuses."""

    def __init__(self, render: Render, template: str) -> None:
        self._render = render
        self.style = MessageStyle(shows_tools=True, writes_calls=True, shows_results=True)
        self._has_tools = False
        self._learn_turns("developer" in template)
        self._has_tools = True
        self._learn_calls()

    def prompt(self) -> str:
        """Returns the whole prompt for a question."""
        return self._rendered([_USER], opens_turn=True)

    def reply(self, message: ChatMessage) -> str:
        """Returns all that the template writes after a question, if this is the reply."""
        return self._rendered([_USER, message]).rpartition(QUESTION)[2]

    def _learn_turns(self, mentions_developer: bool) -> None:
        plain: ChatMessage = {"role": "assistant", "content": ANSWER}
        thinking = plain | {"reasoning_content": THOUGHT}
        keys = ("reasoning_content", "reasoning", "thinking", "thought")
        self._adopt(lambda: THOUGHT in self.reply(thinking), *({"reasoning_key": key} for key in keys))
        self._adopt(lambda: ANSWER in self.reply(plain), {"needs_reasoning": True})
        first, second = ({"role": "system", "content": text} for text in (TEXT, RESULT))
        self._adopt(lambda: TEXT in self._rendered([first, _USER]), {"has_system": False})
        self._adopt(lambda: bool(self._rendered([_USER, _USER])), {"alternates": True})
        orders = [first, second, _USER], [first, _USER, plain, second, _USER]
        self._adopt(lambda: all(map(self._shows_all, orders)), {"has_one_system": True})
        if mentions_developer:
            self.style = replace(self.style, has_developer=True)
            developer = second | {"role": "developer"}
            with_developer = [developer, _USER], [first, developer, _USER], [first, _USER, plain, developer, _USER]
            self.style = replace(self.style, has_developer=all(map(self._shows_all, with_developer)))

    def _learn_calls(self) -> None:
        self.style = replace(self.style, shows_tools=DESCRIPTION in self.prompt())
        call = calling({FIRST_KEY: TEXT})

        def is_written() -> bool:
            text = self.reply(call)
            return FIRST_NAME in text and TEXT in text and f"{{'{FIRST_KEY}'" not in text

        self._adopt(is_written, {"ids": "short"}, {"has_text_arguments": True}, {"ids": "named"})
        result: ChatMessage = {"role": "tool", "tool_call_id": FIRST_ID, "content": RESULT}
        if not is_written():
            shows_results = RESULT in self._rendered([_USER, {"role": "assistant", "content": ANSWER}, result])
            self.style = replace(self.style, writes_calls=False, shows_results=shows_results)
            return
        self.style = replace(self.style, has_one_call=SECOND_NAME not in self.reply(calling(*[{FIRST_KEY: TEXT}] * 2)))
        is_tagged = json.dumps(FIRST_KEY) + ":" not in self.reply(call)
        self.style = replace(self.style, needs_object_arguments=is_tagged or not self.reply(calling("{")))
        thoughtful = call | {"content": ANSWER, "reasoning_content": THOUGHT}
        self._adopt(lambda: bool(self.reply(thoughtful)), {"has_one_preamble": True})
        replies = ({"reply_to_results": text} for text in ("", "OK."))
        self._adopt(lambda: bool(self._rendered([_USER, call, result, _USER])), *replies)

    def _shows_all(self, messages: list[ChatMessage]) -> bool:
        text = self._rendered(messages)
        return all(message["content"] in text for message in messages)

    def _adopt(self, works: Callable[[], bool], *changes: dict[str, Any]) -> None:
        """Changes the style in the first of these ways with which a probe works, if it does not as it is."""
        before = self.style
        for change in ({}, *changes):
            self.style = replace(before, **change)
            if works():
                return
        self.style = before

    def _rendered(self, messages: list[ChatMessage], opens_turn: bool = False) -> str:
        tools = _TOOLS if self._has_tools and self.style.shows_tools else None
        try:
            return self._render(in_style(messages, self.style), tools, opens_turn)
        except RequestError:
            return ""
