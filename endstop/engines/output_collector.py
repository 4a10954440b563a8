"""Carries one request's chunks from an engine's thread to the event loop."""

import asyncio
import contextlib
import threading
from collections.abc import AsyncGenerator

from endstop.protocol.messages import TokenChunk


class OutputCollector:
    """A queue of one request's chunks, which delivers the first and last at once and merges the rest by interval.

    A message between replicas costs more CPU than a small model's token does. The writer never waits for the reader,
    and does not wake the event loop while the reader is pausing.
    """

    def __init__(self, interval_s: float) -> None:
        self._interval_s = self._min_interval_s = interval_s
        self._loop = asyncio.get_running_loop()
        self._lock = threading.Lock()
        self._wake = asyncio.Event()
        self._chunks: list[TokenChunk] = []
        self._error: Exception | None = None
        self._is_reader_waiting = True

    def stretch(self, interval_s: float) -> None:
        """Sets the interval between deliveries, but never below the one that the collector was made with.

        If that was 0, the reader asked for every chunk, and the interval stays 0.
        """
        if self._min_interval_s:
            self._interval_s = max(self._min_interval_s, interval_s)

    def put(self, item: TokenChunk | Exception) -> None:
        """Adds a chunk or an error, from any thread. The reader gets an error after the chunks that came before it."""
        with self._lock:
            if isinstance(item, Exception):
                self._error = item
            else:
                self._chunks.append(item)
            if isinstance(item, Exception) or item.finish_reason or self._is_reader_waiting:
                self._is_reader_waiting = False
                with contextlib.suppress(RuntimeError):  # the loop has closed, so nobody is reading
                    self._loop.call_soon_threadsafe(self._wake.set)

    async def read(self) -> AsyncGenerator[TokenChunk, None]:
        """Yields merged chunks up to the one with a finish reason, or raises the error that was put."""
        while True:
            await self._wake.wait()
            self._wake.clear()
            with self._lock:
                chunks, self._chunks = self._chunks, []
                error = self._error
                self._is_reader_waiting = not chunks
            if chunks:
                yield TokenChunk.join(chunks)
                if chunks[-1].finish_reason:
                    return
                self._loop.call_later(self._interval_s, self._wake.set)
            if error:
                raise error
