"""The reply that chat and completions both give: a list of choices with the usage, whole or as events."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, Literal, TypeVar

from pydantic import BaseModel

from endstop.api.choices.request import ChoicesRequest
from endstop.api.errors import error_reply
from endstop.api.fields import Omitted
from endstop.api.transport import encode_events
from endstop.api.writer import ReplyWriter
from endstop.protocol.inputs import GenerationInput
from endstop.protocol.messages import ChoiceRequest, FinishReason, TextChunk

B = TypeVar("B", bound=ChoicesRequest)

_DONE = "data: [DONE]\n\n"


class PromptTokensDetails(BaseModel):
    cached_tokens: int


class CompletionTokensDetails(BaseModel):
    reasoning_tokens: int
    accepted_prediction_tokens: Omitted[int] = None
    rejected_prediction_tokens: Omitted[int] = None


class Usage(BaseModel):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int
    prompt_tokens_details: PromptTokensDetails
    completion_tokens_details: Omitted[CompletionTokensDetails] = None


class Choice(BaseModel):
    index: int
    finish_reason: FinishReason | Literal["tool_calls", "function_call"] | None = None
    token_ids: Omitted[list[int]] = None
    closed_early: Omitted[bool] = None
    closed_at: Omitted[list[str]] = None


class ChoicesReply(BaseModel):
    id: str
    object: str
    created: int
    model: str
    choices: list[Any]
    usage: Omitted[Usage] = None


class ChoicesWriter(ReplyWriter[B]):
    """Writes the envelope and the usage. A subclass writes each choice."""

    reply_object: ClassVar[str]
    event_object: ClassVar[str]

    def __init__(self, body: B, given: GenerationInput, reply_id: str, choices: list[ChoiceRequest]) -> None:
        super().__init__(body, given, reply_id, choices)
        self._prediction_length = len(choices[0].generation.prediction_ids)
        self._accepted_by_choice: dict[int, int] = {}
        self._num_rejected_tokens = 0  # of the finished choices, since the others may still come to any token

    def whole(self) -> ChoicesReply:
        choices = [self._choice(index, TextChunk.join(chunks)) for index, chunks in enumerate(self._chunks)]
        return self._reply(self.reply_object, choices, self._usage())

    def events(self, index: int, chunk: TextChunk) -> str:
        is_first = index not in self._started
        self._count(index, chunk)
        usage = self._usage() if self._body.stream_options.continuous_usage_stats else None
        return encode_events(self._reply(self.event_object, [it], usage) for it in self._deltas(index, chunk, is_first))

    def ending(self) -> str:
        if not self._body.stream_options.include_usage:
            return _DONE
        return encode_events([self._reply(self.event_object, [], self._usage())]) + _DONE

    def failure(self, error: Exception) -> str:
        return encode_events([error_reply(error)[1]]) + _DONE

    @abstractmethod
    def _choice(self, index: int, chunk: TextChunk) -> Choice:
        """Returns a whole choice, from all of its chunks joined."""

    @abstractmethod
    def _deltas(self, index: int, chunk: TextChunk, is_first: bool) -> Iterator[Choice]:
        """Yields what a stream says of one chunk, with an event for each item."""

    def _reply(self, kind: str, choices: list[Choice], usage: Usage | None) -> ChoicesReply:
        return ChoicesReply(
            id=self._id, object=kind, created=self._created, model=self._model, choices=choices, usage=usage
        )

    def _count(self, index: int, chunk: TextChunk) -> None:
        super()._count(index, chunk)
        self._accepted_by_choice[index] = chunk.num_accepted_prediction_tokens
        if chunk.finish_reason:
            self._num_rejected_tokens += self._prediction_length - chunk.num_accepted_prediction_tokens

    def _usage(self) -> Usage:
        return Usage(
            prompt_tokens=self._num_prompt_tokens,
            completion_tokens=self._num_completion_tokens,
            total_tokens=self._num_prompt_tokens + self._num_completion_tokens,
            prompt_tokens_details=PromptTokensDetails(cached_tokens=self._num_cached_tokens),
            completion_tokens_details=self._completion_details(),
        )

    def _completion_details(self) -> CompletionTokensDetails | None:
        thought = self._num_reasoning_tokens
        if self._body.prediction is None:
            return CompletionTokensDetails(reasoning_tokens=thought) if thought else None
        return CompletionTokensDetails(
            reasoning_tokens=thought,
            accepted_prediction_tokens=sum(self._accepted_by_choice.values()),
            rejected_prediction_tokens=self._num_rejected_tokens,
        )

    def _token_ids(self, chunk: TextChunk) -> list[int] | None:
        return list(chunk.token_ids) if self._body.return_token_ids else None

    def _has_content(self, chunk: TextChunk) -> bool:
        return bool(chunk.text or chunk.reasoning or chunk.calls or chunk.logprobs or self._token_ids(chunk))
