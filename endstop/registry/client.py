"""A process's own view of the registry."""

import asyncio
from collections.abc import Awaitable, Callable
from typing import Any

from endstop.registry.once import OnceCache
from endstop.registry.recipe import Recipe, T

_MAX_BYTES = 256 << 20
_LEAST_ENTRY_BYTES = 512 << 10  # a live object may be far larger than its description


class RegistryClient:
    """Keeps the live objects last used, so that a warm request never leaves its process to ask."""

    def __init__(self, fetch: Callable[[Recipe[Any]], Awaitable[bytes]]) -> None:
        self._fetch = fetch
        self._entries: OnceCache[tuple[Any, int]] = OnceCache(_MAX_BYTES, lambda entry: entry[1])

    async def get(self, recipe: Recipe[T]) -> T:
        value: T = (await self._entries.get(recipe, lambda: self._load(recipe)))[0]
        return value

    async def _load(self, recipe: Recipe[T]) -> tuple[T, int]:
        data = await self._fetch(recipe)
        return await asyncio.to_thread(recipe.load, data), max(len(data), _LEAST_ENTRY_BYTES)
