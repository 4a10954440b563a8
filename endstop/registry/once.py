"""A bounded cache in which racing callers share one build."""

import asyncio
import contextlib
import threading
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable
from concurrent.futures import Future
from typing import Generic, TypeVar

from cachetools import LRUCache

V = TypeVar("V")

_GRACE_S = 0.25  # for a build that has lost its callers. Most end sooner, and stopping one costs a worker process.


class OnceCache(Generic[V]):
    """Callers may be on any threads and event loops. A build is cancelled once all of them have given up.

    A failed build is not remembered.
    """

    def __init__(self, capacity: int, size_of: Callable[[V], int] | None = None) -> None:
        self._lock = threading.Lock()
        self._values: LRUCache[Hashable, V] = LRUCache(capacity, size_of)
        self._builds: dict[Hashable, tuple[asyncio.Future[V], Future[None]]] = {}  # each with a signal for any loop
        self._num_callers: Counter[asyncio.Future[V]] = Counter()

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
                self._num_callers[task] += 1
            try:
                await asyncio.shield(asyncio.wrap_future(ended))
            finally:
                self._leave(task)
            if not task.cancelled():  # or else it was given up, or its loop has closed, and this caller builds again
                return task.result()

    def _start(self, key: Hashable, build: Callable[[], Awaitable[V]]) -> None:
        task = asyncio.ensure_future(build())
        self._builds[key] = task, Future()
        task.add_done_callback(lambda _: self._finish(key))

    def _leave(self, task: asyncio.Future[V]) -> None:
        with self._lock:
            self._num_callers[task] -= 1
            if self._num_callers[task]:
                return
            del self._num_callers[task]
        if not task.done():
            loop = task.get_loop()
            with contextlib.suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(loop.call_later, _GRACE_S, self._cancel_if_unwanted, task)

    def _cancel_if_unwanted(self, task: asyncio.Future[V]) -> None:
        with self._lock:
            if task not in self._num_callers:
                task.cancel()

    def _finish(self, key: Hashable) -> None:
        with self._lock:
            task, ended = self._builds.pop(key)
            has_value = not task.cancelled() and task.exception() is None
            if has_value and self._values.getsizeof(task.result()) <= self._values.maxsize:
                self._values[key] = task.result()
        ended.set_result(None)
