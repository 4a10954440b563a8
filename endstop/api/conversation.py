"""What the dialects that take messages share, as they lower them to a `Conversation`."""

from collections.abc import Iterable
from typing import Any

from pydantic_core import PydanticKnownError

from endstop.protocol.inputs import ChatMessage

MAX_MESSAGES = 16384


def count_first(messages: Any) -> Any:
    """Refuses too long a list at once. Pydantic would first validate as many messages as are allowed."""
    if isinstance(messages, list) and len(messages) > MAX_MESSAGES:
        counts = {"field_type": "List", "max_length": MAX_MESSAGES, "actual_length": len(messages)}
        raise PydanticKnownError("too_long", counts)
    return messages


def text_part(text: str | None) -> dict[str, Any]:
    return {"type": "text", "text": text or ""}


def with_images_after_results(messages: Iterable[ChatMessage]) -> list[ChatMessage]:
    """Moves the images in tools' results to a user's message after them. No chat template takes one in a result."""
    moved: list[ChatMessage] = []
    images: list[dict[str, Any]] = []
    for message in messages:
        if message["role"] == "tool":
            images += (part for part in message["content"] if part["type"] == "image")
            texts = [part for part in message["content"] if part["type"] == "text"]
            message = message | {"content": texts or [text_part("")]}
        elif images and message["role"] == "user":
            message, images = message | {"content": images + message["content"]}, []
        elif images:
            moved.append({"role": "user", "content": images})
            images = []
        moved.append(message)
    return [*moved, {"role": "user", "content": images}] if images else moved
