"""The content blocks of Anthropic's messages, and their lowering to chat messages."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, model_validator

from endstop.api.conversation import count_first, text_part, with_images_after_results
from endstop.api.fields import Body, Items
from endstop.api.tools import lower_call
from endstop.protocol.inputs import ChatMessage

_FIELDS_BY_TYPE = {
    "text": ("text",),
    "image": ("source",),
    "document": ("source",),
    "thinking": ("thinking",),
    "tool_use": ("id", "name", "input"),
    "tool_result": ("tool_use_id",),
}
_ROLES_BY_TYPE = {"thinking": "assistant", "tool_use": "assistant", "tool_result": "user"}


def _as_blocks(content: Any) -> Any:
    return [{"type": "text", "text": content}] if isinstance(content, str) else count_first(content)


def _text_of(content: Any) -> str:
    blocks = _as_blocks(content)
    if not (
        isinstance(blocks, list) and all(isinstance(it, dict) and isinstance(it.get("text"), str) for it in blocks)
    ):
        raise ValueError("its content must be a string or a list of text blocks")
    return "\n".join(block["text"] for block in blocks)


class Source(Body):
    type: Literal["base64", "url", "text"]
    media_type: str = "image/png"
    data: str | None = None
    url: str | None = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        self._require("url" if self.type == "url" else "data")
        return self


class Part(Body):
    """A block that the model reads as text or as an image."""

    ignored = frozenset({"cache_control", "citations", "signature", "caller", "parsed_output"})

    type: Literal["text", "image", "document"]
    text: str | None = None
    source: Source | None = None
    title: str | None = None
    context: str | None = None

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        """The other blocks that hold only text are read as that text."""
        kind, source = data.get("type"), data.get("source")
        if kind == "tool_reference":
            return {"type": "text", "text": data.get("tool_name")}
        if kind == "search_result":
            text_source = {"type": "text", "data": _text_of(data.get("content"))}
            return {"type": "document", "title": data.get("title"), "context": source, "source": text_source}
        if isinstance(source, dict) and source.get("type") == "content":
            return data | {"source": {"type": "text", "data": _text_of(source.get("content"))}}
        return data

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        self._require(*_FIELDS_BY_TYPE[self.type])
        if self.source and (self.type == "document") != (self.source.type == "text"):
            raise ValueError('a document\'s source must have the type "text", and an image\'s "base64" or "url"')
        return self

    def lower(self, param: str, image_urls: dict[str, str]) -> dict[str, Any]:
        """Returns the chat message's part. An image's URL is added to `image_urls`."""
        if not (source := self.source):
            return text_part(self.text)
        if self.type == "document":
            return text_part("\n".join(filter(None, (self.title, self.context, source.data))))
        image_urls[f"{param}.source"] = source.url or f"data:{source.media_type};base64,{source.data}"
        return {"type": "image"}


Parts = Annotated[Items[Part], BeforeValidator(_as_blocks, json_schema_input_type=str | list[Part])]


class Block(Part):
    type: Literal["text", "image", "document", "thinking", "tool_use", "tool_result"]  # type: ignore[assignment]
    thinking: str | None = None
    id: str | None = None
    name: str | None = None
    input: dict[str, Any] | None = None
    tool_use_id: str | None = None
    content: Parts = []
    is_error: bool = False

    @model_validator(mode="wrap")
    @classmethod
    def _skip_hosted(cls, data: Any, handler: Any) -> Any:
        """Only Anthropic's own servers can read hidden thinking, or what their own tools did."""
        kind = data.get("type") if isinstance(data, dict) else None
        if isinstance(kind, str) and kind.endswith(("redacted_thinking", "_tool_use", "_tool_result")):
            return cls.model_construct(type=kind)
        return handler(data)

    def left_out(self) -> Iterator[str]:
        return super().left_out() if self.type in _FIELDS_BY_TYPE else iter([f"type={self.type}"])

    def lower_result(self, param: str, image_urls: dict[str, str]) -> ChatMessage:
        parts = lower_parts(self.content, f"{param}.content", image_urls)
        content = [text_part("Error:"), *parts] if self.is_error else parts
        return {"role": "tool", "tool_call_id": self.tool_use_id, "content": content}


class Turn(Body):
    unsupported: ClassVar = {"tool_calls": [[]]}

    role: Literal["user", "assistant", "system"]
    content: Annotated[Items[Block], BeforeValidator(_as_blocks, json_schema_input_type=str | list[Block])]

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        for block in self.content:
            if (role := _ROLES_BY_TYPE.get(block.type, self.role)) != self.role:
                raise ValueError(f"a {block.type} block belongs in a message with the role {role}")
        return self


def lower_parts(parts: Sequence[Part], param: str, image_urls: dict[str, str]) -> list[dict[str, Any]]:
    return [part.lower(f"{param}[{index}]", image_urls) for index, part in enumerate(parts)]


def lower_turns(turns: Sequence[Turn], image_urls: dict[str, str]) -> list[ChatMessage]:
    """Returns the chat messages. Each tool's result is one of its own, before whatever else the user says."""
    messages: list[ChatMessage] = []
    for index, turn in enumerate(turns):
        blocks = {f"messages[{index}].content[{place}]": block for place, block in enumerate(turn.content)}
        results = [it.lower_result(param, image_urls) for param, it in blocks.items() if it.type == "tool_result"]
        parts = [
            it.lower(param, image_urls) for param, it in blocks.items() if it.type in ("text", "image", "document")
        ]
        message: ChatMessage = {"role": turn.role, "content": parts}
        if thought := "\n".join(it.thinking for it in turn.content if it.thinking):
            message["reasoning_content"] = thought
        calls = [lower_call(it.id or "", it.name or "", it.input or {}) for it in turn.content if it.type == "tool_use"]
        if calls:
            message["tool_calls"] = calls
        messages += results
        if parts or not results:
            messages.append(message)
    return with_images_after_results(messages)
