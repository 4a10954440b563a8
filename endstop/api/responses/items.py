"""The items of a request's `input`, and their lowering to messages."""

import re
import uuid
from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, model_validator

from endstop.api.conversation import text_part, with_images_after_results
from endstop.api.fields import Body, Items, renamed
from endstop.api.responses.tools import qualified
from endstop.api.tools import lower_call
from endstop.protocol.constraints import TEXT_INPUT_KEY
from endstop.protocol.inputs import ChatMessage

_KINDS = {  # by type: the start of such an item's id, and the fields that it needs
    "message": ("msg", ("role", "content")),
    "function_call": ("fc", ("call_id", "name", "arguments")),
    "function_call_output": ("fco", ("call_id", "output")),
    "custom_tool_call": ("ctc", ("call_id", "name", "input")),
    "custom_tool_call_output": ("ctco", ("call_id", "output")),
    "reasoning": ("rs", ()),
    "item_reference": ("", ("id",)),
}
# The types that record what a hosted tool did, and not slips for one of ours.
_HOSTED_TYPE = re.compile(r"(?!function_|custom_|tool_call|tool_output)\w+_(call|output|list_tools)")


def new_item_id(kind: str) -> str:
    return f"{_KINDS[kind][0]}_{uuid.uuid4().hex}"


class InputPart(Body):
    ignored = frozenset({"annotations", "logprobs", "parsed", "detail", "prompt_cache_breakpoint"})
    unsupported: ClassVar = {"file_id": []}

    type: Literal["input_text", "output_text", "reasoning_text", "text", "refusal", "input_image"]
    text: str | None = None
    image_url: str | None = None

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        return renamed(data, {"refusal": "text"})

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        self._require("image_url" if self.type == "input_image" else "text")
        return self

    def lower(self) -> dict[str, Any]:
        return {"type": "image"} if self.type == "input_image" else text_part(self.text)

    def listed(self, text_type: str) -> dict[str, Any]:
        if self.type == "input_image":
            return {"type": "input_image", "image_url": self.image_url, "detail": "auto"}
        return {"type": text_type, "text": self.text} | ({"annotations": []} if text_type == "output_text" else {})


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[Items[InputPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[InputPart])]


class InputItem(Body):
    """A message, a call, its result, reasoning, or a stored item's id. A reply's output may be sent back as it came."""

    ignored = frozenset({"status", "phase", "summary", "encrypted_content", "parsed_arguments"})
    unsupported: ClassVar = {"tool_calls": [[]]}

    type: Literal[
        "message",
        "function_call",
        "function_call_output",
        "custom_tool_call",
        "custom_tool_call_output",
        "reasoning",
        "item_reference",
    ] = "message"
    id: str | None = None
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    call_id: str | None = None
    name: str | None = None
    namespace: str | None = None
    arguments: str | None = None
    input: str | None = None
    output: Parts | None = None

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        is_bare_id = [name for name, value in data.items() if value is not None] == ["id"]
        return data | {"type": "item_reference"} if is_bare_id else data

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        _, needed = _KINDS[self.type]
        self._require(*needed)
        return self

    @model_validator(mode="wrap")
    @classmethod
    def _skip_hosted(cls, data: Any, handler: Any) -> Any:
        kind = data.get("type") if isinstance(data, dict) else None
        return cls.model_construct(type=kind) if _HOSTED_TYPE.fullmatch(str(kind)) else handler(data)

    @property
    def is_hosted(self) -> bool:
        return self.type not in _KINDS

    def left_out(self) -> Iterator[str]:
        return iter([f"type={self.type}"]) if self.is_hosted else super().left_out()

    def listed(self) -> dict[str, Any]:
        """Returns the item in full, as it is stored and as /input_items lists it."""
        fields = self.model_dump(exclude={"content", "output"}, exclude_none=True)
        fields |= {"id": self.id or new_item_id(self.type), "status": "completed"}
        text_type = "output_text" if self.role == "assistant" else "input_text"
        if self.type == "reasoning":
            text_type, fields["summary"] = "reasoning_text", []
        for name, parts in (("content", self.content), ("output", self.output)):
            if parts is not None:
                fields[name] = [part.listed(text_type) for part in parts]
        return fields


def lower_items(items: Iterable[tuple[str, InputItem]]) -> tuple[list[ChatMessage], dict[str, str]]:
    """Returns the messages, and each image's URL by its field. An assistant's reasoning, text and calls are joined.

    Each item comes with the field that held it. None is a reference or a hosted tool's.
    """
    messages: list[ChatMessage] = []
    image_urls: dict[str, str] = {}
    last_type = None
    for param, item in items:
        last = messages[-1] if messages else {}
        if item.type == "reasoning":
            thought = "\n".join(part.text or "" for part in item.content or ())
            messages.append({"role": "assistant", "content": []} | ({"reasoning_content": thought} if thought else {}))
        elif item.type in ("function_call", "custom_tool_call"):
            if last.get("role") != "assistant":
                messages.append(last := {"role": "assistant", "content": []})
            arguments = item.arguments or "" if item.type == "function_call" else {TEXT_INPUT_KEY: item.input}
            call = lower_call(item.call_id or "", qualified(item.namespace, item.name or ""), arguments)
            last.setdefault("tool_calls", []).append(call)
        else:
            field, parts = ("content", item.content) if item.type == "message" else ("output", item.output)
            for place, part in enumerate(parts or ()):
                if part.type == "input_image":
                    image_urls[f"{param}.{field}[{place}].image_url"] = part.image_url or ""
            content = [part.lower() for part in parts] if parts else [text_part("")]
            if item.type != "message":
                messages.append({"role": "tool", "content": content, "tool_call_id": item.call_id})
            elif item.role == "assistant" and last_type == "reasoning":
                last["content"] = content
            else:
                messages.append({"role": item.role, "content": content})
        last_type = item.type
    return with_images_after_results(messages), image_urls
