"""A model's deployment: one engine in each replica."""

import asyncio
import logging
from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from typing import Any, cast

import psutil
import ray

from deployments.calls import Failure, Handle, answer, answers
from deployments.registry import connect
from deployments.replica import Replica
from endstop.config import ModelConfig
from endstop.engines.protocol import Engine, Pooler
from endstop.errors import ConfigError, RequestError
from endstop.messages import GenerationRequest, PoolingRequest, TokenChunk, Vectors
from endstop.stages.model import Allotment, start_engine

logger = logging.getLogger("endstop")


class Model(Replica):
    role = "model"

    async def __init__(self, config: ModelConfig, registry: Handle, gpus: float, num_neighbours: int) -> None:  # type: ignore[misc]
        """`num_neighbours` is how many model replicas, this one included, may come to share the machine's memory."""
        super().__init__()
        self._name = config.name
        self._gpu_ids = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
        self._engine: Engine | Pooler | RequestError
        try:
            self._engine = await start_engine(config, connect(registry), _allotment(gpus, num_neighbours))
        except ConfigError as error:
            if config.autoscaling.min_replicas > 0:
                raise
            # A request woke this replica. If it died, Ray would leave that request waiting for another, for ever.
            message = f"The model {config.name} cannot be loaded: {error}"
            logger.error(message)
            self._engine = RequestError(message, code="unavailable", status=503)

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenChunk | Failure, None]:
        if isinstance(self._engine, RequestError):
            yield self._engine
            return
        async with aclosing(answers(cast(Engine, self._engine).generate(request))) as chunks:
            async for chunk in chunks:
                yield chunk

    async def pool(self, request: PoolingRequest) -> Vectors | Failure:
        """Preprocess has seen to it that a model gets only the requests of its task."""
        if isinstance(self._engine, RequestError):
            return self._engine
        return await answer(cast(Pooler, self._engine).pool(request))

    async def max_length(self) -> int | Failure:
        return self._engine if isinstance(self._engine, RequestError) else self._engine.max_length

    async def stats(self) -> dict[str, Any]:
        engine = self._engine
        state = {"error": engine.message} if isinstance(engine, RequestError) else asdict(engine.stats())
        return await super().stats() | {"model": self._name, "gpu_ids": self._gpu_ids} | state

    async def check_health(self) -> None:
        if not isinstance(self._engine, RequestError):
            self._engine.check_health()

    async def __del__(self) -> None:
        """Serve awaits this once the replica has drained."""
        if (engine := getattr(self, "_engine", None)) and not isinstance(engine, RequestError):
            await asyncio.to_thread(engine.close)


def _allotment(gpus: float, num_neighbours: int) -> Allotment:
    """Ray's figures for the node respect a container's limits, as the system's own do not."""
    node_id = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    limits = [resources.get("CPU"), psutil.cpu_count(logical=False)]
    if hasattr(psutil.Process, "cpu_affinity"):
        limits.append(len(psutil.Process().cpu_affinity()))
    memory_bytes = resources.get("memory") or psutil.virtual_memory().available
    return Allotment(max(1, int(min(filter(None, limits), default=1))), int(memory_bytes / num_neighbours), gpus)
