"""The registry's deployment, which also holds stored responses and tenants' usage, and the way to it."""

import asyncio
from typing import Any

from deployments.calls import Failure, Handle, answer, call
from deployments.replica import Replica
from endstop.config.server import ServerConfig
from endstop.protocol.errors import ReplicaLostError
from endstop.registry.client import RegistryClient
from endstop.registry.recipe import Recipe
from endstop.stages.registry import open_registry
from endstop.stages.response_store import ResponseStore
from endstop.stages.usage_ledger import Standing, Usage, UsageLedger

_RESTART_POLL_S = 0.5
_RESTART_POLLS = 60


class Registry(Replica):
    role = "registry"

    def __init__(self, config: ServerConfig) -> None:
        super().__init__()
        self._store = open_registry(config)
        self._responses = ResponseStore(config)
        self._ledger = UsageLedger()

    async def fetch(self, recipe: Recipe[Any]) -> bytes | Failure:
        return await answer(self._store.fetch(recipe))

    async def responses(self, method_name: str, *args: Any) -> Any:
        """Calls a method of the `ResponseStore`."""
        return await answer(getattr(self._responses, method_name)(*args))

    async def exchange_usage(self, replica: str, report: dict[str, Usage]) -> dict[str, Standing]:
        return await self._ledger.exchange(replica, report)

    async def stats(self) -> dict[str, Any]:
        return await super().stats() | {"counts": self._store.counts()}


def connect(registry: Handle) -> RegistryClient:
    async def fetch(recipe: Recipe[Any]) -> bytes:
        for _ in range(_RESTART_POLLS):
            try:
                return bytes(await call(registry.fetch, recipe))
            except ReplicaLostError:
                await asyncio.sleep(_RESTART_POLL_S)
        raise ReplicaLostError("The registry does not answer.")

    return RegistryClient(fetch)
