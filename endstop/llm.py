"""`endstop.LLM`: offline inference, which runs the server's stages in the caller's process."""

import asyncio
import os
import threading
import weakref
from collections.abc import Coroutine, Iterable, Mapping, Sequence
from contextlib import aclosing
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, Generic, Self, TypeVar, cast, overload

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema, JsonSchemaValue

from endstop.api.bodies import parse_body
from endstop.api.chat.request import ChatRequest
from endstop.api.completions.request import CompletionRequest
from endstop.api.pooling.replies import write_embeddings
from endstop.api.pooling.requests import MAX_INPUTS, EmbeddingRequest
from endstop.config.server import parse_config
from endstop.protocol.errors import RequestError
from endstop.protocol.messages import ChoiceRequest, TextChunk
from endstop.stages.local import LocalGraph

T = TypeVar("T")
TextOrMessages = str | Sequence[Mapping[str, Any]]

_BATCHES_IN_FLIGHT = 2  # the requests open at once, as a multiple of the engine's batch size


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: str  # JSON


@dataclass(frozen=True)
class Result(Generic[T]):
    """One reply from `LLM.generate`."""

    text: str
    finish_reason: str
    closed_at: tuple[str, ...]  # JSON pointers of the values that were cut short or filled in to fit the budget
    token_ids: tuple[int, ...]
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    _adapter: TypeAdapter[T] = field(repr=False, compare=False)

    @property
    def closed_early(self) -> bool:
        """Whether any JSON value was cut short or filled in so that the reply would fit `max_tokens`."""
        return bool(self.closed_at)

    @cached_property
    def parsed(self) -> T:
        """The text as an instance of the schema. If a validator of your own refuses it, this raises."""
        return self._adapter.validate_json(self.text)


class _DeclaredFieldsOnly(GenerateJsonSchema):
    """A JSON Schema generator that forbids undeclared properties. Pydantic would drop them, so they waste tokens."""

    def generate_inner(self, schema: Any) -> JsonSchemaValue:
        result = super().generate_inner(schema)
        is_record = schema["type"] in ("model", "dataclass", "typed-dict")
        if is_record and "properties" in (record := self.resolve_ref_schema(result)):
            record.setdefault("additionalProperties", False)
        return result


