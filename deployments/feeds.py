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
_MISSING_S = 10.0


class Ticket(NamedTuple):
    """Names a stream to the replica that serves it."""

    caller: str
    stream_id: int


class FeedRequest(NamedTuple):
    """The router sends this to the replica that it names."""

    replica: str
    caller: str


class Envelope(NamedTuple):
    """What a stream's own call yields."""

    replica: str
    number: int
    item: Chunk | Failure
    wants_feed: bool


class _Outbox:
    def __init__(self) -> None:
        self.batch: Batch = []
        self.wake = asyncio.Event()


class Sender:
    """The side that makes the chunks. A replica has one."""

    def __init__(self, replica: str) -> None:
        self._replica = replica
        self._num_streams: Counter[str] = Counter()  # by caller
        self._outboxes: dict[str, _Outbox] = {}  # for the callers that have a feed

    async def stream(self, ticket: Ticket, chunks: AsyncGenerator[Any, None]) -> AsyncGenerator[Envelope, None]:
        """Serves a stream's own call."""
        caller, numbers = ticket.caller, itertools.count()
        self._num_streams[caller] += 1
        try:
            async with contextlib.aclosing(answers(chunks)) as items:
                async for item in items:
                    number, outbox = next(numbers), self._outboxes.get(caller)
                    if outbox and number and not isinstance(item, Exception) and not item.finish_reason:
                        outbox.batch.append((ticket.stream_id, number, item))
                        outbox.wake.set()
                    else:
                        wants_feed = outbox is None and self._num_streams[caller] >= MIN_STREAMS
                        yield Envelope(self._replica, number, item, wants_feed)
        finally:
            self._num_streams -= Counter([caller])
            if caller in self._outboxes and not self._num_streams[caller]:
                self._outboxes[caller].wake.set()

    async def feed(self, request: FeedRequest) -> AsyncGenerator[Batch, None]:
        """Serves a feed. Its first batch is empty, and tells the caller that chunks may now come this way."""
        if request.replica != self._replica or request.caller in self._outboxes:
            return
        yield []
        outbox = self._outboxes[request.caller] = _Outbox()
        try:
            while self._num_streams[request.caller] or outbox.batch:
                if not outbox.batch:
                    await outbox.wake.wait()
                    await asyncio.sleep(_GATHER_S)
                outbox.wake.clear()
                batch, outbox.batch = outbox.batch[:_MAX_BATCH], outbox.batch[_MAX_BATCH:]
                if batch:
                    yield batch
        finally:
            del self._outboxes[request.caller]


class _Inbox:
    """One stream's chunks that have arrived and have yet to be read."""

    def __init__(self) -> None:
        self.replica: str | None = None
        self.chunks: dict[int, Any] = {}  # by number
        self.error: Exception | None = None
        self.has_call_ended = False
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
        self._inboxes: dict[int, _Inbox] = {}
        self._feeds: dict[str, asyncio.Task[None]] = {}  # by replica

    async def stream(self, request: Any) -> AsyncGenerator[Any, None]:
        """Yields a request's chunks in order, joined if the reader is behind. Closing it cancels the call."""
        stream_id, number = next(self._stream_ids), 0
        inbox = self._inboxes[stream_id] = _Inbox()
        call = asyncio.create_task(self._read_call(request, Ticket(self._caller, stream_id), inbox))
        try:
            while True:
                chunks = []
                while number in inbox.chunks and not isinstance(inbox.chunks[number], Exception):
                    chunks.append(inbox.chunks.pop(number))
                    number += 1
                if chunks:
                    yield chunks[0] if len(chunks) == 1 else chunks[0].join(chunks)
                elif inbox.has_call_ended and not inbox.chunks:
                    return
                elif error := inbox.chunks.get(number) or inbox.error:
                    raise error
                else:
                    inbox.wake.clear()
                    await inbox.wake.wait()
        finally:
            del self._inboxes[stream_id]
            call.cancel()

    async def _read_call(self, request: Any, ticket: Ticket, inbox: _Inbox) -> None:
        try:
            async with contextlib.aclosing(stream(self._method, request, ticket)) as envelopes:
                async for replica, number, item, wants_feed in envelopes:
                    inbox.replica, inbox.chunks[number] = replica, item
                    inbox.wake.set()
                    if wants_feed and replica not in self._feeds:
                        # In a context of its own, or Ray would cancel it along with this request.
                        self._feeds[replica] = asyncio.create_task(
                            self._read_feed(replica), context=contextvars.Context()
                        )
        except Exception as error:
            inbox.fail(error)
            return
        inbox.has_call_ended = True
        inbox.wake.set()
        await asyncio.sleep(_MISSING_S)
        inbox.fail(ReplicaLostError("Some of the stream's chunks never came."))

    async def _read_feed(self, replica: str) -> None:
        has_opened = False
        try:
            async for batch in stream(self._feed_method, FeedRequest(replica, self._caller)):
                has_opened = True
                for stream_id, number, chunk in batch:
                    if inbox := self._inboxes.get(stream_id):
                        inbox.chunks[number] = chunk
                        inbox.wake.set()
        except Exception as error:
            for inbox in self._inboxes.values():
                if has_opened and inbox.replica == replica:  # a batch may have been lost
                    inbox.fail(ReplicaLostError(str(error)))
        if not has_opened:
            await asyncio.sleep(_REOPEN_S)
        del self._feeds[replica]
