"""Takes a request of any dialect from its body, through the graph, to its response."""

import asyncio
import time
import uuid
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import ExitStack, aclosing, suppress
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.requests import Request
from starlette.responses import Response

from endstop import metrics
from endstop.api import spans
from endstop.api.bodies import parse_body, read_body
from endstop.api.fields import Body
from endstop.api.generation import GenerationFields
from endstop.api.ignored import describe_ignored
from endstop.api.ingress_state import IngressState
from endstop.api.limiter import Permit
from endstop.api.middleware import RequestContext
from endstop.api.pooling.requests import PoolingFields
from endstop.api.transport import EventStream, json_response
from endstop.api.writer import ReplyWriter
from endstop.config.server import IngressConfig
from endstop.protocol.errors import ModelChangedError
from endstop.protocol.inputs import GenerationInput, PoolingInput
from endstop.protocol.messages import ChoiceRequest
from endstop.stages.graph import Graph
from endstop.stages.resume import Chunks, Retrier

T = TypeVar("T")
B = TypeVar("B", bound=Body)
Input = TypeVar("Input", GenerationInput, PoolingInput)

_CHANGE_DELAY_S = 0.25
_INLINE_NUMBERS = 1 << 15  # writing more than this would hold up the streams on the event loop


class RequestHandler:
    """Does what all routes share: reading the body, queueing, calling the graph, and counting."""

    def __init__(self, graph: Graph, state: IngressState) -> None:
        self.graph = graph
        self.state = state

    @property
    def config(self) -> IngressConfig:
        return self.state.config

    @property
    def _retrier(self) -> Retrier:
        return Retrier(self.graph, self.config.max_resumes)

    async def generate(
        self, request: Request, shape: type[GenerationFields], writer_class: type[ReplyWriter[Any]]
    ) -> Response:
        """Serves a dialect that generates, given the class of its body and the class that writes its replies."""
        body, given = await self.read(request, lambda data: _lowered(self.parse(request, shape, data)))
        reply_id = writer_class.id_prefix + RequestContext.of(request.scope).id
        return await self.reply(request, given, reply_id, partial(writer_class, body, given, reply_id))

    async def reply(
        self,
        request: Request,
        given: GenerationInput,
        reply_id: str,
        new_writer: Callable[[list[ChoiceRequest]], ReplyWriter[Any]],
    ) -> Response:
        """Does the rest of `generate`, once the body has been read and lowered."""
        context = RequestContext.of(request.scope)
        given = on_behalf(context, given)

        async def attempt(permits: ExitStack) -> Response:
            permit = self._enqueue(context, permits, given.num_choices, given.model)
            choices = await self.preprocess(request, partial(self.graph.preprocessor.prepare, given, reply_id))
            model = choices[0].served_name
            if given.model is None:  # only now is its queue known
                permit.release()
                permit = self._enqueue(context, permits, len(choices), model)
            writer = new_writer(choices)
            _spend_on_prompts(context, model, sum(len(each.generation.prompt_ids) for each in choices[:: given.n]))
            chunks = _measured(self._retrier.generate(choices), model, len(choices), context, permit)
            if context.span:
                spans.describe_generation(context.span, given, choices, reply_id)
                chunks = spans.traced(context.span, chunks)
            if not given.stream:
                return json_response(await context.run(_whole(writer, chunks)))
            events = _events(writer, chunks)
            return EventStream(await context.run(anext(events)), events, writer.failure)

        return await _across_changes(context, attempt)

    async def pool(self, request: Request, shape: type[PoolingFields], write: Callable[..., BaseModel]) -> Response:
        """Serves a pooling route. `write(body, job, vectors)` makes its reply."""
        context = RequestContext.of(request.scope)
        body, given = await self.read(request, lambda data: _lowered(self.parse(request, shape, data)))
        given = on_behalf(context, given)

        async def attempt(permits: ExitStack) -> Response:
            permit = self._enqueue(context, permits, 1, given.model)
            prepare = partial(self.graph.preprocessor.prepare_pooling, given, f"{given.task}-{context.id}")
            job = await self.preprocess(request, prepare)
            if given.model is None:
                permit.release()
                self._enqueue(context, permits, 1, job.model)
            _spend_on_prompts(context, job.model, sum(len(each.token_ids) for each in job.request.inputs))
            spans.describe_pooling(context.span, given, job.model)
            vectors = await context.run(self._retrier.call("pool", partial(self.graph.pool, job), job.model))
            if vectors.size <= _INLINE_NUMBERS:
                return json_response(write(body, job, vectors))
            return await asyncio.to_thread(lambda: json_response(write(body, job, vectors)))

        return await _across_changes(context, attempt)

    async def read(self, request: Request, parse: Callable[[Any], T]) -> T:
        """Returns what `parse` makes of the request's JSON."""
        context = RequestContext.of(request.scope)
        reading = read_body(request, self.config.max_body_bytes, parse, partial(self.hold_bytes, request))
        return await context.run(reading, reads_body=True)

    def hold_bytes(self, request: Request, size: int) -> None:
        """Counts memory against the limit for large requests, until this one ends."""
        context = RequestContext.of(request.scope)
        context.hold(self.state.body_bytes.acquire(context.caller.tenant, size))

    def parse(self, request: Request, shape: type[B], data: Any) -> B:
        """Returns a request's JSON as a body, and has the reply name any of its fields that are left out."""
        body = parse_body(shape, data, self.config.strict_fields)
        RequestContext.of(request.scope).ignored = describe_ignored(body.left_out())
        return body

    async def preprocess(self, request: Request, work: Callable[[], Awaitable[T]]) -> T:
        """Runs a call to the preprocessor within the request's deadline, and again if the replica is lost."""
        context = RequestContext.of(request.scope)
        return await _across_changes(context, lambda _: context.run(self._retrier.call("preprocess", work)))

    async def registry(self, work: Callable[[], Awaitable[T]]) -> T:
        """Runs a call to the registry's deployment, and again if its replica is lost."""
        return await self._retrier.call("registry", work)

    def _enqueue(self, context: RequestContext, permits: ExitStack, num_choices: int, model: str | None) -> Permit:
        context.quota.check_tokens()
        permit = context.hold(self.state.queues.acquire(context.caller.tenant, num_choices, model))
        permits.callback(permit.release)
        return permit


