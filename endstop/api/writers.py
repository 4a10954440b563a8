"""Writes a request's text chunks as one OpenAI reply, or as a stream of events."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar

from pydantic import BaseModel

from endstop.api import replies
from endstop.api.errors import error_reply
from endstop.api.requests import ChatRequest, CompletionRequest
from endstop.api.transport import encode_events
from endstop.messages import ChoiceRequest, TextChunk, TextLogprob

_DONE = "data: [DONE]\n\n"
_LEAST_LOGPROB = -9999.0  # JSON has no infinity


class ReplyWriter(ABC):
    """Give each chunk to `add` and end with `whole`, or to `events` and end with `ending` or `failure`."""

    def __init__(self, body: ChatRequest | CompletionRequest, reply_id: str, choices: list[ChoiceRequest]) -> None:
        self._body = body
        self._is_guided = bool(choices[0].generation.constraints)
        self._envelope: dict[str, Any] = {"id": reply_id, "created": int(time.time()), "model": choices[0].model}
        self._chunks: list[list[TextChunk]] = [[] for _ in choices]
        self._closed_at: list[dict[str, None]] = [{} for _ in choices]
        self._started: set[int] = set()
        self._with_calls: set[int] = set()
        # A prompt counts once, however many choices continue it.
        self._num_prompt_tokens = sum(len(choice.generation.prompt_ids) for choice in choices[:: body.n])
        self._num_cached_tokens: dict[int, int] = {}
        self._num_completion_tokens = self._num_reasoning_tokens = 0

    def add(self, index: int, chunk: TextChunk) -> None:
        self._count(index, chunk)
        self._chunks[index].append(chunk)

    @abstractmethod
    def whole(self) -> BaseModel: ...

    @abstractmethod
    def events(self, index: int, chunk: TextChunk) -> str: ...

    @abstractmethod
    def ending(self) -> str: ...

    @abstractmethod
    def failure(self, error: Exception) -> str: ...

    def _ending_fields(self, index: int, chunk: TextChunk) -> dict[str, Any]:
        if not self._is_guided or chunk.finish_reason is None:
            return {"finish_reason": chunk.finish_reason}
        is_whole = chunk.finish_reason == "stop"
        is_named = isinstance(self._body, ChatRequest) and self._body.tool_choice.function is not None
        reason = "tool_calls" if is_whole and index in self._with_calls and not is_named else chunk.finish_reason
        closed_at = list(self._closed_at[index]) if is_whole else []
        return {"finish_reason": reason, "closed_early": bool(closed_at), "closed_at": closed_at}

    def _count(self, index: int, chunk: TextChunk) -> None:
        self._num_completion_tokens += len(chunk.token_ids)
        self._num_reasoning_tokens += chunk.num_reasoning_tokens
        self._closed_at[index].update(dict.fromkeys(chunk.closed_at))
        if chunk.calls:
            self._with_calls.add(index)
        if index not in self._started:
            self._started.add(index)
            # Whichever of a prompt's choices ran first found the least, and computed the rest for the others.
            prompt, found = index // self._body.n, chunk.num_cached_tokens
            self._num_cached_tokens[prompt] = min(found, self._num_cached_tokens.get(prompt, found))

    def _usage(self) -> replies.Usage:
        thought = self._num_reasoning_tokens
        return replies.Usage(
            prompt_tokens=self._num_prompt_tokens,
            completion_tokens=self._num_completion_tokens,
            total_tokens=self._num_prompt_tokens + self._num_completion_tokens,
            prompt_tokens_details=replies.PromptTokensDetails(cached_tokens=sum(self._num_cached_tokens.values())),
            completion_tokens_details=replies.CompletionTokensDetails(reasoning_tokens=thought) if thought else None,
        )


class ChoicesWriter(ReplyWriter):
    """What chat and completions share."""

    reply_object: ClassVar[str]
    event_object: ClassVar[str]

    def whole(self) -> replies.Reply:
        choices = [self._choice(index, TextChunk.join(chunks)) for index, chunks in enumerate(self._chunks)]
        return replies.Reply(**self._envelope, object=self.reply_object, choices=choices, usage=self._usage())

    def events(self, index: int, chunk: TextChunk) -> str:
        is_first = index not in self._started
        self._count(index, chunk)
        usage = self._usage() if self._body.stream_options.continuous_usage_stats else None
        return encode_events(self._event([choice], usage) for choice in self._deltas(index, chunk, is_first))

    def ending(self) -> str:
        return (
            encode_events([self._event([], self._usage())] if self._body.stream_options.include_usage else []) + _DONE
        )

    def failure(self, error: Exception) -> str:
        return encode_events([error_reply(error)[1]]) + _DONE

    @abstractmethod
    def _choice(self, index: int, chunk: TextChunk) -> replies.Choice: ...

    @abstractmethod
    def _deltas(self, index: int, chunk: TextChunk, is_first: bool) -> Iterator[replies.Choice]: ...

    @abstractmethod
    def _logprobs(self, entries: tuple[TextLogprob, ...]) -> object: ...

    def _event(self, choices: list[replies.Choice], usage: replies.Usage | None) -> replies.Reply:
        return replies.Reply(**self._envelope, object=self.event_object, choices=choices, usage=usage)

    def _content_fields(self, chunk: TextChunk) -> dict[str, Any]:
        return {
            "token_ids": list(chunk.token_ids) if self._body.return_token_ids else None,
            "logprobs": None if self._body.num_logprobs is None else self._logprobs(chunk.logprobs),
        }

    def _has_content(self, chunk: TextChunk) -> bool:
        has_ids = self._body.return_token_ids and chunk.token_ids
        return bool(chunk.text or chunk.reasoning or chunk.calls or chunk.logprobs or has_ids)


class ChatWriter(ChoicesWriter):
    reply_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def _choice(self, index: int, chunk: TextChunk) -> replies.Choice:
        message = replies.WholeMessage(role="assistant", **_message_fields(chunk, is_delta=False))
        return replies.ChatChoice(
            index=index, message=message, **self._content_fields(chunk), **self._ending_fields(index, chunk)
        )

    def _deltas(self, index: int, chunk: TextChunk, is_first: bool) -> Iterator[replies.Choice]:
        if is_first:
            yield replies.ChatDeltaChoice(index=index, delta=replies.ReplyMessage(role="assistant", content=""))
        if self._has_content(chunk):
            delta = replies.ReplyMessage(**_message_fields(chunk, is_delta=True))
            yield replies.ChatDeltaChoice(index=index, delta=delta, **self._content_fields(chunk))
        if chunk.finish_reason:
            yield replies.ChatDeltaChoice(
                index=index, delta=replies.ReplyMessage(), **self._ending_fields(index, chunk)
            )

    def _logprobs(self, entries: tuple[TextLogprob, ...]) -> replies.ChatLogprobs:
        return chat_logprobs(entries)


class CompletionWriter(ChoicesWriter):
    reply_object = event_object = "text_completion"

    def _choice(self, index: int, chunk: TextChunk) -> replies.Choice:
        fields = self._content_fields(chunk) | self._ending_fields(index, chunk)
        return replies.CompletionChoice(index=index, text=chunk.text, **fields)

    def _deltas(self, index: int, chunk: TextChunk, is_first: bool) -> Iterator[replies.Choice]:
        if self._has_content(chunk) or chunk.finish_reason:
            yield self._choice(index, chunk)

    def _logprobs(self, entries: tuple[TextLogprob, ...]) -> replies.CompletionLogprobs:
        def alternatives(entry: TextLogprob, own_logprob: float) -> dict[str, float]:
            top: dict[str, float] = {}
            for token, logprob in (*entry.top, (entry.token, own_logprob)):  # this API lists the chosen token too
                top.setdefault(_token_text(token), max(logprob, _LEAST_LOGPROB))
            return top

        return replies.CompletionLogprobs(
            tokens=[_token_text(entry.token) for entry in entries],
            token_logprobs=[None if entry.logprob is None else max(entry.logprob, _LEAST_LOGPROB) for entry in entries],
            top_logprobs=[None if entry.logprob is None else alternatives(entry, entry.logprob) for entry in entries],
            text_offset=[entry.text_offset for entry in entries],
        )


def new_call_id() -> str:
    return f"call_{uuid.uuid4().hex[:24]}"


def chat_logprobs(entries: tuple[TextLogprob, ...]) -> replies.ChatLogprobs:
    def fields(token: bytes, logprob: float) -> dict[str, Any]:
        return {"token": _token_text(token), "bytes": list(token), "logprob": max(logprob, _LEAST_LOGPROB)}

    return replies.ChatLogprobs(
        content=[
            replies.ChatLogprob(
                **fields(entry.token, entry.logprob),
                top_logprobs=[replies.TopLogprob(**fields(*alternative)) for alternative in entry.top],
            )
            for entry in entries
            if entry.logprob is not None
        ]
    )


def _message_fields(chunk: TextChunk, is_delta: bool) -> dict[str, Any]:
    calls = [
        replies.ToolCall(
            index=call.index if is_delta else None,
            id=call.name and new_call_id(),
            type="function" if call.name else None,
            function=replies.FunctionCall(name=call.name, arguments=call.arguments),
        )
        for call in chunk.calls
    ]
    has_content = chunk.text or not (calls or (is_delta and chunk.reasoning))
    return {
        "content": chunk.text if has_content else None,
        "reasoning_content": chunk.reasoning or None,
        "tool_calls": calls or None,
    }


def _token_text(token: bytes) -> str:
    """OpenAI's spelling for a token that is not whole characters keeps such tokens apart, as U+FFFD would not."""
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
