"""Carries the chunks of many streams in one message, since a message between replicas costs far more than a chunk.

Each stream is still a call of its own, which Ray routes, counts, cancels and fails. A caller that has many at one
replica also opens a "feed" to it: one more streaming call, over which that replica sends their chunks in batches. A
stream's first and last chunks keep to its own call, so they wait for no batch. Chunks are numbered, and put back
in order.
"""

import asyncio
import contextlib
import contextvars
import itertools
import uuid
from collections import Counter
from collections.abc import AsyncGenerator
from typing import Any, NamedTuple

from deployments.calls import Failure, Handle, answers, stream
from endstop.protocol.errors import ReplicaLostError
from endstop.protocol.messages import TextChunk, TokenChunk

Chunk = TokenChunk | TextChunk
Batch = list[tuple[int, int, Chunk]]  # each with its stream's id, and its number in that stream

MIN_STREAMS = 8  # from one caller, for a feed to be opened. It ends when none is left.
_GATHER_S = 0.002
_MAX_BATCH = 512
_REOPEN_S = 1.0  # no feed can be opened to a replica that is draining
_MISSING_S = 10.0  # for which a feed may bring nothing while a finished stream still lacks chunks


class StreamKey(NamedTuple):
    """Names a stream to the replica that serves it."""

    caller: str
    stream_id: int


class FeedRequest(NamedTuple):
    """The router sends this to the replica that it names."""

    replica: str
    caller: str


class StreamMessage(NamedTuple):
    """What a stream's own call yields."""

    replica: str
    number: int
    item: Chunk | Failure
    wants_feed: bool


class _SendBuffer:
    def __init__(self) -> None:
        self.batch: Batch = []
        self.wake = asyncio.Event()


class Sender:
    """The side that makes the chunks. A replica has one."""

    def __init__(self, replica: str) -> None:
        self._replica = replica
        self._num_streams: Counter[str] = Counter()  # by caller
        self._buffers: dict[str, _SendBuffer] = {}  # for the callers that have a feed

    async def stream(self, key: StreamKey, chunks: AsyncGenerator[Any, None]) -> AsyncGenerator[StreamMessage, None]:
        """Serves a stream's own call."""
        caller, numbers = key.caller, itertools.count()
        self._num_streams[caller] += 1
        try:
            async with contextlib.aclosing(answers(chunks)) as items:
                async for item in items:
                    number, buffer = next(numbers), self._buffers.get(caller)
                    if buffer and number and not isinstance(item, Exception) and not item.finish_reason:
                        buffer.batch.append((key.stream_id, number, item))
                        buffer.wake.set()
                    else:
                        wants_feed = buffer is None and self._num_streams[caller] >= MIN_STREAMS
                        yield StreamMessage(self._replica, number, item, wants_feed)
        finally:
            self._num_streams -= Counter([caller])
            if caller in self._buffers and not self._num_streams[caller]:
                self._buffers[caller].wake.set()

    async def feed(self, request: FeedRequest) -> AsyncGenerator[Batch, None]:
        """Serves a feed. Its first batch is empty, and tells the caller that chunks may now come this way."""
        if request.replica != self._replica or request.caller in self._buffers:
            return
        yield []
        buffer = self._buffers[request.caller] = _SendBuffer()
        try:
            while self._num_streams[request.caller] or buffer.batch:
                if not buffer.batch:
                    await buffer.wake.wait()
                    await asyncio.sleep(_GATHER_S)
                buffer.wake.clear()
                batch, buffer.batch = buffer.batch[:_MAX_BATCH], buffer.batch[_MAX_BATCH:]
                if batch:
                    yield batch
        finally:
            del self._buffers[request.caller]


class _ReceiveBuffer:
    """One stream's chunks that have arrived and have yet to be read."""

    def __init__(self) -> None:
        self.replica: str | None = None
        self.chunks: dict[int, Any] = {}  # by number
        self.error: Exception | None = None
        self.has_call_ended = False
        self.broken_feeds: set[str] = set()  # by replica, while this stream's own is not yet known
        self.wake = asyncio.Event()

    def fail(self, error: Exception) -> None:
        self.error = self.error or error
        self.wake.set()


