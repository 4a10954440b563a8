"""Writes tools, earlier calls and their results as plain text, wherever a chat template cannot write them itself."""

import json
from collections.abc import Sequence
from itertools import groupby
from typing import Any

from endstop.formats.message_style import MessageStyle, joined
from endstop.formats.patterns import shortest
from endstop.guidance.arguments.writing import write_arguments
from endstop.protocol.inputs import ChatMessage
from endstop.protocol.reply_format import CallFormat

_INSTRUCTIONS = "You can call these functions, each described as JSON:\n<tools>\n{}\n</tools>\nTo call one, write:\n{}"
_SCALARS = ("string", "integer", "number", "boolean")


def with_tools_as_text(
    messages: Sequence[ChatMessage], tools: Sequence[Any], style: MessageStyle, calls: CallFormat
) -> list[ChatMessage]:
    """Returns the messages with whatever the template would leave out, in turns that still alternate."""
    turns: list[ChatMessage] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result and not style.shows_results:
            text = "\n".join(f"<tool_response>\n{text_of(each['content'])}\n</tool_response>" for each in group)
            turns.append({"role": "user", "content": joined(messages[0]["content"][:0], text)})
        else:
            turns += group if style.writes_calls else (_with_calls_as_text(each, calls) for each in group)
    if tools and not style.shows_tools:
        arguments = write_arguments(calls.arguments, {"name": "value"}) if calls.arguments else "{its arguments}"
        example = _write_calls(calls, [("the function's name", arguments)])
        text = _INSTRUCTIONS.format("\n".join(_json(tool["function"]) for tool in tools), example)
        # The first turn takes it, since not every template has a system role.
        first, content = turns[0], turns[0]["content"]
        turns[0] = first | {"content": joined(text, content) if first["role"] == "user" else joined(content, text)}
    return turns


def with_plain_parameters(tool: dict[str, Any]) -> dict[str, Any]:
    """Returns a tool whose parameters each have only one type and a description, which holds the rest of the schema."""
    function = tool["function"]
    others = dict(function["parameters"])
    properties, required = others.pop("properties", None), others.pop("required", [])
    plain = {name: _plain(schema) for name, schema in properties.items()} if isinstance(properties, dict) else {}
    others = {name: value for name, value in others.items() if name != "type" and value is not False}
    parameters = {"type": "object", "properties": plain, "required": required}
    description = _described(function["description"], others)
    return tool | {"function": function | {"description": description, "parameters": parameters}}


def _plain(schema: Any) -> dict[str, str]:
    others = dict(schema) if isinstance(schema, dict) else {}
    description = others.pop("description", "")
    kind = others.pop("type") if others.get("type") in _SCALARS else "any"
    return {"type": kind, "description": _described(str(description), others)}


def _described(description: str, keywords: dict[str, Any]) -> str:
    return f"{description} Schema: {_json(keywords)}".lstrip() if keywords else description


def text_of(content: str | list[dict[str, str]]) -> str:
    """Returns a message's content as one string."""
    return content if isinstance(content, str) else "\n".join(part.get("text", "") for part in content)


def _with_calls_as_text(message: ChatMessage, calls: CallFormat) -> ChatMessage:
    if "tool_calls" not in message:
        return message
    written = [(call["function"]["name"], _json(call["function"]["arguments"])) for call in message["tool_calls"]]
    others = {name: value for name, value in message.items() if name != "tool_calls"}
    return others | {"content": joined(message["content"], _write_calls(calls, written))}


def _write_calls(calls: CallFormat, written: list[tuple[str, str]]) -> str:
    """Writes calls, given each one's name and the text of its arguments."""
    text = ""
    for index, (name, arguments) in enumerate(written):
        start = calls.again[0] if index and calls.again else calls.starts[0]
        text += shortest(calls.fill(start.text, name, index).encode()).decode() + arguments
    return text + shortest(calls.closing.encode()).decode()


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)
