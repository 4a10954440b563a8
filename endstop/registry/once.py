"""A bounded cache in which racing callers share one build."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from cachetools import LRUCache

V = TypeVar("V")


class OnceCache(Generic[V]):
    """For any threads and event loops. A build goes on when its callers give up, and a failed one is not remembered."""

    def __init__(self, capacity: int, size_of: Callable[[V], int] | None = None) -> None:
        self._lock = threading.Lock()
        self._values: LRUCache[Hashable, V] = LRUCache(capacity, size_of)
        self._builds: dict[Hashable, tuple[asyncio.Future[V], Future[None]]] = {}  # each with a signal for any loop

    def __contains__(self, key: Hashable) -> bool:
        with self._lock:
            return key in self._values or key in self._builds

    async def get(self, key: Hashable, build: Callable[[], Awaitable[V]]) -> V:
        while True:
            with self._lock:
                if key in self._values:
                    return self._values[key]
                if key not in self._builds:
                    self._start(key, build)
                task, ended = self._builds[key]
            await asyncio.shield(asyncio.wrap_future(ended))
            if not task.cancelled():  # or else the loop that ran it has closed, and this one takes over
                return task.result()

    def _start(self, key: Hashable, build: Callable[[], Awaitable[V]]) -> None:
        task = asyncio.ensure_future(build())
        self._builds[key] = task, Future()
        task.add_done_callback(lambda _: self._finish(key))

    def _finish(self, key: Hashable) -> None:
        with self._lock:
            task, ended = self._builds.pop(key)
            has_value = not task.cancelled() and task.exception() is None
            if has_value and self._values.getsizeof(task.result()) <= self._values.maxsize:
                self._values[key] = task.result()
        ended.set_result(None)
