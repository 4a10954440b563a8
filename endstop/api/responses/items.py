"""The items of a request's `input`, and the chat messages that they come to."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator
from pydantic_core import PydanticCustomError

from endstop.api.fields import Body, Items
from endstop.errors import RequestError

_FIELDS_BY_TYPE = {
    "message": ("role", "content"),
    "function_call": ("call_id", "name", "arguments"),
    "function_call_output": ("call_id", "output"),
    "reasoning": (),
}


def needs_state(param: str, remedy: str = "Send the whole conversation in input.") -> RequestError:
    message = f"{param} needs stored state, but this server stores nothing. {remedy}"
    return RequestError(message, param, "unsupported_parameter")


class InputPart(Body):
    ignored = frozenset({"annotations", "logprobs", "parsed", "detail", "prompt_cache_breakpoint"})

    type: Literal["input_text", "output_text", "reasoning_text", "text", "input_image"]
    text: str | None = None
    image_url: str | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_stateless(cls, data: Any) -> Any:
        if isinstance(data, dict) and data.get("file_id") is not None:
            raise needs_state("file_id", "Send the image as a data URL in image_url.")
        return data

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if getattr(self, name := "image_url" if self.type == "input_image" else "text") is None:
            raise PydanticCustomError("missing_field", name)
        return self

    def for_chat(self) -> dict[str, Any]:
        if self.type == "input_image":
            return {"type": "image_url", "image_url": self.image_url}
        return {"type": "text", "text": self.text}


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[Items[InputPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[InputPart])]


class InputItem(Body):
    """An earlier reply's output may be sent back as it came."""

    ignored = frozenset({"id", "status", "phase", "summary", "encrypted_content", "parsed_arguments"})

    type: Literal["message", "function_call", "function_call_output", "reasoning"] = "message"
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Parts | None = None
    call_id: str | None = None
    name: str | None = None
    arguments: str | None = None
    output: Parts | None = None

    @model_validator(mode="before")
    @classmethod
    def _check_stateless(cls, data: Any) -> Any:
        if isinstance(data, dict) and (data.get("type") == "item_reference" or data.keys() == {"id"}):
            raise needs_state("item_reference")
        return data

    @model_validator(mode="after")
    def _check_type(self) -> Self:
        if missing := next((name for name in _FIELDS_BY_TYPE[self.type] if getattr(self, name) is None), None):
            raise PydanticCustomError("missing_field", missing)
        return self


def as_messages(items: list[InputItem]) -> list[tuple[int, dict[str, Any]]]:
    """Each with the index of its first item. An assistant's reasoning, text and calls make one message."""
    messages: list[tuple[int, dict[str, Any]]] = []
    for index, item in enumerate(items):
        parts = [part.for_chat() for part in item.content or item.output or ()]
        last = messages[-1][1] if messages else {}
        if item.type == "function_call_output":
            messages.append((index, {"role": "tool", "tool_call_id": item.call_id, "content": parts}))
        elif item.type == "reasoning":
            thought = "\n".join(part.text or "" for part in item.content or ())
            messages.append((index, {"role": "assistant", "reasoning_content": thought}))
        elif item.type == "function_call":
            if last.get("role") != "assistant":
                messages.append((index, last := {"role": "assistant"}))
            call = {"id": item.call_id, "function": {"name": item.name, "arguments": item.arguments}}
            last.setdefault("tool_calls", []).append(call)
        elif item.role == "assistant" and last.keys() == {"role", "reasoning_content"}:
            last["content"] = parts
        else:
            messages.append((index, {"role": item.role, "content": parts}))
    return messages