async def _across_changes(context: RequestContext, attempt: Callable[[ExitStack], Awaitable[T]]) -> T:
    """Begins a request again while the stages disagree on its model, as they do for a moment after a new config.

    What a failed attempt has put on its stack is undone.
    """
    while True:
        with suppress(ModelChangedError), ExitStack() as undo:
            result = await attempt(undo)
            undo.pop_all()
            return result
        await context.run(asyncio.sleep(_CHANGE_DELAY_S))


def on_behalf(context: RequestContext, given: Input) -> Input:
    """Returns the input with its tenant's rights and share, and its request's trace."""
    tenant = context.caller.tenant
    share = given.share._replace(tenant=tenant.name, weight=tenant.weight, group=uuid.uuid4().hex)
    return replace(given, share=share, allowed_models=tenant.models, traceparent=context.span.traceparent)


def _spend_on_prompts(context: RequestContext, model: str, num_tokens: int) -> None:
    context.quota.check_tokens()  # other requests of a burst may have taken the rest while this one was tokenised
    context.quota.spend(max(0, num_tokens - context.num_prompt_tokens), model, "prompt")
    context.num_prompt_tokens = num_tokens
    context.span.set({"gen_ai.usage.input_tokens": num_tokens})


def _lowered(body: GenerationFields | PoolingFields) -> tuple[Any, Any]:
    return body, body.lower()


async def _measured(chunks: Chunks, model: str, num_choices: int, context: RequestContext, permit: Permit) -> Chunks:
    """Passes the chunks on, and records their metrics. A choice leaves the queue with its first chunk."""
    first_times: dict[int, float] = {}
    num_later_tokens, closed, queued = [0] * num_choices, set(), metrics.QUEUED.labels(model)
    queued.inc(num_choices)
    try:
        async with aclosing(chunks):
            async for index, chunk in chunks:
                context.quota.spend(len(chunk.token_ids), model, "output")
                if index in first_times:
                    num_later_tokens[index] += len(chunk.token_ids)
                else:
                    first_times[index] = time.monotonic()
                    metrics.FIRST_TOKEN_TIME.labels(model).observe(first_times[index] - context.started)
                    permit.release(1)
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


async def _whole(writer: ReplyWriter[Any], chunks: Chunks) -> BaseModel:
    async with aclosing(chunks):
        async for index, chunk in chunks:
            writer.add(index, chunk)
    reply = writer.whole()
    await writer.finish()
    return reply


async def _events(writer: ReplyWriter[Any], chunks: Chunks) -> AsyncGenerator[str, None]:
    async with aclosing(chunks):
        async for index, chunk in chunks:
            yield writer.events(index, chunk)
    await writer.finish()
    yield writer.ending()
