"""The bodies that the routes return."""

from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, Field

from endstop.messages import FinishReason

T = TypeVar("T")
Omitted = Annotated[T | None, Field(exclude_if=lambda value: value is None)]  # left out, and not null, when None


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class CompletionTokensDetails(BaseModel):
    reasoning_tokens: int


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: Omitted[CompletionTokensDetails] = None


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


class ChatLogprobs(BaseModel):
    content: list[ChatLogprob]


class CompletionLogprobs(BaseModel):
    tokens: list[str]
    token_logprobs: list[float | None]
    top_logprobs: list[dict[str, float] | None]
    text_offset: list[int]


class FunctionCall(BaseModel):
    name: Omitted[str] = None
    arguments: str


class ToolCall(BaseModel):
    """In a stream, it has an index, and only its first delta has the id, the type and the name."""

    index: Omitted[int] = None
    id: Omitted[str] = None
    type: Omitted[Literal["function"]] = None
    function: FunctionCall


class ReplyMessage(BaseModel):
    role: Omitted[Literal["assistant"]] = None
    content: Omitted[str] = None
    reasoning_content: Omitted[str] = None
    tool_calls: Omitted[list[ToolCall]] = None


class WholeMessage(ReplyMessage):
    content: str | None  # null beside calls


class Choice(BaseModel):
    index: int
    finish_reason: FinishReason | Literal["tool_calls"] | None = None
    token_ids: Omitted[list[int]] = None
    closed_early: Omitted[bool] = None
    closed_at: Omitted[list[str]] = None


class ChatChoice(Choice):
    message: WholeMessage
    logprobs: ChatLogprobs | None = None


class ChatDeltaChoice(Choice):
    delta: ReplyMessage
    logprobs: ChatLogprobs | None = None


class CompletionChoice(Choice):
    text: str
    logprobs: CompletionLogprobs | None = None


class Reply(BaseModel):
    id: str
    object: str
    created: int
    model: str
    choices: list[Any]
    usage: Omitted[Usage] = None


class ChatReply(Reply):
    choices: list[ChatChoice]


class CompletionReply(Reply):
    choices: list[CompletionChoice]


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "endstop"
    root: str
    task: str
    max_model_len: int


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class TokenizeReply(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeReply(BaseModel):
    prompt: str


class Health(BaseModel):
    status: Literal["ok", "unavailable"]
    unavailable: list[str] = Field(description="The deployments that have no replica answering.")


class Stats(BaseModel):
    replicas: list[dict[str, Any]]
    registry: dict[str, dict[str, int]]


class ErrorDetail(BaseModel):
    message: str
    type: str
    param: str | None
    code: str | None
    required_tokens: Omitted[int] = None


class ErrorReply(BaseModel):
    error: ErrorDetail
