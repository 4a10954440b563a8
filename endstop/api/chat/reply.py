"""The reply that /v1/chat/completions gives."""

from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel

from endstop.api.chat.request import ChatRequest
from endstop.api.choices.reply import Choice, ChoicesReply, ChoicesWriter
from endstop.api.fields import Omitted
from endstop.api.writer import ChatLogprob, new_call_id, write_logprobs
from endstop.protocol.messages import TextChunk


class ChatLogprobs(BaseModel):
    content: list[ChatLogprob]


class FunctionCall(BaseModel):
    name: Omitted[str] = None
    arguments: str


class ChatToolCall(BaseModel):
    """A call in a reply. In a stream it has an index, and only its first delta has the id, the type and the name."""

    index: Omitted[int] = None
    id: Omitted[str] = None
    type: Omitted[Literal["function"]] = None
    function: FunctionCall


class MessageDelta(BaseModel):
    role: Omitted[Literal["assistant"]] = None
    content: Omitted[str] = None
    reasoning_content: Omitted[str] = None
    tool_calls: Omitted[list[ChatToolCall]] = None


class WholeMessage(MessageDelta):
    content: str | None  # null beside calls


class ChatChoice(Choice):
    message: WholeMessage
    logprobs: ChatLogprobs | None = None


class ChatDeltaChoice(Choice):
    delta: MessageDelta
    logprobs: ChatLogprobs | None = None


class ChatReply(ChoicesReply):
    choices: list[ChatChoice]


class ChatWriter(ChoicesWriter[ChatRequest]):
    id_prefix = "chatcmpl-"
    reply_object = "chat.completion"
    event_object = "chat.completion.chunk"

    def _choice(self, index: int, chunk: TextChunk) -> Choice:
        message = WholeMessage(role="assistant", **_message_fields(chunk, is_delta=False))
        return ChatChoice(index=index, message=message, **self._token_fields(chunk), **self._last_fields(index, chunk))

    def _deltas(self, index: int, chunk: TextChunk, is_first: bool) -> Iterator[Choice]:
        if is_first:
            yield ChatDeltaChoice(index=index, delta=MessageDelta(role="assistant", content=""))
        if self._has_content(chunk):
            delta = MessageDelta(**_message_fields(chunk, is_delta=True))
            yield ChatDeltaChoice(index=index, delta=delta, **self._token_fields(chunk))
        if chunk.finish_reason:
            yield ChatDeltaChoice(index=index, delta=MessageDelta(), **self._last_fields(index, chunk))

    def _token_fields(self, chunk: TextChunk) -> dict[str, Any]:
        logprobs = ChatLogprobs(content=write_logprobs(chunk.logprobs)) if self._body.logprobs else None
        return {"token_ids": self._token_ids(chunk), "logprobs": logprobs}

    def _last_fields(self, index: int, chunk: TextChunk) -> dict[str, Any]:
        # As with OpenAI, the call of a function that tool_choice named ends with "stop".
        has_chosen_calls = index in self._with_calls and self._body.tool_choice.function is None
        reason = "tool_calls" if chunk.finish_reason == "stop" and has_chosen_calls else chunk.finish_reason
        return {"finish_reason": reason} | self._closing_fields(index, chunk)


def _message_fields(chunk: TextChunk, is_delta: bool) -> dict[str, Any]:
    calls = [
        ChatToolCall(
            index=call.index if is_delta else None,
            id=call.name and new_call_id(),
            type="function" if call.name else None,
            function=FunctionCall(name=call.name, arguments=call.arguments),
        )
        for call in chunk.calls
    ]
    has_content = chunk.text or not (calls or (is_delta and chunk.reasoning))
    return {
        "content": chunk.text if has_content else None,
        "reasoning_content": chunk.reasoning or None,
        "tool_calls": calls or None,
    }
