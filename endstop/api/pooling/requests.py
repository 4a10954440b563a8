"""The bodies that the embedding, classification and scoring routes accept. docs/pooling.md describes each field."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from endstop.api.chat.messages import ContentPart, Message, Messages, image_urls, image_urls_of
from endstop.api.fields import Body, CacheSalt, Items, ModelName
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import Conversation, PoolingInput, PoolingItem, Task, TextPair
from endstop.protocol.validation import one_message

MAX_INPUTS = 2048
_SCORE_NAMES = {"queries": "text_1", "data_1": "text_1", "documents": "text_2", "data_2": "text_2"}

Texts = Annotated[str | Items[str], one_message("must be a string or a list of strings")]
Inputs = Annotated[
    str | Items[int] | Items[str] | Items[Items[int]], one_message("must be a string, token ids, or a list of either")
]


class PoolingFields(Body):
    """The base of each pooling route's body."""

    ignored = frozenset({"user"})
    unsupported: ClassVar = {"priority": [0]}

    model: ModelName = None
    add_special_tokens: bool | None = Field(None, description="On for text, and off for messages.")
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = Field(None, description="-1 is the model's limit.")
    cache_salt: CacheSalt | None = None

    @abstractmethod
    def lower(self) -> PoolingInput:
        """Returns the request in neutral terms."""

    def _pooling_input(self, task: Task, items: list[PoolingItem], **others: Any) -> PoolingInput:
        return PoolingInput(
            model=self.model,
            task=task,
            items=items,
            add_special_tokens=self.add_special_tokens,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            cache_salt=self.cache_salt,
            **others,
        )


def _listed(value: Any, param: str) -> list[PoolingItem]:
    """Returns the items of a field that holds one input or a list of them. It refuses an empty one."""
    is_batch = isinstance(value, list) and bool(value) and not isinstance(value[0], int)
    if is_batch and len(value) > MAX_INPUTS:
        raise RequestError(f"{param} has {len(value)} items, but the limit is {MAX_INPUTS}.", param, "too_many_inputs")
    items = [PoolingItem(param, value)]
    if is_batch:
        items = [PoolingItem(f"{param}[{index}]", each) for index, each in enumerate(value)]
    if empty := next((each.param for each in items if not each.value), None):
        raise RequestError(f"{empty} is empty.", empty)
    return items


def _paired(firsts: list[PoolingItem], seconds: list[PoolingItem]) -> list[PoolingItem]:
    if len(firsts) not in (1, len(seconds)):
        message = (
            f"text_1 has {len(firsts)} texts and text_2 has {len(seconds)}. Give text_1 one, or as many as text_2."
        )
        raise RequestError(message, "text_1")
    return [
        PoolingItem(second.param, TextPair(str(first.value), str(second.value)), first.param)
        for first, second in zip(firsts * (len(seconds) // len(firsts)), seconds, strict=True)
    ]


class _Parts(Body):
    input: Items[ContentPart]


class EmbeddingRequest(PoolingFields):
    input: Inputs | None = Field(None, description="Or a list of content parts, which make one user message.")
    messages: Messages | None = Field(None, description="In place of input: one conversation, for the chat template.")
    add_generation_prompt: bool = False
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    _parts: list[ContentPart] | None = None

    @model_validator(mode="wrap")
    @classmethod
    def _take_parts(cls, data: Any, handler: Any) -> Any:
        """Validates an `input` of content parts apart from the other spellings, so that an error names the part."""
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

    def lower(self) -> PoolingInput:
        items = [self._conversation_item()] if self._parts or self.messages else _listed(self.input, "input")
        return self._pooling_input("embed", items, dimensions=self.dimensions)

    def _conversation_item(self) -> PoolingItem:
        param = "input" if self._parts else "messages"
        messages = self.messages or [Message.model_construct(role="user", content=self._parts)]
        if not any(part.text or part.image_url for message in messages for part in message.content):
            raise RequestError(f"{param} is empty.", param)
        conversation = Conversation(
            messages=[message.lower() for message in messages],
            image_urls=image_urls(self._parts, param) if self._parts else image_urls_of(messages),
            add_generation_prompt=self.add_generation_prompt,
            param=param,
        )
        return PoolingItem(param, conversation)


class ScoringFields(PoolingFields):
    use_activation: bool = Field(True, description="false gives the logits.")


class ClassifyRequest(ScoringFields):
    input: Inputs

    def lower(self) -> PoolingInput:
        return self._pooling_input("classify", _listed(self.input, "input"))


class ScoreRequest(ScoringFields):
    unsupported: ClassVar = PoolingFields.unsupported | {"encoding_format": ["float"]}

    text_1: Texts = Field(description="Also taken as queries or data_1.")
    text_2: Texts = Field(description="Also taken as documents or data_2.")

    @model_validator(mode="before")
    @classmethod
    def _rename(cls, data: Any) -> Any:
        if not isinstance(data, dict) or "text_1" in data or "text_2" in data:
            return data
        return {_SCORE_NAMES.get(name, name): value for name, value in data.items()}

    def lower(self) -> PoolingInput:
        return self._pooling_input("rerank", _paired(_listed(self.text_1, "text_1"), _listed(self.text_2, "text_2")))


class RerankDocument(BaseModel):
    """A text to rank. Any other fields are not read, and come back as they were."""

    model_config = ConfigDict(extra="allow", strict=True)

    text: str


def _as_document(document: Any) -> Any:
    if not isinstance(document, str | dict):
        raise PydanticCustomError("union", "must be a string, or an object with a text")
    return {"text": document} if isinstance(document, str) else document


class RerankRequest(ScoringFields):
    unsupported: ClassVar = PoolingFields.unsupported | {"rank_fields": [["text"]], "max_chunks_per_doc": [1]}

    query: str
    documents: Items[
        Annotated[RerankDocument, BeforeValidator(_as_document, json_schema_input_type=str | RerankDocument)]
    ]
    top_n: Annotated[int, Field(ge=0)] = Field(0, description="0 is all of them.")
    return_documents: bool = True
    max_tokens_per_doc: Annotated[int, Field(ge=1)] | None = Field(None, description="It also turns truncation on.")

    def lower(self) -> PoolingInput:
        pairs = _paired(_listed(self.query, "query"), _listed([each.text for each in self.documents], "documents"))
        return self._pooling_input("rerank", pairs, max_second_tokens=self.max_tokens_per_doc)
