"""The bodies that the embedding, classification and scoring routes accept. docs/pooling.md describes each field."""

from typing import Annotated, Any, ClassVar, Literal, NamedTuple, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from endstop.api.conversation import Conversation, Message, Messages, Part, image_urls
from endstop.api.fields import Addressed, Body, CacheSalt, Items
from endstop.errors import RequestError
from endstop.validation import one_message

MAX_INPUTS = 2048
_SCORE_NAMES = {"queries": "text_1", "data_1": "text_1", "documents": "text_2", "data_2": "text_2"}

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
    first_param: str = ""  # of a pair; `param` holds the second


class PoolingBody(Addressed):
    route: ClassVar[str]
    task: ClassVar[str]  # of the models that serve it
    ignored = frozenset({"user"})
    unsupported: ClassVar = {"priority": [0]}

    add_special_tokens: bool | None = Field(None, description="On for text, and off for messages.")
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = Field(None, description="-1 is the model's limit.")
    cache_salt: CacheSalt | None = None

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
    return [Input(second.param, Pair(str(first.value), str(second.value)), {}, first.param) for first, second in pairs]


class _Parts(Body):
    input: Items[Part]


class EmbeddingRequest(PoolingBody):
    route, task = "/v1/embeddings", "embed"

    input: Inputs | None = Field(None, description="Or a list of content parts, which make one user message.")
    messages: Messages | None = Field(None, description="In place of input: one conversation, for the chat template.")
    add_generation_prompt: bool = False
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
        if all(isinstance(each, dict) and each.keys() == {"text"} for each in given):  # as Jina writes several texts
            return handler(data | {"input": [each["text"] for each in given]})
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
        if not any(part.text or part.image_url for message in conversation.messages for part in message.content):
            param = "input" if self._parts else "messages"
            raise RequestError(f"{param} is empty.", param)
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
    unsupported: ClassVar = PoolingBody.unsupported | {"encoding_format": ["float"]}

    text_1: Texts = Field(description="Also taken as queries or data_1.")
    text_2: Texts = Field(description="Also taken as documents or data_2.")

    @model_validator(mode="before")
    @classmethod
    def _rename(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "text_1" in data or "text_2" in data:
            return data
        return {_SCORE_NAMES.get(name, name): value for name, value in data.items()}

    def inputs(self) -> list[Input]:
        return _paired(_listed(self.text_1, "text_1"), _listed(self.text_2, "text_2"))


class Document(BaseModel):
    """Its other fields are not ranked, and come back as they were."""

    model_config = ConfigDict(extra="allow", strict=True)

    text: str


def _as_document(document: Any) -> Any:
    if not isinstance(document, str | dict):
        raise PydanticCustomError("union", "must be a string, or an object with a text")
    return {"text": document} if isinstance(document, str) else document


class RerankRequest(ScoringBody):
    route, task = "/v1/rerank", "rerank"
    unsupported: ClassVar = PoolingBody.unsupported | {"rank_fields": [["text"]], "max_chunks_per_doc": [1]}

    query: str
    documents: Items[Annotated[Document, BeforeValidator(_as_document, json_schema_input_type=str | Document)]]
    top_n: Annotated[int, Field(ge=0)] = Field(0, description="0 is all of them.")
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = Field(None, description="It also turns truncation on.")

    def inputs(self) -> list[Input]:
        return _paired(_listed(self.query, "query"), _listed([each.text for each in self.documents], "documents"))
