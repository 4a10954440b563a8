"""Shows a chat model the schema that its reply must follow. A guide alone tells it nothing of what a field is for."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import ChatMessage, Conversation

Render = Callable[[Conversation], str]

_INSTRUCTION = "Reply with JSON that follows this schema:\n{schema}"
_INSTRUCTION_BESIDE_TOOLS = "When you reply without calling a function, write JSON that follows this schema:\n{schema}"
_UNINFORMATIVE = {"$schema", "$id", "$comment", "additionalProperties"}
_PLACEHOLDER = "endstop-system-placeholder"
# The variables in which chat templates take a schema, each with a form that its value may have.
_VARIABLES: list[tuple[str, Callable[[Any], Any]]] = [
    ("json_schema", lambda schema: schema),
    ("json_schema", lambda schema: _as_json(schema)),
    ("response_schema", lambda schema: schema),
    ("response_schema", lambda schema: _as_json(schema)),
    ("response_format", lambda schema: {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}),
    ("response_format", lambda schema: _as_json(schema)),
]


class SchemaPrompter:
    """Puts a schema where one model's chat template has a place for it, or else at the end of the system message.

    Either way it comes after the client's own instructions and before the turns, so requests that share those and the
    schema still share a prefix.
    """

    def __init__(self, render: Render, template: str) -> None:
        self._render = render
        self._variable = next((each for each in _VARIABLES if each[0] in template and self._takes(*each)), None)

    def with_schema(self, conversation: Conversation, schema: Any) -> Conversation:
        """Returns the conversation with the schema in it, or unchanged if that would tell the model nothing new."""
        prompt = self._render(conversation)
        if schema in (True, {}, {"type": "object"}) or _holds(prompt, schema):
            return conversation
        if self._variable:
            name, form = self._variable
            return replace(conversation, template_variables={name: form(schema), **conversation.template_variables})

        instruction = (_INSTRUCTION_BESIDE_TOOLS if conversation.tools else _INSTRUCTION).format(
            schema=_as_json(schema)
        )
        first, *others = conversation.messages
        if first["role"] in ("system", "developer"):
            text = "\n".join(part.get("text", "") for part in first["content"])
            messages = [first | _system(text, instruction) | {"role": first["role"]}, *others]
        elif (default := self._default_system_text(conversation, prompt)) is not None:
            messages = [_system(default, instruction), first, *others]
        else:
            messages = [first | {"content": [_part(instruction + "\n"), *first["content"]]}, *others]
        return replace(conversation, messages=messages)

    def _takes(self, name: str, form: Callable[[Any], Any]) -> bool:
        """Whether the template writes a schema out as JSON when it is given in this variable and form."""
        variables = {name: form({"type": "object", "properties": {"probed": {"type": "string"}}})}
        probe = Conversation(messages=[{"role": "user", "content": [_part("Hi")]}], template_variables=variables)
        try:
            return '"probed"' in self._render(probe)
        except RequestError:
            return False

    def _default_system_text(self, conversation: Conversation, prompt: str) -> str | None:
        """Returns what the template says for want of a system message, which adding one must not lose.

        Returns None if the template has no system role.
        """
        try:
            marked = self._render(replace(conversation, messages=[_system(_PLACEHOLDER), *conversation.messages]))
        except RequestError:
            return None
        before, found, after = marked.partition(_PLACEHOLDER)
        if not found:
            return None
        has_default = prompt.startswith(before) and prompt.endswith(after)
        return prompt[len(before) : len(prompt) - len(after)] if has_default else ""


def _system(*paragraphs: str) -> ChatMessage:
    return {"role": "system", "content": [_part("\n\n".join(filter(None, paragraphs)))]}


def _part(text: str) -> dict[str, str]:
    return {"type": "text", "text": text}


def _as_json(schema: Any) -> str:
    if isinstance(schema, dict):
        schema = {name: value for name, value in schema.items() if name != "$schema"}
    return json.dumps(schema, ensure_ascii=False)


def _holds(prompt: str, schema: Any) -> bool:
    """Whether the prompt has the schema already, in any layout or order, as JSON or as Python writes it."""

    def is_quoted(text: str) -> bool:
        spellings = (json.dumps(text), json.dumps(text, ensure_ascii=False), repr(text))
        return any(spelling in prompt for spelling in spellings)

    return bool(re.search(r"""["']\s*:""", prompt)) and all(map(is_quoted, dict.fromkeys(_strings_of(schema))))


def _strings_of(value: Any) -> Iterator[str]:
    """Yields a schema's keys and string values, less those that clients add or drop as they pass it on."""
    if isinstance(value, str):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _strings_of(item)
    elif isinstance(value, Mapping):
        for key, member in value.items():
            is_title = key == "title" and isinstance(member, str)
            if key not in _UNINFORMATIVE and key != "required" and not is_title:
                yield key
                yield from _strings_of(member)
