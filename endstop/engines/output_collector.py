"""Carries one request's chunks from an engine's thread to the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator

from endstop.protocol.messages import TokenChunk


class OutputCollector:
    """Delivers the first and the last chunk at once, and joins those between into one for each interval.

    A message between replicas costs more CPU than a small model's token does. The writer never waits for the reader,
    and does not wake the event loop while the reader is pausing.
    """

    def __init__(self, interval_s: float) -> None:
        self._interval_s = self._least_interval_s = interval_s
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._wake = asyncio.Event()
        self._chunks: list[TokenChunk] = []
        self._error: Exception | None = None
        self._is_reader_starved = True

    def stretch(self, interval_s: float) -> None:
        """Uses this interval from now on if it is the longer. A reader that asked for every chunk still gets them."""
        self._interval_s = self._least_interval_s and max(self._least_interval_s, interval_s)

    def put(self, item: TokenChunk | Exception) -> None:
        """May be called from any thread. An exception is raised to the reader after the chunks before it."""
        with self._lock:
            if isinstance(item, Exception):
                self._error = item
            else:
                self._chunks.append(item)
            if isinstance(item, Exception) or item.finish_reason or self._is_reader_starved:
                self._is_reader_starved = False
                with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is reading
                    self._loop.call_soon_threadsafe(self._wake.set)

    async def read(self) -> AsyncGenerator[TokenChunk, None]:
        while True:
            await self._wake.wait()
            self._wake.clear()
            with self._lock:
                chunks, self._chunks = self._chunks, []
                error = self._error
                self._is_reader_starved = not chunks
            if chunks:
                yield TokenChunk.join(chunks)
                if chunks[-1].finish_reason:
                    return
                self._loop.call_later(self._interval_s, self._wake.set)
            if error:
                raise error
