"""What every replica has in common."""

import asyncio
import contextvars
import os
import sys
import time
from collections.abc import AsyncGenerator, Coroutine
from contextlib import aclosing
from typing import Any, ClassVar, TypeVar

import ray
from prometheus_client import Metric
from ray import serve

from deployments.calls import answers
from deployments.feeds import Batch, FeedRequest, Sender, StreamKey
from endstop.logs import log_to
from endstop.metrics import collect

T = TypeVar("T")


def in_background(work: Coroutine[Any, Any, T]) -> asyncio.Task[T]:
    """Starts a task in a context of its own, or Ray would cancel it along with the request that is being served."""
    return asyncio.create_task(work, context=contextvars.Context())


class Replica:
    role: ClassVar[str]

    def __init__(self) -> None:
        # Ray forwards the real stderr to whoever started the server. Serve has pointed `sys.stderr` at a file.
        log_to(sys.__stderr__)
        self._started = time.monotonic()

    async def stats(self) -> dict[str, Any]:
        context = serve.get_replica_context()
        return {
            "role": self.role,
            "deployment": context.deployment,
            "replica": context.replica_id.unique_id,
            "node": ray.get_runtime_context().get_node_id(),
            "pid": os.getpid(),
            "uptime_s": round(time.monotonic() - self._started, 1),
        }

    async def metrics(self) -> tuple[dict[str, Any], list[Metric]]:
        return await self.stats(), collect()


class StreamingReplica(Replica):
    """A replica that streams chunks to other deployments."""

    def __init__(self) -> None:
        super().__init__()
        self._sender = Sender(serve.get_replica_context().replica_id.unique_id)

    async def feed(self, request: FeedRequest) -> AsyncGenerator[Batch, None]:
        async with aclosing(self._sender.feed(request)) as batches:
            async for batch in batches:
                yield batch

    def deliver(self, chunks: AsyncGenerator[Any, None], key: StreamKey | None) -> AsyncGenerator[Any, None]:
        """A caller with no key gets plain chunks, and a failure as the last item."""
        return self._sender.stream(key, chunks) if key else answers(chunks)
