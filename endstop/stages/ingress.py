"""Drives a request through the graph, and owns the only retry loop."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing
from typing import Protocol, TypeVar

from endstop.api import replies
from endstop.api.conversation import Conversation
from endstop.api.pooling_requests import PoolingBody
from endstop.api.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from endstop.errors import ReplicaLostError, RequestError
from endstop.messages import ChoiceRequest, PoolingJob, TextChunk, Vectors

T = TypeVar("T")
Chunks = AsyncGenerator[tuple[int, TextChunk], None]  # each with the index of its choice

# Few, so that a request that kills replicas cannot go through them all. Together they outlast the three failed health
# checks after which Ray stops sending requests to a replica whose engine has died.
_RETRY_DELAYS_S = (0.1, 1.5, 5.0)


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


class _Retries:
    def __init__(self) -> None:
        self._delays = iter(_RETRY_DELAYS_S)

    async def wait(self, loss: ReplicaLostError) -> None:
        if (delay := next(self._delays, None)) is None:
            message = f"The request lost its replica {len(_RETRY_DELAYS_S) + 1} times, and was given up."
            raise RequestError(message, code="replica_lost", status=503) from loss
        await asyncio.sleep(delay)


async def with_retries(call: Callable[[], Awaitable[T]]) -> T:
    retries = _Retries()
    while True:
        try:
            return await call()
        except ReplicaLostError as loss:
            await retries.wait(loss)


def generate(graph: Graph, choices: list[ChoiceRequest]) -> Chunks:
    """Every choice's chunks, as they come. Closing the generator aborts them all."""
    streams = [_unbroken(graph, index, choice) for index, choice in enumerate(choices)]
    return streams[0] if len(streams) == 1 else _interleave(streams)


async def _unbroken(graph: Graph, index: int, choice: ChoiceRequest) -> Chunks:
    retries = _Retries()
    delivered: list[int] = []
    while True:
        try:
            async with aclosing(graph.stream(choice.resumed(delivered))) as chunks:
                async for chunk in chunks:
                    delivered += chunk.token_ids
                    yield index, chunk
                    if chunk.finish_reason:
                        return
            raise ReplicaLostError("The stream ended without a finish reason.")
        except ReplicaLostError as loss:
            await retries.wait(loss)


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
