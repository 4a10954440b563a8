"""The bodies that the embedding, classification and scoring routes accept. docs/pooling.md describes them."""

from abc import abstractmethod
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import PydanticCustomError

from endstop.api.chat.messages import ContentPart, Message, Messages, image_urls, image_urls_of, lower_messages
from endstop.api.fields import Body, CacheSalt, Items, ModelName, Priority, renamed
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import Conversation, PoolingInput, PoolingItem, Task, TextPair
from endstop.protocol.messages import Share
from endstop.protocol.validation import one_message, quote

MAX_INPUTS = 2048
_COHERE_CUTS: dict[str, dict[str, Any]] = {
    "NONE": {"truncate": False},
    **{key: {"truncate": True, "truncation_side": "left"} for key in ("START", "LEFT")},
    **{key: {"truncate": True, "truncation_side": "right"} for key in ("END", "RIGHT")},
}
_QUERY_TYPES = ("query", "search_query")
_DOCUMENT_TYPES = ("document", "search_document", "passage")

Texts = Annotated[str | Items[str], one_message("must be a string or a list of strings")]
Inputs = Annotated[
    str | Items[int] | Items[str] | Items[Items[int]], one_message("must be a string, token ids, or a list of either")
]


def _in_lower_case(value: Any) -> Any:
    return value.lower() if isinstance(value, str) else value


class PoolingFields(Body):
    """The base of each pooling route's body."""

    ignored = frozenset({"user"})
    unsupported: ClassVar = {"instruction": [""], "chat_template": [], "mm_processor_kwargs": [{}]}
    # The names that the clients of vLLM, TEI, Cohere and Voyage have for our fields.
    other_names: ClassVar = {
        "truncate": "truncate_inputs",
        "truncation": "truncate_inputs",
        "truncation_direction": "truncation_side",
    }

    model: ModelName = None
    add_special_tokens: bool | None = Field(None, description="On for text, and off for messages.")
    truncate_prompt_tokens: Annotated[int, Field(ge=-1)] | None = Field(None, description="-1 is the model's limit.")
    truncate_inputs: bool | None = Field(None, description="false refuses an input that is too long.")
    truncation_side: Annotated[Literal["left", "right"] | None, BeforeValidator(_in_lower_case)] = None
    cache_salt: CacheSalt | None = None
    priority: Priority = 0

    @classmethod
    def _respelt(cls, data: dict[str, Any]) -> dict[str, Any]:
        if isinstance(cut := data.get("truncate"), str):
            if cut.upper() not in _COHERE_CUTS:
                raise ValueError(f"truncate is {quote(cut)}, but must be true, false, NONE, START or END")
            data = data | _COHERE_CUTS[cut.upper()]
        if isinstance(data.get("raw_scores"), bool):
            data = data | {"raw_scores": not data["raw_scores"]}
        return renamed(data, cls.other_names)

    @abstractmethod
    def lower(self) -> PoolingInput:
        """Returns the request in neutral terms."""

    def _pooling_input(self, task: Task, items: list[PoolingItem], **others: Any) -> PoolingInput:
        return PoolingInput(
            model=self.model,
            task=task,
            items=items,
            add_special_tokens=self.add_special_tokens,
            truncates=self.truncate_inputs,
            truncation_side=self.truncation_side,
            truncate_prompt_tokens=self.truncate_prompt_tokens,
            cache_salt=self.cache_salt,
            share=Share(priority=self.priority),
            **others,
        )


