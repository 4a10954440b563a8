"""Puts tools, earlier calls and their results into the form that a model's chat template takes."""

import hashlib
import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from endstop.protocol.inputs import ChatMessage

_INSTRUCTIONS = (
    "You can call these functions, each described as JSON:\n<tools>\n{tools}\n</tools>\n"
    'To call one, write:\n<tool_call>\n{{"name": "the function\'s name", "arguments": {{its arguments}}}}\n</tool_call>'
)
_MISTRAL_ID_LENGTH = 9


def for_own_template(messages: Sequence[ChatMessage], call_format: str) -> list[ChatMessage]:
    """Fits messages to a template that writes calls. Llama's takes one call a message, and Mistral's only short ids."""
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


def for_any_template(messages: Sequence[ChatMessage], tools: Sequence[Any]) -> list[ChatMessage]:
    """Writes tools, calls and results as plain text in the Hermes format, in turns that still alternate."""
    turns: list[ChatMessage] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result:
            results = (f"<tool_response>\n{text_of(each['content'])}\n</tool_response>" for each in group)
            is_parts = isinstance(messages[0]["content"], list)
            turns.append(_extended({"role": "user", "content": [] if is_parts else ""}, "\n".join(results)))
        else:
            turns += map(_with_calls_as_text, group)
    if tools:
        text = _INSTRUCTIONS.format(tools="\n".join(_json(tool["function"]) for tool in tools))
        # The first turn takes it, since not every template has a system role.
        turns[0] = _extended(turns[0], text, is_before=turns[0]["role"] == "user")
    return turns


def text_of(content: str | list[dict[str, str]]) -> str:
    """Returns a message's content as one string."""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def _with_calls_as_text(message: ChatMessage) -> ChatMessage:
    calls = [f"<tool_call>\n{_json(call['function'])}\n</tool_call>" for call in message.get("tool_calls", ())]
    return _extended({"role": message["role"], "content": message["content"]}, "\n".join(calls)) if calls else message


def _extended(message: ChatMessage, text: str, is_before: bool = False) -> ChatMessage:
    content = message["content"]
    if isinstance(content, list):
        part = {"type": "text", "text": text}
        return message | {"content": [part, *content] if is_before else [*content, part]}
    paragraphs = [text, content] if is_before else [content, text]
    return message | {"content": "\n\n".join(filter(None, paragraphs))}


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _short(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:_MISTRAL_ID_LENGTH]
