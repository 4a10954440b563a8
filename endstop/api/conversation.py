"""Messages, and the fields that turn them into a prompt."""

from collections.abc import Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError, PydanticKnownError

from endstop.api.fields import Addressed, Body, Items
from endstop.api.tools import PastCall, ToolFields

MAX_MESSAGES = 16384


class ImageUrl(Body):
    ignored = frozenset({"detail"})  # a hint: the model's processor sets the resolution

    url: str


class Part(Body):
    ignored = frozenset({"cache_control"})

    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(lambda it: {"url": it} if isinstance(it, str) else it)] = None

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.model_fields_set != {"type", self.type}:
            raise ValueError(f"a part of type {self.type} must have the field {self.type}, and no other")
        return self


def image_urls(parts: Sequence[Part], param: str) -> dict[str, str]:
    """By the field that holds each."""
    return {f"{param}[{index}].image_url": part.image_url.url for index, part in enumerate(parts) if part.image_url}


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise PydanticCustomError("union", "must be a string or a list of parts")
    return content if content and isinstance(content, list) else [{"type": "text", "text": content or ""}]


class Message(Body):
    ignored = frozenset({"annotations", "parsed"})  # a reply's message may be sent back as it came

    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Annotated[Items[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastCall] = []
    tool_call_id: str | None = None

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.tool_calls and self.role != "assistant":
            raise ValueError("only an assistant's message can have tool_calls")
        if self.role == "tool" and any(part.image_url for part in self.content):
            raise ValueError("a tool's result must be text. Send the image in a user's message")
        if not self.content and self.role != "assistant":
            raise PydanticCustomError("missing_field", "content")
        return self

    def for_template(self, keeps_parts: bool) -> dict[str, Any]:
        """A vision-language model's template takes a list of parts, and any other a string."""
        parts = [
            {"type": "image"} if part.text is None else {"type": "text", "text": part.text} for part in self.content
        ]
        content = parts if keeps_parts else "\n".join(part.text or "" for part in self.content)
        extras = {name: getattr(self, name) for name in ("name", "reasoning_content", "tool_call_id")}
        extras["tool_calls"] = [call.for_template() for call in self.tool_calls]
        return {"role": self.role, "content": content} | {name: value for name, value in extras.items() if value}


def count_first(messages: Any) -> Any:
    """Pydantic would validate as many as are allowed before it refused the rest."""
    if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
        counts = {"field_type": "List", "max_length": MAX_MESSAGES, "actual_length": len(messages)}
        raise PydanticKnownError("too_long", counts)
    return messages


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(count_first)]


class Conversation(Addressed, ToolFields):
    messages: Messages
    add_generation_prompt: bool | None = Field(None, description="On, unless continue_final_message is.")
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}
    reasoning_effort: Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"] | None = None

    @property
    def template_variables(self) -> dict[str, Any]:
        effort = {"reasoning_effort": self.reasoning_effort, "enable_thinking": self.reasoning_effort != "none"}
        return (effort if self.reasoning_effort else {}) | self.chat_template_kwargs

    @property
    def image_urls(self) -> dict[str, str]:
        found = (image_urls(each.content, f"messages[{index}].content") for index, each in enumerate(self.messages))
        return {param: url for urls in found for param, url in urls.items()}
