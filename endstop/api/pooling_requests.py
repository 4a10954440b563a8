"""The bodies that the embedding, classification and scoring routes accept. docs/pooling.md describes each field."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, model_validator

from endstop.api.conversation import Conversation, Message, Messages, Part, image_urls
from endstop.api.fields import Addressed, Body, Items
from endstop.errors import RequestError
from endstop.validation import one_message

MAX_INPUTS = 2048

Texts = Annotated[str | Items[str], one_message("must be a string or a list of strings")]
Inputs = Annotated[
    str | Items[int] | Items[str] | Items[Items[int]], one_message("must be a string, token ids, or a list of either")
]


class Pair(NamedTuple):
    first: str
    second: str


class Input(NamedTuple):
    param: str
    value: str | list[int] | Pair | Conversation
    image_urls: dict[str, str] = {}


class PoolingBody(Addressed):
    route: ClassVar[str]
    task: ClassVar[str]  # of the models that serve it
    ignored = frozenset({"user"})

    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = Field(None, description="-1 is the model's limit.")

    def inputs(self) -> list[Input]:
        raise NotImplementedError


def _listed(value: Any, param: str) -> list[Input]:
    """One input, or each of a list's. None may be empty."""
    is_batch = isinstance(value, list) and bool(value) and not isinstance(value[0], int)
    if is_batch and len(value) > MAX_INPUTS:
        raise RequestError(f"{param} has {len(value)} items, but the limit is {MAX_INPUTS}.", param, "too_many_inputs")
    inputs = [Input(f"{param}[{i}]", each) for i, each in enumerate(value)] if is_batch else [Input(param, value)]
    if empty := next((each.param for each in inputs if not each.value), None):
        raise RequestError(f"{empty} is empty.", empty)
    return inputs


def _paired(firsts: list[Input], seconds: list[Input]) -> list[Input]:
    if len(firsts) not in (1, len(seconds)):
        message = (
            f"text_1 has {len(firsts)} texts and text_2 has {len(seconds)}. Give text_1 one, or as many as text_2."
        )
        raise RequestError(message, "text_1")
    pairs = zip(firsts * (len(seconds) // len(firsts)), seconds, strict=True)
    return [Input(second.param, Pair(str(first.value), str(second.value))) for first, second in pairs]


class _Parts(Body):
    input: Items[Part]


class EmbeddingRequest(PoolingBody):
    route, task = "/v1/embeddings", "embed"

    input: Inputs | None = Field(None, description="Or a list of content parts, which make one user message.")
    messages: Messages | None = Field(None, description="In place of input: one conversation, for the chat template.")
    add_generation_prompt: bool = False
    add_special_tokens: bool | None = Field(None, description="On for text, and off for messages.")
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    _parts: list[Part] | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _take_parts(cls, data: Any, handler: Any) -> Any:
        """Kept out of the union, so that an error names the part."""
        given = data.get("input") if isinstance(data, dict) else None
        if not (isinstance(given, list) and given and isinstance(given[0], dict)):
            return handler(data)
        parts, body = _Parts.model_validate({"input": given}).input, handler(data | {"input": ""})
        body._parts = parts
        return body

    @model_validator(mode="after")
    def _check_source(self) -> Self:
        if (self.input is None) == (self.messages is None):
            raise RequestError(
                "Give input or messages, and not both." if self.messages else "input is required.", "input"
            )
        return self

    def inputs(self) -> list[Input]:
        if not (self._parts or self.messages):
            return _listed(self.input, "input")
        conversation = Conversation.model_construct(
            messages=self.messages or [Message.model_construct(role="user", content=self._parts)],
            add_generation_prompt=self.add_generation_prompt,
            add_special_tokens=bool(self.add_special_tokens),
        )
        if self._parts:
            return [Input("input", conversation, image_urls(self._parts, "input"))]
        return [Input("messages", conversation, conversation.image_urls)]


class ScoringBody(PoolingBody):
    use_activation: bool = Field(True, description="false gives the logits.")


class ClassifyRequest(ScoringBody):
    route, task = "/v1/classify", "classify"

    input: Inputs

    def inputs(self) -> list[Input]:
        return _listed(self.input, "input")


class ScoreRequest(ScoringBody):
    route, task = "/v1/score", "rerank"
    unsupported: ClassVar = {"encoding_format": ["float"]}

    text_1: Texts
    text_2: Texts

    def inputs(self) -> list[Input]:
        return _paired(_listed(self.text_1, "text_1"), _listed(self.text_2, "text_2"))


class Document(Body):
    text: str


def _as_document(document: Any) -> Any:
    return {"text": document} if isinstance(document, str) else document


class RerankRequest(ScoringBody):
    route, task = "/v1/rerank", "rerank"

    query: str
    documents: Items[Annotated[Document, BeforeValidator(_as_document, json_schema_input_type=str | Document)]]
    top_n: Annotated[int, Field(ge=0)] = Field(0, description="0 is all of them.")
    return_documents: bool = True

    def inputs(self) -> list[Input]:
        return _paired(_listed(self.query, "query"), _listed([each.text for each in self.documents], "documents"))