def _listed(value: Any, param: str, may_be_blank: bool = False) -> list[PoolingItem]:
    """Returns the items of a field that holds one input or a list of them. Only a document `may_be_blank`."""
    is_batch = isinstance(value, list) and bool(value) and not isinstance(value[0], int)
    if is_batch and len(value) > MAX_INPUTS:
        raise RequestError(f"{param} has {len(value)} items, but the limit is {MAX_INPUTS}.", param, "too_many_inputs")
    items = [PoolingItem(param, value)]
    if is_batch:
        items = [PoolingItem(f"{param}[{index}]", each) for index, each in enumerate(value)]
    if empty := next(
        (each.param for each in items if not each.value and not (may_be_blank and each.value == "")), None
    ):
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
    unsupported: ClassVar = PoolingFields.unsupported | {
        "embed_dtype": ["float32"],
        "endianness": ["native", "little"],
        "output_dtype": ["float"],
        "embedding_types": [["float"]],
    }
    other_names: ClassVar = PoolingFields.other_names | {
        "inputs": "input",
        "texts": "input",
        "output_dimension": "dimensions",
        **dict.fromkeys(("use_activation", "activation", "normalized"), "normalize"),
    }

    input: Inputs | None = Field(None, description="Or a list of content parts, which make one user message.")
    messages: Messages | None = Field(None, description="In place of input: one conversation, for the chat template.")
    add_generation_prompt: bool = False
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Field(ge=1)] | None = None
    normalize: bool | None = Field(None, description="By default, as the checkpoint says.")
    input_type: str | None = Field(None, description="query or document: the checkpoint's prompt for it, if any.")
    prompt_name: str | None = Field(None, description="One of the checkpoint's prompts.")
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
        name = self.prompt_name or self.input_type
        synonyms = next((each for each in (_QUERY_TYPES, _DOCUMENT_TYPES) if self.input_type in each), ())
        return self._pooling_input(
            "embed",
            items,
            dimensions=self.dimensions,
            prompt_names=[name, *synonyms] if name else [],
            needs_prompt=bool(self.prompt_name),
        )

    def _conversation_item(self) -> PoolingItem:
        param = "input" if self._parts else "messages"
        messages = self.messages or [Message.model_construct(role="user", content=self._parts)]
        if not any(part.text or part.image_url for message in messages for part in message.content):
            raise RequestError(f"{param} is empty.", param)
        conversation = Conversation(
            messages=lower_messages(messages),
            image_urls=image_urls(self._parts, param) if self._parts else image_urls_of(messages),
            add_generation_prompt=self.add_generation_prompt,
            param=param,
        )
        return PoolingItem(param, conversation)


class ScoringFields(PoolingFields):
    other_names: ClassVar = PoolingFields.other_names | dict.fromkeys(("raw_scores", "activation"), "use_activation")

    use_activation: bool = Field(True, description="false gives the logits.")


class ClassifyRequest(ScoringFields):
    other_names: ClassVar = ScoringFields.other_names | {"inputs": "input"}

    input: Inputs

    def lower(self) -> PoolingInput:
        return self._pooling_input("classify", _listed(self.input, "input"))


class PairFields(ScoringFields):
    """The base of the bodies that pair a query with documents. Either limit also turns truncation on."""

    max_tokens_per_query: Annotated[int, Field(ge=0)] = 0
    max_tokens_per_doc: Annotated[int, Field(ge=0)] = 0

    def _pairs_input(self, firsts: list[PoolingItem], seconds: list[PoolingItem]) -> PoolingInput:
        limits = {"max_first_tokens": self.max_tokens_per_query, "max_second_tokens": self.max_tokens_per_doc}
        return self._pooling_input("rerank", _paired(firsts, seconds), **limits)


class ScoreRequest(PairFields):
    unsupported: ClassVar = PoolingFields.unsupported | {"encoding_format": ["float"]}
    other_names: ClassVar = (
        ScoringFields.other_names
        | dict.fromkeys(("queries", "data_1"), "text_1")
        | dict.fromkeys(("documents", "items", "data_2"), "text_2")
    )

    text_1: Texts = Field(description="Also taken as queries or data_1.")
    text_2: Texts = Field(description="Also taken as documents or data_2.")

    def lower(self) -> PoolingInput:
        return self._pairs_input(_listed(self.text_1, "text_1"), _listed(self.text_2, "text_2", may_be_blank=True))


class RerankDocument(BaseModel):
    """A text to rank. Any other fields are not read, and come back as they were."""

    model_config = ConfigDict(extra="allow", strict=True)

    text: str


def _as_document(document: Any) -> Any:
    if not isinstance(document, str | dict):
        raise PydanticCustomError("union", "must be a string, or an object with a text")
    return {"text": document} if isinstance(document, str) else document


class RerankRequest(PairFields):
    unsupported: ClassVar = PoolingFields.unsupported | {"rank_fields": [["text"]], "max_chunks_per_doc": [1]}
    other_names: ClassVar = ScoringFields.other_names | {
        "texts": "documents",
        "top_k": "top_n",
        "return_text": "return_documents",
    }

    query: str
    documents: Items[
        Annotated[RerankDocument, BeforeValidator(_as_document, json_schema_input_type=str | RerankDocument)]
    ]
    top_n: Annotated[int, Field(ge=0)] = Field(0, description="0 is all of them.")
    return_documents: bool = True

    def lower(self) -> PoolingInput:
        documents = _listed([each.text for each in self.documents], "documents", may_be_blank=True)
        return self._pairs_input(_listed(self.query, "query"), documents)
