"""Many streams in one message. These have a handle that calls a `Sender` directly; test_interruptions.py has Ray's."""

import asyncio
import pickle
import random
from collections import Counter
from types import SimpleNamespace

import pytest

from deployments.feeds import MIN_STREAMS, FeedRequest, Receiver, Sender
from endstop.protocol.errors import ReplicaLostError, RequestError
from endstop.protocol.messages import TokenChunk

LENGTH = 30


class Link:
    """A handle whose calls each have a delay of their own, so that they overtake one another."""

    def __init__(self):
        self.sender, self.num_messages, self.open = Sender("replica"), Counter(), set()
        self.breaks_feed, self.feed_lag_s = False, 0

    def options(self, method_name, stream):
        return SimpleNamespace(remote=lambda *args: Call(self._carry(method_name, *args)))

    async def _chunks(self, name):
        self.open.add(name)
        try:
            for index in range(LENGTH):
                await asyncio.sleep(0.003)
                if name == "refused" and index == LENGTH - 1:
                    raise RequestError("No.")
                yield TokenChunk((index,), finish_reason="stop" if index == LENGTH - 1 else None)
        finally:
            self.open.remove(name)

    async def _carry(self, method_name, request, key=None):
        items = self.sender.feed(request) if method_name == "feed" else self.sender.stream(key, self._chunks(request))
        delay_s = random.choice([0, 0.002, 0.01])
        try:
            async for item in items:
                self.num_messages[method_name] += 1
                if method_name == "feed" and item and self.breaks_feed:
                    raise ReplicaLostError("The connection broke.")
                await asyncio.sleep(delay_s + (self.feed_lag_s if method_name == "feed" and item else 0))
                yield pickle.loads(pickle.dumps(item))
        finally:
            await items.aclose()


class Call:
    def __init__(self, items):
        self._items = items

    def __aiter__(self):
        return self._items

    def cancel(self):
        self._closing = asyncio.ensure_future(self._items.aclose())


async def read(receiver, name, limit=None):
    token_ids = []
    chunks = receiver.stream(name)
    try:
        async for chunk in chunks:
            token_ids += chunk.token_ids
            if limit and len(token_ids) >= limit:
                break
    except (RequestError, ReplicaLostError) as error:
        return token_ids, type(error)
    finally:
        await chunks.aclose()
    return token_ids, None


async def until(condition):
    async with asyncio.timeout(20):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("count", [MIN_STREAMS - 1, 40])
async def test_every_stream_is_whole_and_in_order_and_many_share_messages(count):
    receiver = Receiver(link := Link(), "generate")
    results = await asyncio.gather(*(read(receiver, index) for index in range(count)))
    assert results == [([*range(LENGTH)], None)] * count
    if count < MIN_STREAMS:
        assert link.num_messages == {"generate": count * LENGTH}
    else:
        assert link.num_messages.total() < count * LENGTH / 2
    await until(lambda: len(asyncio.all_tasks()) == 1)  # so a replica that is draining is not kept waiting


async def test_a_stream_that_fails_or_is_closed_costs_the_others_nothing():
    receiver = Receiver(link := Link(), "generate")
    others = (read(receiver, index) for index in range(20))
    refused, closed, *whole = await asyncio.gather(read(receiver, "refused"), read(receiver, "closed", 10), *others)
    assert refused == ([*range(LENGTH - 1)], RequestError)
    assert closed[0] == [*range(len(closed[0]))]
    assert whole == [([*range(LENGTH)], None)] * 20
    await until(lambda: not link.open)


async def test_a_broken_feed_loses_the_replica_and_never_a_chunk_in_the_middle():
    receiver = Receiver(link := Link(), "generate")
    link.breaks_feed = True
    results = await asyncio.gather(*(read(receiver, index) for index in range(20)))
    assert ReplicaLostError in {error for _, error in results}
    for token_ids, error in results:
        assert token_ids == [*range(len(token_ids) if error else LENGTH)]


async def test_a_caller_that_is_far_behind_with_its_feed_does_not_take_the_replica_for_lost(monkeypatch):
    monkeypatch.setattr("deployments.feeds._MISSING_S", 0.5)
    monkeypatch.setattr("deployments.feeds._MAX_BATCH", 20)
    receiver = Receiver(link := Link(), "generate")
    link.feed_lag_s = 0.05
    assert await asyncio.gather(*(read(receiver, index) for index in range(30))) == [([*range(LENGTH)], None)] * 30


async def test_a_feed_that_reaches_another_replica_ends_at_once():
    assert [batch async for batch in Sender("this").feed(FeedRequest("other", "caller"))] == []
