"""Puts tools, earlier calls and their results into the form that a model's chat template takes."""

import hashlib
import json
import re
from collections.abc import Callable
from itertools import groupby
from typing import Any

from endstop.errors import RequestError
from endstop.outline import Thinking
from endstop.text.markers import squeezed

Message = dict[str, Any]

_INSTRUCTIONS = (
    "You can call these functions, each described as JSON:\n<tools>\n{tools}\n</tools>\n"
    'To call one, write:\n<tool_call>\n{{"name": "the function\'s name", "arguments": {{its arguments}}}}\n</tool_call>'
)
_THINKING = (Thinking("<think>", "</think>", "\n\n"), Thinking("[THINK]", "[/THINK]", ""))
_WRITTEN_CALLS = {  # the probe, less white space
    "mistral_args": r"\[TOOL_CALLS\]probe.*\[ARGS\]",
    "mistral": r'\[TOOL_CALLS\]\[\{"name":"probe"',
    "hermes": r'<tool_call>\{"name":"probe","arguments"',
    "llama3": r'\{"name":"probe","parameters":\{"key"',
}
_MISTRAL_ID_LENGTH = 9


def own_call_format(render: Callable[[list[Message], list[Any]], str]) -> str | None:
    """Shows the template a tool and a call. "other" is a format that we do not read, and None is no tools at all."""
    call = {"id": "probe1234", "type": "function", "function": {"name": "probe", "arguments": {"key": "probed"}}}
    messages: list[Message] = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": "", "tool_calls": [call]},
        {"role": "tool", "tool_call_id": call["id"], "content": "Done"},
    ]
    parameters = {"type": "object", "properties": {"key": {"type": "string", "description": "A key"}}}
    tool = {"type": "function", "function": {"name": "probe", "description": "Described", "parameters": parameters}}
    try:
        text = squeezed(render(messages, [tool]))
    except RequestError:
        return None
    if "Described" not in text or "probed" not in text:
        return None
    return next((name for name, pattern in _WRITTEN_CALLS.items() if re.search(pattern, text)), "other")


def thinking_tags(template: str, is_certain: bool) -> Thinking | None:
    named = (tags for tags in _THINKING if tags.closer in template or tags.opener in template)
    return next(named, _THINKING[0] if is_certain else None)


def for_own_template(messages: list[Message], call_format: str) -> list[Message]:
    """Llama's templates take one call a message, and Mistral's only ids of nine letters and digits."""
    fitted = []
    for message in messages:
        if call_format.startswith("mistral"):
            if "tool_calls" in message:
                message = message | {"tool_calls": [it | {"id": _short(it["id"])} for it in message["tool_calls"]]}
            if "tool_call_id" in message:
                message = message | {"tool_call_id": _short(message["tool_call_id"])}
        if call_format == "llama3" and "tool_calls" in message:
            fitted += [message | {"tool_calls": [call]} for call in message["tool_calls"]]
        else:
            fitted.append(message)
    return fitted


def for_any_template(messages: list[Message], tools: list[Any]) -> list[Message]:
    """Everything as text in the Hermes format, in turns that still alternate."""
    turns: list[Message] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{_text(each['content'])}\n</tool_response>" for each in group)
            is_parts = isinstance(messages[0]["content"], list)
            turns.append(_extended({"role": "user", "content": [] if is_parts else ""}, "\n".join(results)))
        else:
            turns += map(_with_calls_as_text, group)
    if tools:
        text = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        # The first turn takes it, since not every template has a system role.
        turns[0] = _extended(turns[0], text, is_before=turns[0]["role"] == "user")
    return turns


def _with_calls_as_text(message: Message) -> Message:
    calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
    return _extended({"role": message["role"], "content": message["content"]}, "\n".join(calls)) if calls else message


def _extended(message: Message, text: str, is_before: bool = False) -> Message:
    step = -1 if is_before else 1
    if isinstance(content := message["content"], list):
        parts = [content, [{"type": "text", "text": text}]][::step]
        return message | {"content": parts[0] + parts[1]}
    return message | {"content": "\n\n".join(filter(None, [content, text][::step]))}


def _text(content: Any) -> str:
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _short(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:_MISTRAL_ID_LENGTH]
