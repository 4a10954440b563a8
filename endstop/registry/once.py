"""A bounded cache in which racing callers share one build."""

import asyncio
from collections.abc import Awaitable, Callable, Hashable
from typing import Generic, TypeVar

from cachetools import LRUCache

V = TypeVar("V")


class OnceCache(Generic[V]):
    """For one event loop. A build goes on when its callers give up, and a failed one is not remembered."""

    def __init__(self, capacity: int, size_of: Callable[[V], int] | None = None) -> None:
        self._values: LRUCache[Hashable, V] = LRUCache(capacity, size_of)
        self._builds: dict[Hashable, asyncio.Task[V]] = {}

    def __contains__(self, key: Hashable) -> bool:
        return key in self._values or key in self._builds

    async def get(self, key: Hashable, build: Callable[[], Awaitable[V]]) -> V:
        if key in self._values:
            return self._values[key]
        if key not in self._builds:
            task = self._builds[key] = asyncio.create_task(self._build(key, build))
            task.add_done_callback(lambda done: done.cancelled() or done.exception())  # nobody may be left to read it
        return await asyncio.shield(self._builds[key])

    async def _build(self, key: Hashable, build: Callable[[], Awaitable[V]]) -> V:
        try:
            value = await build()
            if self._values.getsizeof(value) <= self._values.maxsize:
                self._values[key] = value
            return value
        finally:
            del self._builds[key]