class Receiver:
    """The side that asks for the chunks. A caller has one for each deployment that it streams from."""

    def __init__(self, handle: Handle, method_name: str) -> None:
        self._method = handle.options(method_name=method_name, stream=True)
        self._feed_method = handle.options(method_name="feed", stream=True)
        self._caller = uuid.uuid4().hex
        self._stream_ids = itertools.count()
        self._buffers: dict[int, _ReceiveBuffer] = {}
        self._feeds: dict[str, asyncio.Task[None]] = {}  # by replica
        self._num_batches: Counter[str | None] = Counter()  # that each of those has brought

    async def stream(self, request: Any) -> AsyncGenerator[Any, None]:
        """Yields a request's chunks in order, joined if the reader is behind. Closing it cancels the call."""
        stream_id, number = next(self._stream_ids), 0
        buffer = self._buffers[stream_id] = _ReceiveBuffer()
        call = asyncio.create_task(self._read_call(request, StreamKey(self._caller, stream_id), buffer))
        try:
            while True:
                chunks = []
                while number in buffer.chunks and not isinstance(buffer.chunks[number], Exception):
                    chunks.append(buffer.chunks.pop(number))
                    number += 1
                if chunks:
                    yield chunks[0] if len(chunks) == 1 else chunks[0].join(chunks)
                elif buffer.has_call_ended and not buffer.chunks:
                    return
                elif error := buffer.chunks.get(number) or buffer.error:
                    raise error
                else:
                    buffer.wake.clear()
                    await buffer.wake.wait()
        finally:
            del self._buffers[stream_id]
            call.cancel()

    def fail_unanswered(self, error: Exception) -> None:
        """Fails the streams that no replica has sent anything for."""
        for buffer in self._buffers.values():
            if buffer.replica is None:
                buffer.fail(error)

    async def _read_call(self, request: Any, key: StreamKey, buffer: _ReceiveBuffer) -> None:
        try:
            async with contextlib.aclosing(stream(self._method, request, key)) as messages:
                async for replica, number, item, wants_feed in messages:
                    buffer.replica, buffer.chunks[number] = replica, item
                    buffer.wake.set()
                    if replica in buffer.broken_feeds:
                        raise ReplicaLostError("The replica's feed broke.")
                    if wants_feed and replica not in self._feeds:
                        # In a context of its own, or Ray would cancel it along with this request.
                        self._feeds[replica] = asyncio.create_task(
                            self._read_feed(replica), context=contextvars.Context()
                        )
        except Exception as error:
            buffer.fail(error)
            return
        buffer.has_call_ended = True
        buffer.wake.set()
        num_seen = -1
        while num_seen != self._num_batches[buffer.replica]:  # an overloaded caller is only behind with its feed
            num_seen = self._num_batches[buffer.replica]
            await asyncio.sleep(_MISSING_S)
        buffer.fail(ReplicaLostError("Some of the stream's chunks never came."))

    async def _read_feed(self, replica: str) -> None:
        has_opened = False
        try:
            async for batch in stream(self._feed_method, FeedRequest(replica, self._caller)):
                has_opened = True
                self._num_batches[replica] += 1
                for stream_id, number, chunk in batch:
                    if buffer := self._buffers.get(stream_id):
                        buffer.chunks[number] = chunk
                        buffer.wake.set()
        except Exception as error:
            for buffer in self._buffers.values() if has_opened else ():  # a batch may have been lost
                buffer.broken_feeds.add(replica)
                if buffer.replica == replica:
                    buffer.fail(ReplicaLostError(str(error)))
        if not has_opened:
            await asyncio.sleep(_REOPEN_S)
        del self._feeds[replica], self._num_batches[replica]
