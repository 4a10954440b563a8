"""The base class of the writers that turn a request's text chunks into a dialect's reply."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, ClassVar, Generic, TypeVar

from pydantic import BaseModel
from pydantic_core import to_json

from endstop.protocol.inputs import GenerationInput
from endstop.protocol.messages import ChoiceRequest, TextChunk, TextLogprob

B = TypeVar("B")

LEAST_LOGPROB = -9999.0  # JSON has no infinity


class ReplyWriter(ABC, Generic[B]):
    """Writes one reply to a body of type `B`, and counts its tokens.

    For a whole reply, the handler gives each chunk to `add`, and then calls `whole`. For a stream, it gives each to
    `events`, and then calls `ending` or `failure`. A chunk comes with the index of its choice.
    """

    id_prefix: ClassVar[str]

    def __init__(self, body: B, given: GenerationInput, reply_id: str, choices: list[ChoiceRequest]) -> None:
        self._body = body
        self._n = given.n
        self._id, self._created, self._model = reply_id, int(time.time()), choices[0].served_name
        self._is_guided = bool(choices[0].generation.constraints)
        self._chunks: list[list[TextChunk]] = [[] for _ in choices]
        self._closed_at: list[dict[str, None]] = [{} for _ in choices]
        self._started: set[int] = set()
        self._with_calls: set[int] = set()
        # A prompt counts once, however many choices continue it.
        self._num_prompt_tokens = sum(len(choice.generation.prompt_ids) for choice in choices[:: given.n])
        self._num_completion_tokens = self._num_reasoning_tokens = 0
        self._cached_by_prompt: dict[int, int] = {}

    def add(self, index: int, chunk: TextChunk) -> None:
        self._count(index, chunk)
        self._chunks[index].append(chunk)

    @abstractmethod
    def whole(self) -> BaseModel:
        """Returns the reply, from the chunks that were added."""

    @abstractmethod
    def events(self, index: int, chunk: TextChunk) -> str:
        """Returns the server-sent events for one chunk. It must pass the chunk to `_count`."""

    @abstractmethod
    def ending(self) -> str:
        """Returns the events that end a stream."""

    @abstractmethod
    def failure(self, error: Exception) -> str:
        """Returns the events that end a stream which has failed after its first event."""

    async def finish(self) -> None:
        """Does whatever must be done once the reply is whole, and before the client learns that it is."""

    @property
    def _num_cached_tokens(self) -> int:
        return sum(self._cached_by_prompt.values())

    def _closing_fields(self, index: int, chunk: TextChunk) -> dict[str, Any]:
        """Returns `closed_early` and `closed_at` for the last chunk of a guided choice, and else nothing."""
        if not self._is_guided or chunk.finish_reason is None:
            return {}
        closed_at = list(self._closed_at[index]) if chunk.finish_reason == "stop" else []
        return {"closed_early": bool(closed_at), "closed_at": closed_at}

    def _count(self, index: int, chunk: TextChunk) -> None:
        self._num_completion_tokens += len(chunk.token_ids)
        self._num_reasoning_tokens += chunk.num_reasoning_tokens
        self._closed_at[index].update(dict.fromkeys(chunk.closed_at))
        if chunk.calls:
            self._with_calls.add(index)
        if index not in self._started:
            self._started.add(index)
            # Whichever of a prompt's choices ran first found the least, and computed the rest for the others.
            prompt, found = index // self._n, chunk.num_cached_tokens
            self._cached_by_prompt[prompt] = min(found, self._cached_by_prompt.get(prompt, found))


class TopLogprob(BaseModel):
    token: str
    logprob: float
    bytes: list[int]


class ChatLogprob(TopLogprob):
    top_logprobs: list[TopLogprob]


def write_logprobs(entries: Iterable[TextLogprob]) -> list[ChatLogprob]:
    """Returns logprobs in the shape that chat and Responses share."""

    def fields(token: bytes, logprob: float) -> dict[str, Any]:
        return {"token": token_text(token), "bytes": list(token), "logprob": max(logprob, LEAST_LOGPROB)}

    return [
        ChatLogprob(**fields(entry.token, entry.logprob), top_logprobs=[TopLogprob(**fields(*it)) for it in entry.top])
        for entry in entries
        if entry.logprob is not None
    ]


def token_text(token: bytes) -> str:
    """Returns a token as text. Part of a character gets OpenAI's spelling, which unlike U+FFFD keeps tokens apart."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)


def named_event(kind: str, fields: dict[str, Any]) -> str:
    """Returns a server-sent event that has its type both as its name and in its data."""
    return f"event: {kind}\ndata: {to_json({'type': kind, **fields}).decode()}\n\n"


def new_call_id(prefix: str = "call") -> str:
    return f"{prefix}_{uuid.uuid4().hex[:24]}"
