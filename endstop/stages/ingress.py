"""Drives a request through the graph, and owns the only retry loop."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable, Collection
from contextlib import aclosing
from typing import Protocol, TypeVar

from endstop import metrics
from endstop.api import replies
from endstop.api.conversation import Conversation
from endstop.api.pooling_requests import PoolingBody
from endstop.api.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from endstop.errors import ReplicaLostError, ReplicaUnreadyError, RequestError
from endstop.messages import ChoiceRequest, PoolingJob, TextChunk, Vectors

T = TypeVar("T")
Chunks = AsyncGenerator[tuple[int, TextChunk], None]  # each with the index of its choice

logger = logging.getLogger(__name__)

_UNREADY_DELAY_S = 0.25  # Ray sends requests to a replica whose engine has died until three health checks fail
_LOST_DELAY_S = 0.1


class Graph(Protocol):
    """The other stages, as ingress sees them. Any call may raise `RequestError` or `ReplicaLostError`."""

    async def prepare(self, body: ChatRequest | CompletionRequest, request_id: str) -> list[ChoiceRequest]: ...

    def stream(self, choice: ChoiceRequest) -> AsyncGenerator[TextChunk, None]: ...

    async def prepare_pooling(self, body: PoolingBody, request_id: str) -> PoolingJob: ...

    async def pool(self, job: PoolingJob) -> Vectors: ...

    async def tokenize(self, body: TokenizeRequest | Conversation) -> replies.TokenizeReply: ...

    async def detokenize(self, body: DetokenizeRequest) -> replies.DetokenizeReply: ...

    async def describe(self, model: str | None) -> list[replies.ModelCard]: ...

    async def unavailable(self) -> list[str]: ...

    async def stats(self) -> replies.Stats: ...

    async def metrics(self) -> bytes: ...

    async def await_replacements(self, count: int, since: float, path: Collection[str]) -> None:
        """Until so many replicas of those roles or models have started since that monotonic time, or for long."""


class Driver:
    """Calls on the graph that go on when a replica is lost."""

    def __init__(self, graph: Graph, max_resumes: int) -> None:
        self._graph = graph
        self._max_resumes = max_resumes

    async def call(self, stage: str, work: Callable[[], Awaitable[T]], model: str | None = None) -> T:
        losses = _Losses(self._graph, stage, [model or stage], self._max_resumes)
        while True:
            try:
                return await work()
            except ReplicaLostError as loss:
                await losses.recover(loss)

    def generate(self, choices: list[ChoiceRequest]) -> Chunks:
        """Every choice's chunks, as they come. Closing the generator aborts them all."""
        streams = [self._unbroken(index, choice) for index, choice in enumerate(choices)]
        return streams[0] if len(streams) == 1 else _interleave(streams)

    async def _unbroken(self, index: int, choice: ChoiceRequest) -> Chunks:
        losses = _Losses(self._graph, "generate", ["postprocess", choice.model], self._max_resumes)
        delivered: list[int] = []
        while True:
            try:
                async with aclosing(self._graph.stream(choice.resumed(delivered))) as chunks:
                    async for chunk in chunks:
                        delivered += chunk.token_ids
                        yield index, chunk
                        if chunk.finish_reason:
                            return
                raise ReplicaLostError("The stream ended without a finish reason.")
            except ReplicaLostError as loss:
                await losses.recover(loss)


class _Losses:
    """The replicas that one request has lost. It may be what kills them, so it gets only a few.

    From the second on, it also waits until all but the last are replaced. So it has at most two down at once.
    """

    def __init__(self, graph: Graph, stage: str, path: list[str], max_resumes: int) -> None:
        self._graph, self._stage, self._path, self._max_resumes = graph, stage, path, max_resumes
        self._times: list[float] = []

    async def recover(self, loss: ReplicaLostError) -> None:
        if isinstance(loss, ReplicaUnreadyError):
            await asyncio.sleep(_UNREADY_DELAY_S)
            return
        self._times.append(time.monotonic())
        if (count := len(self._times)) > self._max_resumes:
            message = f"The request lost its replica {'once' if count == 1 else f'{count} times'}, and was given up."
            raise RequestError(message, code="replica_lost", status=503) from loss
        logger.warning("Lost a replica during %s. Resuming, %d of %d times.", self._stage, count, self._max_resumes)
        metrics.RESUMES.labels(self._stage).inc()
        if count > 1:
            await self._graph.await_replacements(count - 1, self._times[0], self._path)
        await asyncio.sleep(_LOST_DELAY_S)


async def _interleave(streams: list[Chunks]) -> Chunks:
    queue: asyncio.Queue[tuple[int, TextChunk] | Exception] = asyncio.Queue(len(streams))

    async def forward(stream: Chunks) -> None:
        try:
            async with aclosing(stream):
                async for item in stream:
                    await queue.put(item)
        except Exception as error:
            await queue.put(error)

    tasks = [asyncio.create_task(forward(stream)) for stream in streams]
    try:
        num_unfinished = len(streams)
        while num_unfinished:
            item = await queue.get()
            if isinstance(item, Exception):
                raise item
            num_unfinished -= item[1].finish_reason is not None
            yield item
    finally:
        for task in tasks:
            task.cancel()
