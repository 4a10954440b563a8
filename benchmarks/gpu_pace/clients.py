"""Keeps a number of chat streams open against a server, and measures a stretch of time in the middle.

The clients share the server's cores, so they only note when bytes arrive, and parse them after the run.
"""

import asyncio
import json
import random
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import aiohttp

from benchmarks.load import Body


@dataclass
class Stream:
    body: Body
    times: list[float] = field(default_factory=list)  # at which each piece arrived
    pieces: list[bytes] = field(default_factory=list)

    def read(self) -> tuple[str, int]:
        """Returns the reply's text and its number of tokens."""
        lines = b"".join(self.pieces).splitlines()
        events = [json.loads(line[5:]) for line in lines if line.startswith(b"data: {")]
        if not events or not events[-1].get("usage"):
            raise RuntimeError(f"A stream failed: {lines[-4:]}")
        text = "".join(choice["delta"].get("content") or "" for event in events for choice in event["choices"])
        return text, events[-1]["usage"]["completion_tokens"]


@dataclass(frozen=True)
class Measurement:
    streams: list[Stream]
    start: float
    end: float
    cpu_s: dict[str, float]  # by process, between the two

    def num_tokens(self) -> float:
        """A stream that lies partly outside the measured time counts in proportion."""
        total = 0.0
        for stream in self.streams:
            first, last = stream.times[0], stream.times[-1] + 1e-9
            total += stream.read()[1] * max(0, min(last, self.end) - max(first, self.start)) / (last - first)
        return total

    def gaps_s(self) -> list[float]:
        pairs = (pair for stream in self.streams for pair in pairwise(stream.times))
        return [later - earlier for earlier, later in pairs if self.start <= later <= self.end]


async def measure(
    url: str, bodies: Iterator[Body], num_streams: int, seconds: float, read_cpu: Callable[[], dict[str, float]]
) -> Measurement:
    """The clients start over a third of `seconds`, and the measurement begins after twice that."""
    streams: list[Stream] = []
    is_over = False

    async def client(session: aiohttp.ClientSession) -> None:
        await asyncio.sleep(random.uniform(0, seconds / 3))
        while not is_over:
            streams.append(await stream_once(session, url, next(bodies)))

    async with new_session() as session, asyncio.TaskGroup() as clients:
        for _ in range(num_streams):
            clients.create_task(client(session))
        await asyncio.sleep(2 * seconds / 3)
        before, start = read_cpu(), time.perf_counter()
        await asyncio.sleep(seconds)
        after, end, is_over = read_cpu(), time.perf_counter(), True
    return Measurement(streams, start, end, {name: after[name] - before.get(name, 0) for name in after})


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=600))


async def stream_once(session: aiohttp.ClientSession, url: str, body: Body) -> Stream:
    stream = Stream(body)
    options: dict[str, Any] = {"stream": True, "stream_options": {"include_usage": True}}
    async with session.post(f"{url}/v1/chat/completions", json=body | options) as response:
        if response.status != 200:
            raise RuntimeError(f"{response.url} answered {response.status}: {await response.text()}")
        async for piece in response.content.iter_any():
            stream.times.append(time.perf_counter())
            stream.pieces.append(piece)
    return stream
