"""The reply that /v1/chat/completions gives."""

from collections.abc import Iterator
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel

from endstop.api.chat.request import ChatRequest
from endstop.api.choices.reply import Choice, ChoicesReply, ChoicesWriter
from endstop.api.fields import Omitted
from endstop.api.tools import TextInput
from endstop.api.writer import ChatLogprob, new_call_id, write_logprobs
from endstop.protocol.messages import CallDelta, TextChunk


class ChatLogprobs(BaseModel):
    content: list[ChatLogprob]


class FunctionCall(BaseModel):
    name: Omitted[str] = None
    arguments: str


class CustomCall(BaseModel):
    name: Omitted[str] = None
    input: str


class ChatToolCall(BaseModel):
    """A call in a reply. In a stream it has an index, and only its first delta has the id, the type and the name."""

    index: Omitted[int] = None
    id: Omitted[str] = None
    type: Omitted[Literal["function", "custom"]] = None
    function: Omitted[FunctionCall] = None
    custom: Omitted[CustomCall] = None


class MessageDelta(BaseModel):
    role: Omitted[Literal["assistant"]] = None
    content: Omitted[str] = None
    reasoning_content: Omitted[str] = None
    tool_calls: Omitted[list[ChatToolCall]] = None
    function_call: Omitted[FunctionCall] = None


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

    @cached_property
    def _text_inputs(self) -> dict[tuple[int, int], TextInput]:
        """The input of each call of a custom tool, by the indices of its choice and of the call."""
        return {}

    def _choice(self, index: int, chunk: TextChunk) -> Choice:
        message = WholeMessage(role="assistant", **self._message_fields(index, chunk, is_delta=False))
        return ChatChoice(index=index, message=message, **self._token_fields(chunk), **self._last_fields(index, chunk))

    def _deltas(self, index: int, chunk: TextChunk, is_first: bool) -> Iterator[Choice]:
        if is_first:
            yield ChatDeltaChoice(index=index, delta=MessageDelta(role="assistant", content=""))
        if self._has_content(chunk):
            delta = MessageDelta(**self._message_fields(index, chunk, is_delta=True))
            yield ChatDeltaChoice(index=index, delta=delta, **self._token_fields(chunk))
        if chunk.finish_reason:
            yield ChatDeltaChoice(index=index, delta=MessageDelta(), **self._last_fields(index, chunk))

    def _token_fields(self, chunk: TextChunk) -> dict[str, Any]:
        logprobs = ChatLogprobs(content=write_logprobs(chunk.logprobs)) if self._body.logprobs else None
        return {"token_ids": self._token_ids(chunk), "logprobs": logprobs}

    def _last_fields(self, index: int, chunk: TextChunk) -> dict[str, Any]:
        # As with OpenAI, the call of a function that tool_choice named ends with "stop".
        reason: str | None = chunk.finish_reason
        if reason == "stop" and index in self._with_calls and self._body.choice.function is None:
            reason = "function_call" if self._body.functions else "tool_calls"
        return {"finish_reason": reason} | self._closing_fields(index, chunk)

    def _message_fields(self, index: int, chunk: TextChunk, is_delta: bool) -> dict[str, Any]:
        calls = [self._call(index, call, is_delta) for call in chunk.calls]
        has_content = chunk.text or not (calls or (is_delta and chunk.reasoning))
        fields = {"content": chunk.text if has_content else None, "reasoning_content": chunk.reasoning or None}
        if calls and self._body.functions:
            return fields | {"function_call": calls[0].function}
        return fields | {"tool_calls": calls or None}

    def _call(self, index: int, delta: CallDelta, is_delta: bool) -> ChatToolCall:
        call = ChatToolCall(index=delta.index if is_delta else None)
        if delta.name:
            is_custom = any(tool.custom and tool.custom.name == delta.name for tool in self._body.tools)
            call.id, call.type = new_call_id(), "custom" if is_custom else "function"
            if is_custom:
                self._text_inputs[index, delta.index] = TextInput()
        if text_input := self._text_inputs.get((index, delta.index)):
            call.custom = CustomCall(name=delta.name, input=text_input.add(delta.arguments))
        else:
            call.function = FunctionCall(name=delta.name, arguments=delta.arguments)
        return call
