"""Writes a choice's chunks as one of Anthropic's messages, or as the events that build one up."""

import json
from collections.abc import Iterator
from typing import Any, Literal

from pydantic import BaseModel

from endstop.api.anthropic.request import MessagesRequest
from endstop.api.errors import anthropic_error_reply
from endstop.api.fields import Omitted
from endstop.api.writer import ReplyWriter, named_event, new_call_id
from endstop.protocol.messages import TextChunk

Event = tuple[str, dict[str, Any]]  # its type, and its other fields

_SIGNATURE = "endstop"  # clients drop thinking that has none. It is never checked.


class MessagesUsage(BaseModel):
    input_tokens: int  # less those that were cached
    cache_read_input_tokens: int
    cache_creation_input_tokens: int = 0
    output_tokens: int


class MessagesReply(BaseModel):
    id: str
    type: Literal["message"] = "message"
    role: Literal["assistant"] = "assistant"
    model: str
    content: list[dict[str, Any]]
    stop_reason: Literal["end_turn", "max_tokens", "stop_sequence", "tool_use"] | None = None
    stop_sequence: str | None = None
    usage: MessagesUsage
    closed_early: Omitted[bool] = None
    closed_at: Omitted[list[str]] = None


class TokenCount(BaseModel):
    input_tokens: int


class MessagesWriter(ReplyWriter[MessagesRequest]):
    id_prefix = "msg_"

    _num_blocks = 0
    _open_type: str | None = None  # of the block that the stream is in

    def whole(self) -> MessagesReply:
        chunk, content = TextChunk.join(self._chunks[0]), list[dict[str, Any]]()
        if chunk.reasoning and self._body.wants_thinking:
            content.append({"type": "thinking", "thinking": chunk.reasoning, "signature": _SIGNATURE})
        calls = [call for call in chunk.calls if call.is_last]  # `input` is an object, so it cannot hold a part of one
        if chunk.text or not (calls or content):
            content.append({"type": "text", "text": chunk.text})
        content += (_tool_use(call.name, json.loads(call.arguments)) for call in calls)
        return self._reply(content, **self._last_fields(chunk))

    def events(self, index: int, chunk: TextChunk) -> str:
        is_first = index not in self._started
        self._count(index, chunk)
        opening: list[Event] = [("message_start", {"message": self._reply([])})] if is_first else []
        return "".join(named_event(*event) for event in (*opening, *self._build(chunk)))

    def ending(self) -> str:
        return named_event("message_stop", {})

    def failure(self, error: Exception) -> str:
        return named_event("error", {"error": anthropic_error_reply(error)[1].error})

    def _build(self, chunk: TextChunk) -> Iterator[Event]:
        if chunk.reasoning and self._body.wants_thinking:
            if self._open_type != "thinking":
                yield from self._open({"type": "thinking", "thinking": "", "signature": ""})
            yield self._delta("thinking_delta", thinking=chunk.reasoning)
        if chunk.text or (chunk.finish_reason and not (chunk.calls or self._num_blocks)):
            if self._open_type != "text":
                yield from self._open({"type": "text", "text": ""})
            yield self._delta("text_delta", text=chunk.text)
        for call in chunk.calls:
            if call.name is not None:
                yield from self._open(_tool_use(call.name, {}))
            yield self._delta("input_json_delta", partial_json=call.arguments)
            if call.is_last:
                yield from self._close()
        if chunk.finish_reason:
            if self._open_type != "tool_use":  # a call that was cut off must not look whole
                yield from self._close()
            yield "message_delta", {"delta": self._last_fields(chunk), "usage": self._usage()}

    def _open(self, block: dict[str, Any]) -> Iterator[Event]:
        yield from self._close()
        self._open_type, self._num_blocks = block["type"], self._num_blocks + 1
        yield "content_block_start", {"index": self._num_blocks - 1, "content_block": block}

    def _delta(self, kind: str, **fields: str) -> Event:
        return "content_block_delta", {"index": self._num_blocks - 1, "delta": {"type": kind, **fields}}

    def _close(self) -> Iterator[Event]:
        if self._open_type == "thinking":
            yield self._delta("signature_delta", signature=_SIGNATURE)
        if self._open_type:
            yield "content_block_stop", {"index": self._num_blocks - 1}
        self._open_type = None

    def _last_fields(self, chunk: TextChunk) -> dict[str, Any]:
        if chunk.finish_reason == "length":
            reason = "max_tokens"
        elif self._with_calls:
            reason = "tool_use"
        else:
            reason = "stop_sequence" if chunk.stop_string else "end_turn"
        return {"stop_reason": reason, "stop_sequence": chunk.stop_string} | self._closing_fields(0, chunk)

    def _usage(self) -> MessagesUsage:
        cached = min(self._num_cached_tokens, self._num_prompt_tokens)
        return MessagesUsage(
            input_tokens=self._num_prompt_tokens - cached,
            cache_read_input_tokens=cached,
            output_tokens=self._num_completion_tokens,
        )

    def _reply(self, content: list[dict[str, Any]], **fields: Any) -> MessagesReply:
        return MessagesReply(id=self._id, model=self._model, content=content, usage=self._usage(), **fields)


def _tool_use(name: str | None, arguments: Any) -> dict[str, Any]:
    return {"type": "tool_use", "id": new_call_id("toolu"), "name": name, "input": arguments}
