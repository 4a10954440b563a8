"""The items of a request's `input`, and their lowering to messages."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, model_validator
from pydantic_core import PydanticCustomError

from endstop.api.conversation import NO_IMAGE_IN_RESULT, lower_call
from endstop.api.fields import Body, Items
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import ChatMessage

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

    def lower(self) -> dict[str, Any]:
        return {"type": "image"} if self.type == "input_image" else {"type": "text", "text": self.text}


def _as_parts(content: Any) -> Any:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content


Parts = Annotated[Items[InputPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[InputPart])]


class InputItem(Body):
    """A message, a call, its result, or reasoning. An earlier reply's output may be sent back as it came."""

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


def lower_items(items: list[InputItem]) -> tuple[list[ChatMessage], dict[str, str]]:
    """Returns the messages, and each image's URL by its field. An assistant's reasoning, text and calls are joined."""
    messages: list[ChatMessage] = []
    image_urls: dict[str, str] = {}
    for index, item in enumerate(items):
        last = messages[-1] if messages else {}
        if item.type == "reasoning":
            thought = "\n".join(part.text or "" for part in item.content or ())
            messages.append({"role": "assistant", "content": []} | ({"reasoning_content": thought} if thought else {}))
        elif item.type == "function_call":
            if last.get("role") != "assistant":
                messages.append(last := {"role": "assistant", "content": []})
            call = lower_call(item.call_id or "", item.name or "", item.arguments or "")
            last.setdefault("tool_calls", []).append(call)
        elif item.type == "function_call_output":
            if any(part.type == "input_image" for part in item.output or ()):
                raise RequestError(f"input[{index}]: {NO_IMAGE_IN_RESULT}.", f"input[{index}]")
            messages.append({"role": "tool", "content": _lower_parts(item.output), "tool_call_id": item.call_id})
        else:
            for place, part in enumerate(item.content or ()):
                if part.type == "input_image":
                    image_urls[f"input[{index}].content[{place}].image_url"] = part.image_url or ""
            if item.role == "assistant" and index > 0 and items[index - 1].type == "reasoning":
                last["content"] = _lower_parts(item.content)
            else:
                messages.append({"role": item.role, "content": _lower_parts(item.content)})
    return messages, image_urls


def _lower_parts(parts: list[InputPart] | None) -> list[dict[str, Any]]:
    return [part.lower() for part in parts] if parts else [{"type": "text", "text": ""}]
