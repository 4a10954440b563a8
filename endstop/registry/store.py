"""The registry proper: one for the cluster, holding each entry as bytes."""

import asyncio
import hashlib
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

from endstop.registry.client import RegistryClient
from endstop.registry.disk import DiskCache
from endstop.registry.once import OnceCache
from endstop.registry.recipe import KINDS, Recipe, T
from endstop.registry.workers import COMPILE_LIMITS, WorkerPool

_MEMORY_BYTES = 256 << 20
_DISK_BYTES = 2 << 30


def entry_key(recipe: Recipe[Any]) -> str:
    description = json.dumps([recipe.version, recipe.inputs()], sort_keys=True)
    return f"{recipe.kind}-{hashlib.sha256(description.encode()).hexdigest()}"


class RegistryStore:
    def __init__(self, cache_dir: Path, compilers: WorkerPool | None = None) -> None:
        self._memory: OnceCache[bytes] = OnceCache(_MEMORY_BYTES, len)
        self._disk = DiskCache(cache_dir / "registry", _DISK_BYTES)
        self._counts = {kind: {"builds": 0, "hits": 0, "disk_hits": 0} for kind in KINDS}
        self._compilers = compilers or WorkerPool(COMPILE_LIMITS)
        self.client = RegistryClient(self.fetch)

    async def get(self, recipe: Recipe[T]) -> T:
        return await self.client.get(recipe)

    async def compile(self, function: Callable[..., T], *args: Any) -> T:
        return await self._compilers.run(function, *args)

    async def fetch(self, recipe: Recipe[Any]) -> bytes:
        key = await asyncio.to_thread(entry_key, recipe)
        is_hit = key in self._memory
        data = await self._memory.get(key, lambda: self._read_or_build(key, recipe))
        self._counts[recipe.kind]["hits"] += is_hit
        return data

    def counts(self) -> dict[str, dict[str, int]]:
        return {kind: dict(counts) for kind, counts in self._counts.items()}

    def close(self) -> None:
        self._compilers.close()

    async def _read_or_build(self, key: str, recipe: Recipe[Any]) -> bytes:
        if (data := await asyncio.to_thread(self._disk.read, key)) is not None:
            self._counts[recipe.kind]["disk_hits"] += 1
            return data
        data = await recipe.build(self)
        self._counts[recipe.kind]["builds"] += 1
        await asyncio.to_thread(self._disk.write, key, data)
        return data
