"""Loads a replica's LoRA adapters when they are first asked for, and drops the least recently used."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from typing import Generic, TypeVar
from weakref import WeakValueDictionary

from cachetools import LRUCache

from endstop import metrics
from endstop.protocol.errors import ConfigError, RequestError
from endstop.protocol.messages import Adapter

T = TypeVar("T")

logger = logging.getLogger(__name__)


class AdapterCache(Generic[T]):
    """Keeps up to `size` adapters. One that is dropped lives on for as long as a request holds it."""

    def __init__(self, load: Callable[[Adapter], Awaitable[T]], size: int) -> None:
        self._load = load
        self._recent: LRUCache[str, T] = LRUCache(size)
        self._alive: WeakValueDictionary[str, T] = WeakValueDictionary()
        self._loading: dict[str, asyncio.Task[T]] = {}

    async def get(self, adapter: Adapter) -> T:
        if (loaded := self._alive.get(adapter.digest)) is None:
            if adapter.digest not in self._loading:
                self._loading[adapter.digest] = asyncio.create_task(self._load_once(adapter))
            loaded = await asyncio.shield(self._loading[adapter.digest])
        self._recent[adapter.digest] = loaded
        return loaded

    async def _load_once(self, adapter: Adapter) -> T:
        try:
            loaded = self._alive[adapter.digest] = await self._load(adapter)
        except (ConfigError, OSError) as error:
            logger.error("%s", error)
            message = f"The adapter {adapter.name} cannot be loaded. The server's log has the cause."
            raise RequestError(message, "model", "unavailable", 503) from error
        finally:
            del self._loading[adapter.digest]
        metrics.ADAPTER_LOADS.inc()
        return loaded
