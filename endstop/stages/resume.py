"""The only retry loop: it sends a request again when a replica is lost, from where the request had got to."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import TypeVar

from endstop import metrics, tracing
from endstop.protocol.errors import ReplicaLostError, ReplicaUnreadyError, RequestError, missed_deadline
from endstop.protocol.messages import ChoiceRequest, TextChunk
from endstop.stages.graph import Graph

T = TypeVar("T")
Chunks = AsyncGenerator[tuple[int, TextChunk], None]  # each with the index of its choice

logger = logging.getLogger(__name__)

_UNREADY_DELAY_S = 0.25  # Ray sends requests to a replica whose engine has died until three health checks fail
_LOST_DELAY_S = 0.1


class Retrier:
    """Makes calls on the graph that outlive the replicas serving them."""

    def __init__(self, graph: Graph, max_resumes: int) -> None:
        self._graph = graph
        self._max_resumes = max_resumes

    async def call(self, stage: str, work: Callable[[], Awaitable[T]], model: str | None = None) -> T:
        """Repeats `work`, which calls a replica of `model` or else of `stage`, until one answers."""
        loss_times: list[float] = []
        while True:
            try:
                return await work()
            except ReplicaLostError as loss:
                await self._recover(loss, loss_times, stage, [model or stage])

    def generate(self, choices: list[ChoiceRequest]) -> Chunks:
        """Yields every choice's chunks as they come. Closing the generator aborts them all."""
        streams = [self._unbroken(index, choice) for index, choice in enumerate(choices)]
        return streams[0] if len(streams) == 1 else _interleave(streams)

    async def _unbroken(self, index: int, choice: ChoiceRequest) -> Chunks:
        loss_times: list[float] = []
        delivered: list[int] = []
        while True:
            try:
                async with aclosing(self._graph.stream(choice.resumed(delivered))) as chunks:
                    while chunk := await _next_chunk(chunks, None if delivered else choice.generation.deadline):
                        delivered += chunk.token_ids
                        yield index, chunk
                        if chunk.finish_reason:
                            return
                raise ReplicaLostError("The stream ended without a finish reason.")
            except ReplicaLostError as loss:
                await self._recover(loss, loss_times, "generate", ["postprocess", choice.model])

    async def _recover(self, loss: ReplicaLostError, loss_times: list[float], stage: str, roles: list[str]) -> None:
        """Adds a loss to a request's `loss_times`, and waits until it may try again.

        The request may be what kills its replicas, so it gets only a few. From the second loss on, it also waits until
        all but the last are replaced, so that it never has more than two down at once.
        """
        if isinstance(loss, ReplicaUnreadyError):
            await asyncio.sleep(_UNREADY_DELAY_S)
            return
        loss_times.append(time.monotonic())
        if (count := len(loss_times)) > self._max_resumes:
            message = f"The request lost its replica {'once' if count == 1 else f'{count} times'}, and was given up."
            raise RequestError(message, code="replica_lost", status=503) from loss
        logger.warning("Lost a replica during %s. Resuming, %d of %d times.", stage, count, self._max_resumes)
        metrics.RESUMES.labels(stage).inc()
        with tracing.begin("resume", tracing.current_trace.get(), {"endstop.stage": stage, "endstop.resumes": count}):
            if count > 1:
                await self._graph.await_replacements(count - 1, loss_times[0], roles)
            await asyncio.sleep(_LOST_DELAY_S)


async def _next_chunk(chunks: AsyncGenerator[TextChunk, None], deadline: float | None) -> TextChunk | None:
    """Returns None at the end of the stream. Raises `RequestError` if the deadline, a Unix time, comes first."""
    if deadline is None:
        return await anext(chunks, None)
    try:
        async with asyncio.timeout(deadline - time.time()):
            return await anext(chunks, None)
    except TimeoutError:
        raise missed_deadline("it passed before the first token") from None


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
