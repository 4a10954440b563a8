"""Messages, as chat spells them."""

from collections.abc import Sequence
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator
from pydantic_core import PydanticCustomError

from endstop.api.chat.tools import CalledFunction, PastCall
from endstop.api.conversation import MAX_MESSAGES, count_first, text_part, with_images_after_results
from endstop.api.fields import Body, Items, renamed
from endstop.api.tools import lower_call
from endstop.protocol.inputs import ChatMessage


class ImageUrl(Body):
    ignored = frozenset({"detail"})  # a hint: the model's processor sets the resolution

    url: str


class ContentPart(Body):
    ignored = frozenset({"cache_control"})

    type: Literal["text", "image_url"]
    text: str | None = None
    image_url: Annotated[ImageUrl | None, BeforeValidator(lambda it: {"url": it} if isinstance(it, str) else it)] = None

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        return renamed(data | {"type": "text"}, {"refusal": "text"}) if data.get("type") == "refusal" else data

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if self.model_fields_set - {"unknown_fields"} != {"type", self.type}:
            raise ValueError(f"a part of type {self.type} must have the field {self.type}, and no other")
        return self


def image_urls(parts: Sequence[ContentPart], param: str) -> dict[str, str]:
    """Returns the URL of each image among the parts in the field `param`, by the field that holds it."""
    return {f"{param}[{index}].image_url": part.image_url.url for index, part in enumerate(parts) if part.image_url}


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise PydanticCustomError("union", "must be a string or a list of parts")
    return content if content and isinstance(content, list) else [{"type": "text", "text": content or ""}]


def _with_thinking_parts_moved(message: dict[str, Any]) -> dict[str, Any]:
    """Clients that also speak Anthropic's API send thinking back as a part of the content."""
    thoughts, others = [], []
    for part in message["content"]:
        if isinstance(part, dict) and part.get("type") == "thinking" and isinstance(part.get("thinking"), str):
            thoughts.append(part["thinking"])
        else:
            others.append(part)
    return message | {"content": others, "thinking": "\n".join(thoughts)} if thoughts else message


class Message(Body):
    ignored = frozenset({"annotations", "parsed"})  # a reply's message may be sent back as it came
    unsupported: ClassVar = {"audio": [], "images": [[]], "prefix": [False], "partial": [False]}

    role: Literal["system", "developer", "user", "assistant", "tool", "function"]
    content: Annotated[
        Items[ContentPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[ContentPart])
    ] = []
    name: str | None = None
    reasoning_content: str | None = None
    tool_calls: Items[PastCall] = []
    tool_call_id: str | None = None
    function_call: CalledFunction | None = None

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        if data.get("role") == "tool" and data.get("content", "") is None:  # the tool returned nothing
            data = data | {"content": ""}
        if data.get("role") == "assistant" and isinstance(data.get("content"), list):
            data = _with_thinking_parts_moved(data)
        # Servers have three names for a message's thinking, and a client may send it under several.
        names = [name for name in ("reasoning_content", "reasoning", "thinking") if isinstance(data.get(name), str)]
        if not names:
            return data
        return data | dict.fromkeys(names) | {"reasoning_content": next(filter(None, map(data.get, names)), None)}

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if (self.tool_calls or self.function_call) and self.role != "assistant":
            raise ValueError("only an assistant's message can have tool_calls")
        if not self.content and self.role not in ("assistant", "function"):
            raise PydanticCustomError("missing_field", "content")
        return self

    def lower(self) -> ChatMessage:
        parts = [{"type": "image"} if it.text is None else text_part(it.text) for it in self.content]
        extras = {name: getattr(self, name) for name in ("name", "reasoning_content", "tool_call_id")}
        extras["tool_calls"] = [call.lower() for call in self.tool_calls]
        return {"role": self.role, "content": parts} | {name: value for name, value in extras.items() if value}


Messages = Annotated[Items[Message], Field(min_length=1, max_length=MAX_MESSAGES), BeforeValidator(count_first)]


def lower_messages(messages: Sequence[Message]) -> list[ChatMessage]:
    """Returns the messages as chat templates take them. A legacy call and its result get an id that pairs them."""
    lowered, call_id = [], "call_0"
    for index, message in enumerate(messages):
        fields = message.lower()
        if (call := message.function_call) and not message.tool_calls:
            call_id = f"call_{index}"
            fields["tool_calls"] = [lower_call(call_id, call.name, call.arguments)]
        if message.role == "function":
            fields |= {"role": "tool", "tool_call_id": call_id}
        lowered.append(fields)
    return with_images_after_results(lowered)


def image_urls_of(messages: Sequence[Message]) -> dict[str, str]:
    """Returns the URL of each image in the messages, by the field that holds it."""
    found = (image_urls(each.content, f"messages[{index}].content") for index, each in enumerate(messages))
    return {param: url for urls in found for param, url in urls.items()}
