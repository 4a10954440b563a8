"""Writes a choice's chunks as a response, or as the events that build one up."""

import itertools
import time
from collections.abc import Awaitable, Callable, Iterator
from functools import cached_property
from typing import Any, Literal

from pydantic import BaseModel, ConfigDict

from endstop.api.errors import error_reply
from endstop.api.fields import Omitted
from endstop.api.responses.items import new_item_id
from endstop.api.responses.request import ResponsesRequest
from endstop.api.responses.tools import callable_tools, echoed_tools, qualified
from endstop.api.tools import TextInput
from endstop.api.writer import ReplyWriter, named_event, new_call_id, write_logprobs
from endstop.protocol.inputs import GenerationInput
from endstop.protocol.messages import CallDelta, ChoiceRequest, TextChunk, TextLogprob

Item = dict[str, Any]
Event = tuple[str, dict[str, Any]]  # its type, less "response.", and its fields

_PART_TYPES = {"reasoning": "reasoning_text", "message": "output_text"}


class ResponsesReply(BaseModel):
    """A response. Besides these fields, it repeats the request's settings."""

    model_config = ConfigDict(extra="allow")

    id: str
    object: Literal["response"] = "response"
    created_at: int
    model: str
    status: Literal["in_progress", "completed", "incomplete", "failed"]
    output: list[Item]
    usage: dict[str, Any] | None = None
    error: dict[str, str] | None = None
    incomplete_details: dict[str, str] | None = None
    closed_early: Omitted[bool] = None
    closed_at: Omitted[list[str]] = None


