"""The registry itself. There is one for the cluster, and it holds each entry as bytes."""

import asyncio
import logging
from pathlib import Path
from typing import Any

from cachetools import TTLCache

from endstop.protocol.errors import RequestError
from endstop.registry.client import RegistryClient
from endstop.registry.disk import DiskCache
from endstop.registry.once import OnceCache
from endstop.registry.recipe import KINDS, Recipe, code_fingerprint
from endstop.registry.workers import WorkerPool

logger = logging.getLogger(__name__)

READ_CPU_S = 300
_READER_LINGER_S = 3  # long enough to read the next model without importing transformers again
_MEMORY_BYTES = 256 << 20
_DISK_BYTES = 2 << 30
_MAX_REFUSALS = 4096
_REFUSAL_TTL_S = 3600  # a build that just missed its time limit may make it on a quieter machine


class RegistryStore:
    """Finds each recipe's bytes in memory or on disk, or else builds them, once however many callers race."""

    def __init__(self, cache_dir: Path, compilers: WorkerPool) -> None:
        """`compilers` runs the builds of what clients send, under the config's limits."""
        code_fingerprint()  # of the code that is running, even if it is upgraded on disk later
        self.compilers = compilers
        self.readers = WorkerPool(READ_CPU_S, linger_s=_READER_LINGER_S)  # for the builds that read a model's files
        self.client = RegistryClient(self.fetch)
        self._memory: OnceCache[bytes] = OnceCache(_MEMORY_BYTES, len)
        self._disk = DiskCache(cache_dir / "registry", _DISK_BYTES)
        self._refusals: TTLCache[str, tuple[Any, ...]] = TTLCache(_MAX_REFUSALS, _REFUSAL_TTL_S)
        self._counts = {kind: {"builds": 0, "hits": 0, "disk_hits": 0} for kind in KINDS}

    async def fetch(self, recipe: Recipe[Any]) -> bytes:
        """Returns the recipe's bytes. A build that was refused as the client's fault is refused again at no cost."""
        key = await asyncio.to_thread(recipe.entry_key)
        if refusal := self._refusals.get(key):
            self._counts[recipe.kind]["hits"] += 1
            raise RequestError(*refusal)
        is_hit = key in self._memory
        data = await self._memory.get(key, lambda: self._read_or_build(key, recipe))
        self._counts[recipe.kind]["hits"] += is_hit
        return data

    def counts(self) -> dict[str, dict[str, int]]:
        return {kind: dict(counts) for kind, counts in self._counts.items()}

    def close(self) -> None:
        self.compilers.close()
        self.readers.close()

    async def _read_or_build(self, key: str, recipe: Recipe[Any]) -> bytes:
        if (data := await asyncio.to_thread(self._read, key, recipe)) is not None:
            self._counts[recipe.kind]["disk_hits"] += 1
            return data
        try:
            data = await recipe.build(self)
        except RequestError as error:
            if error.status < 500:
                self._refusals[key] = error.message, error.param, error.code, error.status
            raise
        self._counts[recipe.kind]["builds"] += 1
        await asyncio.to_thread(self._disk.write, key, data)
        return data

    def _read(self, key: str, recipe: Recipe[Any]) -> bytes | None:
        """Returns the entry on disk, if there is one and the recipe can load it."""
        if (data := self._disk.read(key)) is None:
            return None
        try:
            recipe.load(data)
        except Exception as error:
            logger.warning("The cache entry %s cannot be loaded (%s), and will be rebuilt.", key, type(error).__name__)
            return None
        return data
