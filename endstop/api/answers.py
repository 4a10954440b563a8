"""A request's way from its body to its response."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from endstop import metrics
from endstop.api.bodies import parse_body, read_body
from endstop.api.capacity import Capacity, Places
from endstop.api.pooling_requests import PoolingBody
from endstop.api.requests import ChatRequest, CompletionRequest
from endstop.api.transport import EventStream, json_response
from endstop.api.visit import Visit
from endstop.api.writers import ReplyWriter
from endstop.config import IngressConfig
from endstop.messages import ChoiceRequest
from endstop.stages.ingress import Chunks, Driver, Graph

T = TypeVar("T")
Body = TypeVar("Body", bound=ChatRequest | CompletionRequest)

_INLINE_NUMBERS = 1 << 15  # writing more than this would hold up the streams on the event loop
_LARGEST_BODIES_AT_ONCE = 32


class Answers:
    def __init__(self, graph: Graph, max_body_bytes: int, config: IngressConfig) -> None:
        self._graph = graph
        self._driver = Driver(graph, config.max_resumes)
        self._max_body_bytes = max_body_bytes
        self._bytes = Capacity(_LARGEST_BODIES_AT_ONCE * max_body_bytes, "too many large requests are open")
        # A choice is queued until its first token. So the bound holds whatever the replicas can take, or if none is up.
        self._queues = Capacity(config.max_queued_requests, "the queue for this model is full")

    async def read(self, request: Request, parse: Callable[[Any], T]) -> T:
        visit = Visit.of(request.scope)
        reading = read_body(request, self._max_body_bytes, parse, lambda size: visit.hold(self._bytes.take(size)))
        return await visit.run(reading, reads_body=True)

    async def preprocess(self, request: Request, work: Callable[[], Awaitable[T]]) -> T:
        return await Visit.of(request.scope).run(self._driver.call("preprocess", work))

    async def generate(
        self,
        request: Request,
        body: Body,
        id_prefix: str,
        new_writer: Callable[[Body, str, list[ChoiceRequest]], ReplyWriter],
    ) -> Response:
        visit = Visit.of(request.scope)
        places, reply_id = visit.hold(self._queues.take(body.num_choices, body.model)), id_prefix + visit.id
        choices = await self.preprocess(request, partial(self._graph.prepare, body, reply_id))
        if body.model is None:  # only now is its queue known
            places.release()
            places = visit.hold(self._queues.take(len(choices), choices[0].model))
        writer = new_writer(body, reply_id, choices)
        chunks = _measured(self._driver.generate(choices), choices[0].model, len(choices), visit.started, places)
        if body.stream:
            return EventStream(_events(writer, chunks), writer.failure)
        return json_response(await visit.run(_whole(writer, chunks)))

    async def pool(self, request: Request, shape: type[PoolingBody], write: Any) -> Response:
        visit, body = Visit.of(request.scope), await self.read(request, partial(parse_body, shape))
        places = visit.hold(self._queues.take(1, body.model))
        job = await self.preprocess(request, partial(self._graph.prepare_pooling, body, f"{shape.task}-{visit.id}"))
        if body.model is None:
            places.release()
            visit.hold(self._queues.take(1, job.model))
        vectors = await visit.run(self._driver.call("pool", partial(self._graph.pool, job), job.model))
        if vectors.size <= _INLINE_NUMBERS:
            return json_response(write(body, job, vectors))
        return await asyncio.to_thread(lambda: json_response(write(body, job, vectors)))


async def _measured(chunks: Chunks, model: str, num_choices: int, started: float, places: Places) -> Chunks:
    """Passes the chunks on. A choice leaves the queue with its first."""
    first_times: dict[int, float] = {}
    num_later_tokens, closed, queued = [0] * num_choices, set(), metrics.QUEUED.labels(model)
    queued.inc(num_choices)
    try:
        async with aclosing(chunks):
            async for index, chunk in chunks:
                if index in first_times:
                    num_later_tokens[index] += len(chunk.token_ids)
                else:
                    first_times[index] = time.monotonic()
                    metrics.FIRST_TOKEN_TIME.labels(model).observe(first_times[index] - started)
                    places.release(1)
                    queued.dec()
                if chunk.closed_at:
                    closed.add(index)
                if chunk.finish_reason:
                    metrics.CHOICES.labels(model, chunk.finish_reason).inc()
                    metrics.EARLY_CLOSES.labels(model).inc(index in closed and chunk.finish_reason == "stop")
                    if count := num_later_tokens[index]:
                        metrics.TOKEN_TIME.labels(model).observe((time.monotonic() - first_times[index]) / count)
                yield index, chunk
    finally:
        queued.dec(num_choices - len(first_times))


async def _whole(writer: ReplyWriter, chunks: Chunks) -> BaseModel:
    async with aclosing(chunks):
        async for index, chunk in chunks:
            writer.add(index, chunk)
    return writer.whole()


async def _events(writer: ReplyWriter, chunks: Chunks) -> AsyncGenerator[str, None]:
    async with aclosing(chunks):
        async for index, chunk in chunks:
            yield writer.events(index, chunk)
    yield writer.ending()
