"""A model's deployment: one engine in each replica."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import asdict
from typing import Any

import psutil
import ray

from deployments.calls import Failure, Handle, answers
from deployments.registry import connect
from deployments.replica import Replica
from endstop.config import ModelConfig
from endstop.messages import GenerationRequest, TokenChunk
from endstop.stages.model import Allotment, start_engine


class Model(Replica):
    role = "model"

    async def __init__(self, config: ModelConfig, registry: Handle, gpus: float, num_neighbours: int) -> None:  # type: ignore[misc]
        """`num_neighbours` is how many model replicas, this one included, may come to share the machine's memory."""
        super().__init__()
        self._name = config.name
        self._engine = await start_engine(config, connect(registry), _allotment(gpus, num_neighbours))

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenChunk | Failure, None]:
        async with aclosing(answers(self._engine.generate(request))) as chunks:
            async for chunk in chunks:
                yield chunk

    async def max_length(self) -> int:
        return self._engine.max_length

    async def stats(self) -> dict[str, Any]:
        return await super().stats() | {"model": self._name} | asdict(self._engine.stats())

    async def check_health(self) -> None:
        self._engine.check_health()


def _allotment(gpus: float, num_neighbours: int) -> Allotment:
    """Ray's figures for the node respect a container's limits, as the system's own do not."""
    node_id = ray.get_runtime_context().get_node_id()
    resources = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    limits = [resources.get("CPU"), psutil.cpu_count(logical=False)]
    if hasattr(psutil.Process, "cpu_affinity"):
        limits.append(len(psutil.Process().cpu_affinity()))
    memory_bytes = resources.get("memory") or psutil.virtual_memory().available
    return Allotment(max(1, int(min(filter(None, limits), default=1))), int(memory_bytes / num_neighbours), gpus)