class ResponsesWriter(ReplyWriter[ResponsesRequest]):
    """Builds a response's output items. They come one after another, so only the last is ever open."""

    id_prefix = "resp_"

    def __init__(
        self,
        body: ResponsesRequest,
        given: GenerationInput,
        reply_id: str,
        keep: Callable[[ResponsesReply], Awaitable[None]],
        choices: list[ChoiceRequest],
    ) -> None:
        """`keep` stores the finished response, if it is to be stored."""
        super().__init__(body, given, reply_id, choices)
        self._settings = _settings(body, choices[0])
        self._keep = keep
        self._tools = {
            qualified(group.name if group else None, tool.name): (group, tool)
            for group, tool, _ in callable_tools(body.tools)
        }
        self._text_input = TextInput()  # of the open call, if its tool is custom
        self._has_open_call = False
        self._items: list[Item] = []
        self._logprobs: list[TextLogprob] = []  # of text that is still held back
        self._numbers = itertools.count()
        self._is_cut = False
        self._closing: dict[str, Any] = {}

    def whole(self) -> ResponsesReply:
        list(self._build(TextChunk.join(self._chunks[0])))
        return self._finished

    def events(self, index: int, chunk: TextChunk) -> str:
        opening = ("created", "in_progress") if index not in self._started else ()
        text = "".join(self._encode(f"response.{kind}", {"response": self._reply("in_progress")}) for kind in opening)
        self._count(index, chunk)
        return text + "".join(self._encode(f"response.{kind}", fields) for kind, fields in self._build(chunk))

    async def finish(self) -> None:
        await self._keep(self._finished)

    def ending(self) -> str:
        return self._encode(f"response.{self._finished.status}", {"response": self._finished})

    def failure(self, error: Exception) -> str:
        detail = error_reply(error)[1].error
        reply = self._reply("failed", error={"code": "server_error", "message": detail.message})
        fields = detail.model_dump(include={"code", "message", "param"}) | {"error": detail}  # on which the SDK raises
        return self._encode("error", fields) + self._encode("response.failed", {"response": reply})

    def _build(self, chunk: TextChunk) -> Iterator[Event]:
        """Adds a chunk to the items, and yields its events. Encode each before the next: they share the items."""
        if chunk.reasoning:
            yield from self._write("reasoning", chunk.reasoning, [])
        self._logprobs += (entry for entry in chunk.logprobs if entry.is_content)
        if chunk.text or (chunk.finish_reason and not (chunk.calls or self._items)):
            logprobs, self._logprobs = write_logprobs(self._logprobs), []
            yield from self._write("message", chunk.text, logprobs)
        for call in chunk.calls:
            yield from self._write_call(call)
        if chunk.finish_reason:
            self._is_cut, self._closing = chunk.finish_reason == "length", self._closing_fields(0, chunk)
            if self._has_open_call and self._body.on_budget is None:
                self._items.pop()  # agents run a call when they are told that it is done, whatever its status
            else:
                yield from self._close("incomplete" if self._is_cut else "completed")

    def _write_call(self, call: CallDelta) -> Iterator[Event]:
        if call.name is not None:
            namespace, tool = self._tools[call.name]
            fields = {"call_id": new_call_id(), "name": tool.name} | (
                {"namespace": namespace.name} if namespace else {}
            )
            if tool.type == "custom":
                self._text_input = TextInput()
                yield from self._open("custom_tool_call", **fields, input="")
            else:
                yield from self._open("function_call", **fields, arguments="")
        item, self._has_open_call = self._items[-1], not call.is_last
        if item["type"] == "function_call" and call.arguments:
            item["arguments"] += call.arguments
            yield "function_call_arguments.delta", self._place() | {"delta": call.arguments}
        elif item["type"] == "custom_tool_call" and (text := self._text_input.add(call.arguments)):
            item["input"] += text
            yield "custom_tool_call_input.delta", self._place() | {"delta": text}

    def _write(self, kind: str, text: str, logprobs: list[Any]) -> Iterator[Event]:
        is_message = kind == "message"
        if not self._items or self._items[-1]["type"] != kind:
            fields: Item = {"role": "assistant"} if is_message else {"summary": []}
            yield from self._open(kind, content=[], **fields)
            part: Item = {"type": _PART_TYPES[kind], "text": ""}
            part |= {"annotations": [], "logprobs": []} if is_message else {}
            self._items[-1]["content"].append(part)
            yield "content_part.added", self._place() | {"part": part}
        (part,) = self._items[-1]["content"]
        part["text"] += text
        part.get("logprobs", []).extend(logprobs)
        yield f"{part['type']}.delta", self._place() | {"delta": text} | ({"logprobs": logprobs} if is_message else {})

    def _open(self, kind: str, **fields: Any) -> Iterator[Event]:
        yield from self._close("completed")
        item = {"id": new_item_id(kind), "type": kind, "status": "in_progress", **fields}
        self._items.append(item)
        yield "output_item.added", {"output_index": len(self._items) - 1, "item": item}

    def _close(self, status: str) -> Iterator[Event]:
        for item in self._items[-1:]:
            item["status"] = status
            if item["type"] == "function_call":
                fields = {"name": item["name"], "arguments": item["arguments"]}
                yield "function_call_arguments.done", self._place() | fields
            if item["type"] == "custom_tool_call":
                yield "custom_tool_call_input.done", self._place() | {"input": item["input"]}
            for part in item.get("content", ()):
                fields = {name: part[name] for name in ("text", "logprobs") if name in part}
                yield f"{part['type']}.done", self._place() | fields
                yield "content_part.done", self._place() | {"part": part}
            yield "output_item.done", {"output_index": len(self._items) - 1, "item": item}

    def _place(self) -> dict[str, Any]:
        place = {"item_id": self._items[-1]["id"], "output_index": len(self._items) - 1}
        return place | {"content_index": 0} if "content" in self._items[-1] else place

    def _encode(self, kind: str, fields: dict[str, Any]) -> str:
        return named_event(kind, {"sequence_number": next(self._numbers), **fields})

    @cached_property
    def _finished(self) -> ResponsesReply:
        return self._reply(
            "incomplete" if self._is_cut else "completed",
            incomplete_details={"reason": "max_output_tokens"} if self._is_cut else None,
            completed_at=None if self._is_cut else int(time.time()),
            usage={
                "input_tokens": self._num_prompt_tokens,
                "input_tokens_details": {"cached_tokens": self._num_cached_tokens, "cache_write_tokens": 0},
                "output_tokens": self._num_completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self._num_reasoning_tokens},
                "total_tokens": self._num_prompt_tokens + self._num_completion_tokens,
            },
            **self._closing,
        )

    def _reply(self, status: Any, **fields: Any) -> ResponsesReply:
        return ResponsesReply(
            id=self._id,
            created_at=self._created,
            model=self._model,
            status=status,
            output=self._items,
            **self._settings,
            **fields,
        )


def _settings(source: ResponsesRequest, choice: ChoiceRequest) -> dict[str, Any]:
    sampling, text_format = choice.generation.sampling, source.text.format
    format_fields = None if text_format.type == "json_schema" else {"type"}
    echoed = {"instructions", "max_output_tokens", "parallel_tool_calls", "metadata"}
    return source.model_dump(include=echoed | (source.model_fields_set & {"previous_response_id"})) | {
        "temperature": sampling.temperature,
        "top_p": sampling.top_p,
        "tools": echoed_tools(source.tools),
        "tool_choice": source.tool_choice.echoed(),
        "text": {"format": text_format.model_dump(by_alias=True, exclude_none=True, include=format_fields)},
        "store": bool(source.store),
        "truncation": "disabled",
    }
