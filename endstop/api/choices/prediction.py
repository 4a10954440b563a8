"""The `prediction` field: text that the client expects most of the reply to repeat."""

from typing import Annotated, Any, Literal

from pydantic import BeforeValidator
from pydantic_core import PydanticCustomError

from endstop.api.fields import Body, Items


class PredictionPart(Body):
    type: Literal["text"]
    text: str


def _as_parts(content: Any) -> Any:
    if not isinstance(content, str | list):
        raise PydanticCustomError("union", "must be a string or a list of text parts")
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


class Prediction(Body):
    type: Literal["content"]
    content: Annotated[
        Items[PredictionPart], BeforeValidator(_as_parts, json_schema_input_type=str | list[PredictionPart])
    ]

    def lower(self) -> str:
        return "".join(part.text for part in self.content)
