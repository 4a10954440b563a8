"""Messages, and the fields that turn them into a prompt."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError

from endstop.api.fields import Addressed, Body, Items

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
    unsupported: ClassVar = {"tool_calls": [[]]}

    role: Literal["system", "developer", "user", "assistant"]
    content: Annotated[Items[Part], BeforeValidator(_as_parts, json_schema_input_type=str | list[Part])]
    name: str | None = None

    def for_template(self, keeps_parts: bool) -> dict[str, Any]:
        """A vision-language model's template takes a list of parts, and any other a string."""
        parts = [
            {"type": "image"} if part.text is None else {"type": "text", "text": part.text} for part in self.content
        ]
        content = parts if keeps_parts else "\n".join(part.text or "" for part in self.content)
        return {"role": self.role, "content": content} | ({"name": self.name} if self.name else {})


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES)]


class Conversation(Addressed):
    unsupported: ClassVar = {"tools": [[]]}

    messages: Messages
    add_generation_prompt: bool | None = Field(None, description="On, unless continue_final_message is.")
    continue_final_message: bool = False
    add_special_tokens: bool = False
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def image_urls(self) -> dict[str, str]:
        found = (image_urls(each.content, f"messages[{index}].content") for index, each in enumerate(self.messages))
        return {param: url for urls in found for param, url in urls.items()}