class LLM:
    """Runs one model in this process. `settings` are a model's keys from the config, such as `kv_cache_tokens`.

    It may be called from any thread, or from inside a running event loop.
    """

    def __init__(
        self, model: str | os.PathLike[str], cache_dir: str | os.PathLike[str] | None = None, **settings: Any
    ) -> None:
        cache = {} if cache_dir is None else {"cache_dir": os.fspath(cache_dir)}
        config = parse_config({"models": [{"id": os.fspath(model), **settings}], **cache})
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        self._loop = asyncio.new_event_loop()
        self._graphs: list[LocalGraph] = []  # one, until it is closed
        self._close = weakref.finalize(self, _shut_down, self._loop, self._graphs)
        threading.Thread(target=self._loop.run_forever, name="endstop", daemon=True).start()
        self._graphs.append(self._run(LocalGraph.start(config)))
        self._has_chat_template = self._run(self._graph.preprocessor.has_chat_template(None))

    @overload
    def generate(self, prompts: str | Iterable[TextOrMessages], schema: type[T], **fields: Any) -> list[Result[T]]: ...

    @overload
    def generate(
        self, prompts: str | Iterable[TextOrMessages], schema: Any = None, **fields: Any
    ) -> list[Result[Any]]: ...

    def generate(self, prompts: str | Iterable[TextOrMessages], schema: Any = None, **fields: Any) -> list[Result[Any]]:
        """Returns a result for each prompt, in order, or with `n` that many for each.

        A prompt is a list of chat messages, or a string. A string is a user's message, unless `raw=True` or the model
        has no chat template. `schema` is a pydantic model, any other type that pydantic knows, or a JSON Schema.
        `fields` are those of the HTTP API. Every prompt is checked first: one that is refused raises `RequestError`
        before anything is generated.
        """
        if unused := next((name for name in ("logprobs", "stream") if fields.get(name) not in (None, False)), None):
            raise RequestError(f"{unused} is only for the HTTP API: a Result has no place for it.", unused)
        fields = {name: list(value) if isinstance(value, tuple) else value for name, value in fields.items()}
        is_type = schema is not None and not isinstance(schema, dict | str)
        adapter: TypeAdapter[Any] = TypeAdapter(schema if is_type else Any)
        if is_type:
            fields["guided_json"] = adapter.json_schema(schema_generator=_DeclaredFieldsOnly)
        elif schema is not None:
            fields["guided_json"] = schema
        listed: list[TextOrMessages] = [prompts] if isinstance(prompts, str) else list(prompts)
        if listed and all(isinstance(each, Mapping) for each in listed):  # one conversation
            listed = [cast(TextOrMessages, listed)]
        choices = self._run(self._prepare(listed, fields.pop("raw", not self._has_chat_template), fields))
        return [
            Result(
                text=reply.text,
                finish_reason=reply.finish_reason or "stop",
                closed_at=tuple(dict.fromkeys(reply.closed_at)) if reply.finish_reason == "stop" else (),
                token_ids=reply.token_ids,
                reasoning=reply.reasoning,
                tool_calls=tuple(ToolCall(call.name or "", call.arguments) for call in reply.calls),
                _adapter=adapter,
            )
            for reply in self._run(self._complete(choices))
        ]

    def embed(self, texts: str | Sequence[str], **fields: Any) -> list[list[float]]:
        """Returns a vector for each text, from a model whose task is `embed`."""
        listed, vectors = [texts] if isinstance(texts, str) else list(texts), []
        for start in range(0, len(listed), MAX_INPUTS):
            body = parse_body(EmbeddingRequest, fields | {"input": listed[start : start + MAX_INPUTS]})
            job = self._run(self._graph.preprocessor.prepare_pooling(body.lower(), "embed"))
            vectors += [
                list(map(float, it.embedding))
                for it in write_embeddings(body, job, self._run(self._graph.pool(job))).data
            ]
        return vectors

    def stats(self) -> dict[str, Any]:
        """Returns what a server's /stats would."""
        return self._run(self._graph.stats())

    def close(self) -> None:
        self._close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _graph(self) -> LocalGraph:
        if not self._graphs:
            raise RuntimeError("This LLM is closed.")
        return self._graphs[0]

    def _run(self, work: Coroutine[Any, Any, T]) -> T:
        """Runs a coroutine on this LLM's event loop, and blocks until it is done."""
        if not self._close.alive:
            work.close()
            raise RuntimeError("This LLM is closed.")
        future = asyncio.run_coroutine_threadsafe(work, self._loop)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C, so that the engine stops too

    async def _prepare(
        self, prompts: list[TextOrMessages], is_raw: bool, fields: dict[str, Any]
    ) -> list[ChoiceRequest]:
        """Validates and tokenises every prompt, and returns a request for each choice."""
        choices = []
        for index, prompt in enumerate(prompts):
            body: ChatRequest | CompletionRequest
            try:
                if isinstance(prompt, str) and is_raw:
                    body = parse_body(CompletionRequest, fields | {"prompt": prompt})
                else:
                    messages = [{"role": "user", "content": prompt}] if isinstance(prompt, str) else prompt
                    body = parse_body(
                        ChatRequest, fields | {"messages": list(messages) if isinstance(messages, tuple) else messages}
                    )
                choices += await self._graph.preprocessor.prepare(body.lower(), f"prompt-{index}")
            except RequestError as error:
                error.message = f"prompts[{index}]: {error.message}"
                raise
        return choices

    async def _complete(self, choices: list[ChoiceRequest]) -> list[TextChunk]:
        """Generates the choices, a bounded number at a time, and returns each one's whole reply in order."""
        replies: dict[int, TextChunk] = {}
        pending = iter(enumerate(choices))

        async def work() -> None:
            for index, choice in pending:
                async with aclosing(self._graph.stream(choice)) as chunks:
                    replies[index] = TextChunk.join([chunk async for chunk in chunks])

        (model,) = self._graph.models.values()
        workers = [asyncio.create_task(work()) for _ in range(_BATCHES_IN_FLIGHT * model.engine.max_running)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
        return [replies[index] for index in range(len(choices))]


def _shut_down(loop: asyncio.AbstractEventLoop, graphs: list[LocalGraph]) -> None:
    while graphs:
        graphs.pop().close()
    loop.call_soon_threadsafe(loop.stop)
