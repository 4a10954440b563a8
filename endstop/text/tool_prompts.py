"""Puts tools, earlier calls and their results into the form that a model's chat template takes."""

import hashlib
import json
from itertools import groupby
from typing import Any

from endstop.outline import Thinking

Message = dict[str, Any]

_INSTRUCTIONS = (
    "You can call these functions, each described as JSON:\n<tools>\n{tools}\n</tools>\n"
    'To call one, write:\n<tool_call>\n{{"name": "the function\'s name", "arguments": {{its arguments}}}}\n</tool_call>'
)
_THINKING = (Thinking("<think>", "</think>", "\n\n"), Thinking("[THINK]", "[/THINK]", ""))
_MISTRAL_ID_LENGTH = 9


def own_call_format(template: str) -> str | None:
    """The format in which the template writes calls, if it is one of ours."""
    if "[TOOL_CALLS]" in template:
        return "mistral_args" if "[ARGS]" in template else "mistral"
    if "<tool_call>" in template and "<function=" not in template and "<arg_key>" not in template:
        return "hermes"
    return "llama3" if "<|start_header_id|>" in template and "tool_calls" in template else None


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
