"""The known ways of writing calls and thinking, and how to tell which of them a chat template uses."""

import re
from collections.abc import Callable
from typing import Any

from endstop.protocol.constraints import CallFormat, ThinkingTags
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import ChatMessage

_NAME = '{"name": "'
CALL_FORMATS = {
    "hermes": CallFormat(
        starts=(("<tool_call>", "\n" + _NAME),),
        middle='", "arguments": ',
        again=("}</tool_call><tool_call>", "\n" + _NAME),
        special_tokens=("<tool_call>", "</tool_call>"),
    ),
    "llama3": CallFormat(
        starts=(('{"name"', ': "'), ("<|python_tag|>", _NAME), ('{"type":"function"', ', "name": "')),
        middle='", "parameters": ',
        again=("};", " " + _NAME),
        is_only_at_start=True,
        special_tokens=("<|python_tag|>",),
    ),
    "mistral": CallFormat(
        starts=(("[TOOL_CALLS]", "[" + _NAME), ("[TOOL_CALLS]", " [" + _NAME)),
        middle='", "arguments": ',
        again=("},", " " + _NAME),
        special_tokens=("[TOOL_CALLS]",),
    ),
    "mistral_args": CallFormat(
        starts=(("[TOOL_CALLS]", ""),),
        middle="[ARGS]",
        again=("[TOOL_CALLS]", ""),
        special_tokens=("[TOOL_CALLS]", "[ARGS]"),
    ),
}
_RENDERED_PROBES = {  # how each format writes the probe call below, without white space
    "mistral_args": r"\[TOOL_CALLS\]probe.*\[ARGS\]",
    "mistral": r'\[TOOL_CALLS\]\[\{"name":"probe"',
    "hermes": r'<tool_call>\{"name":"probe","arguments"',
    "llama3": r'\{"name":"probe","parameters":\{"key"',
}
_THINKING_TAGS = (ThinkingTags("<think>", "</think>", "\n\n"), ThinkingTags("[THINK]", "[/THINK]", ""))


def detect_call_format(render: Callable[[list[ChatMessage], list[Any]], str]) -> str | None:
    """Renders a probe call through a chat template, and returns the name of the format in which it comes out.

    Returns "other" for a format that is not in `CALL_FORMATS`, and None if the template writes no tools at all.
    """
    call = {"id": "probe1234", "type": "function", "function": {"name": "probe", "arguments": {"key": "probed"}}}
    messages: list[ChatMessage] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Done"},
    ]
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
    tool = {"type": "function", "function": {"name": "probe", "description": "Described", "parameters": parameters}}
    try:
        text = "".join(render(messages, [tool]).split())
    except RequestError:
        return None
    if "Described" not in text or "probed" not in text:
        return None
    return next((name for name, pattern in _RENDERED_PROBES.items() if re.search(pattern, text)), "other")


def detect_thinking_tags(template: str, is_certain: bool) -> ThinkingTags | None:
    """Returns the tags that a template mentions. If the model `is_certain` to think, the usual ones are the default."""
    mentioned = (tags for tags in _THINKING_TAGS if tags.closer in template or tags.opener in template)
    return next(mentioned, _THINKING_TAGS[0] if is_certain else None)
