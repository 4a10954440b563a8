"""Fits messages to what one chat template demands of them, so that a client need not know the model."""

import hashlib
import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import takewhile
from typing import Any, Literal

from endstop.protocol.constraints import TEXT_INPUT_KEY
from endstop.protocol.inputs import ChatMessage

SHORT_ID_LENGTH = 9

_SYSTEM_ROLES = ("system", "developer")


@dataclass(frozen=True)
class MessageStyle:
    """What a chat template can write, and the form in which it needs it."""

    shows_tools: bool = False
    writes_calls: bool = False
    shows_results: bool = False  # whether it knows the role `tool`
    has_system: bool = True
    has_developer: bool = False  # OpenAI's newer name for the system role
    has_one_system: bool = False  # it refuses or drops a system message that is not the first
    alternates: bool = False  # it refuses two messages in a row from the user, or from the assistant
    reasoning_key: str = "reasoning_content"
    needs_reasoning: bool = False  # in each of the assistant's messages
    has_one_call: bool = False  # in a message
    has_text_arguments: bool = False  # as JSON text, and not as an object
    needs_object_arguments: bool = False
    has_one_preamble: bool = False  # before a call, it takes either thinking or content
    reply_to_results: str | None = None  # what an assistant must say, if a user cannot speak straight after a result
    ids: Literal["given", "short", "named"] = "given"  # Mistral's have 9 characters, and Kimi's hold the tool's name


def in_style(messages: Sequence[ChatMessage], style: MessageStyle) -> list[ChatMessage]:
    fitted = [_with_reasoning(it, style) if it["role"] == "assistant" else it for it in messages]
    if not style.has_developer:
        fitted = [it | {"role": "system"} if it["role"] == "developer" else it for it in fitted]
    if style.has_one_system or not style.has_system:
        fitted = _with_one_system(fitted, style.has_system)
    if style.alternates:
        fitted = _alternating(fitted)
    if not any("tool_calls" in message or "tool_call_id" in message for message in fitted):
        return fitted
    fitted = list(_with_calls_in_style(fitted, style))
    if style.reply_to_results is not None:
        fitted = list(_with_replies_to_results(fitted, style.reply_to_results))
    return list(_with_single_calls(fitted)) if style.has_one_call else fitted


def joined(first: Any, second: Any) -> Any:
    """Joins two messages' contents. Each is a string, or a list of parts."""
    if isinstance(first, str) and isinstance(second, str):
        return "\n\n".join(filter(None, (first, second)))
    parts = ([{"type": "text", "text": it}] if isinstance(it, str) else it for it in (first, second) if it)
    return [part for each in parts for part in each]


def _with_reasoning(message: ChatMessage, style: MessageStyle) -> ChatMessage:
    if style.has_one_preamble and "tool_calls" in message and message["content"] and "reasoning_content" in message:
        message = dict(message)
        message["content"] = joined(message.pop("reasoning_content"), message["content"])
    if "reasoning_content" in message or style.needs_reasoning:
        return message | {style.reasoning_key: message.get("reasoning_content", "")}
    return message


def _with_one_system(messages: list[ChatMessage], has_system: bool) -> list[ChatMessage]:
    """Joins the system messages at the start. Any later one becomes a user's, so that it keeps its place."""
    leading = list(takewhile(lambda message: message["role"] in _SYSTEM_ROLES, messages))
    rest = [it | {"role": "user"} if it["role"] in _SYSTEM_ROLES else it for it in messages[len(leading) :]]
    if not leading:
        return rest
    system = leading[0]
    for message in leading[1:]:
        system = system | {"content": joined(system["content"], message["content"])}
    if has_system:
        return [system, *rest]
    return _alternating([system | {"role": "user"}, *rest[:1]]) + rest[1:]


def _alternating(messages: list[ChatMessage]) -> list[ChatMessage]:
    turns: list[ChatMessage] = []
    for message in messages:
        if turns and turns[-1]["role"] == message["role"] != "tool" and "tool_calls" not in turns[-1]:
            turns[-1] = turns[-1] | message | {"content": joined(turns[-1]["content"], message["content"])}
        else:
            turns.append(message)
    return turns


def _with_calls_in_style(messages: list[ChatMessage], style: MessageStyle) -> Iterator[ChatMessage]:
    """Respells ids and arguments, and gives each result the name of its tool, which some templates show."""
    by_id: dict[str, dict[str, Any]] = {}
    num_calls = 0
    for message in messages:
        calls = []
        for call in message.get("tool_calls", ()):
            name, arguments = call["function"]["name"], call["function"]["arguments"]
            if style.has_text_arguments and not isinstance(arguments, str):
                arguments = json.dumps(arguments, ensure_ascii=False)
            elif style.needs_object_arguments and not isinstance(arguments, dict):
                arguments = {TEXT_INPUT_KEY: arguments}
            call_id = f"functions.{name}:{num_calls}" if style.ids == "named" else _id_in_style(call["id"], style)
            by_id[call["id"]], num_calls = {"name": name, "tool_call_id": call_id}, num_calls + 1
            calls.append(call | {"id": call_id, "function": {"name": name, "arguments": arguments}})
        if calls:
            yield message | {"tool_calls": calls}
        elif (given_id := message.get("tool_call_id")) is not None:
            yield message | by_id.get(given_id, {"tool_call_id": _id_in_style(given_id, style)})
        else:
            yield message


def _with_replies_to_results(messages: list[ChatMessage], reply: str) -> Iterator[ChatMessage]:
    last_role = None
    for message in messages:
        if last_role == "tool" and message["role"] == "user":
            yield {"role": "assistant", "content": joined(message["content"][:0], reply)}
        yield message
        last_role = message["role"]


def short_id(call_id: str) -> str:
    return hashlib.sha256(call_id.encode()).hexdigest()[:SHORT_ID_LENGTH]


def _id_in_style(call_id: str, style: MessageStyle) -> str:
    return short_id(call_id) if style.ids == "short" else call_id


def _with_single_calls(messages: list[ChatMessage]) -> Iterator[ChatMessage]:
    """Gives each call a message of its own, just before its result."""
    waiting: dict[object, ChatMessage] = {}
    for message in messages:
        if message["role"] != "tool":
            yield from waiting.values()
            waiting = {}
        elif message.get("tool_call_id") in waiting:
            yield waiting.pop(message["tool_call_id"])
        if not (calls := message.get("tool_calls")):
            yield message
            continue
        yield message | {"tool_calls": calls[:1]}
        for index, call in enumerate(calls[1:]):
            is_distinct = call["id"] != calls[0]["id"] and call["id"] not in waiting
            single = {"role": "assistant", "content": message["content"][:0], "tool_calls": [call]}
            waiting[call["id"] if is_distinct else index] = single
    yield from waiting.values()
