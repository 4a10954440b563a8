"""A model's deployment, and its prefill pool's: one engine in each replica."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any, NamedTuple

import psutil
import ray
from ray import serve

from deployments.calls import Failure, Handle, answer, answers, ask_every_replica, call, stream
from deployments.downloads import fetch_on_every_node
from deployments.feeds import StreamKey
from deployments.ray_internals import sibling_handle
from deployments.registry import connect
from deployments.replica import StreamingReplica, in_background
from endstop.config.model import ModelConfig
from endstop.config.server import ServerConfig
from endstop.models.recipes import load_model_info
from endstop.protocol.errors import ReplicaLostError, RequestError
from endstop.protocol.messages import GenerationRequest, PoolingRequest, Vectors
from endstop.stages.engine_loader import ReplicaResources, start_engine, usable_cores
from endstop.stages.served_model import ServedModel

logger = logging.getLogger("endstop")

_WATCH_PERIOD_S = 1.0
_ANSWER_TIMEOUT_S = 10.0
_RETRY_LOADING_S = 120.0


class MachineShare(NamedTuple):
    gpus: float
    spans_nodes: bool
    num_neighbours: int  # how many model replicas, this one included, may come to share the machine's memory


class Model(StreamingReplica):
    role = "model"

    async def __init__(  # type: ignore[misc]
        self, config: ModelConfig, version: str, server: ServerConfig, registry: Handle, share: MachineShare
    ) -> None:
        super().__init__()
        self._name, self._version = config.name, version
        self._gpu_ids = ray.get_runtime_context().get_accelerator_ids().get("GPU", [])
        self._model: ServedModel | RequestError
        try:
            if share.spans_nodes:
                await fetch_on_every_node(await load_model_info(connect(registry), config))
            engine = await start_engine(config, connect(registry), _resources(server, share))
            pool = config.prefill_pool if self.role == "model" else None
            self._model = ServedModel(config, engine, _RemotePrefillPool(pool.deployment_name) if pool else None)
            self._watchdog = asyncio.create_task(self._exit_if_hung(self._model))
        except Exception as error:
            if config.autoscaling.min_replicas > 0 or await self._replaces_working_replica():
                raise
            # A request woke this replica. If it died, Ray would leave that request waiting for another, for ever.
            message = f"The model {config.name} cannot be loaded: {error}"
            logger.error(message)
            self._failed_at = time.monotonic()
            self._model = RequestError(message, code="unavailable", status=503)

    async def generate(self, request: GenerationRequest, key: StreamKey | None = None) -> AsyncGenerator[Any, None]:
        if isinstance(self._model, RequestError):
            yield self._model
            return
        async with aclosing(self.deliver(self._model.generate(request), key)) as items:
            async for item in items:
                yield item

    async def pool(self, request: PoolingRequest) -> Vectors | Failure:
        return self._model if isinstance(self._model, RequestError) else await answer(self._model.pool(request))

    async def max_length(self) -> int | Failure:
        return self._model if isinstance(self._model, RequestError) else self._model.engine.max_length

    async def stats(self) -> dict[str, Any]:
        state = {"error": self._model.message} if isinstance(self._model, RequestError) else self._model.report()
        return await super().stats() | {"model": self._name, "version": self._version, "gpu_ids": self._gpu_ids} | state

    async def record_autoscaling_stats(self) -> dict[str, float]:
        return {"load": 0, "requests": 0} if isinstance(self._model, RequestError) else self._model.demand()

    async def record_routing_stats(self) -> dict[str, Any]:
        if isinstance(self._model, RequestError):
            return {}
        held = {"prefixes": self._model.prefixes.keys(), "adapters": sorted(self._model.adapters)}
        return {"model_key": self._model.model_key, "max_running": self._model.engine.max_running, **held}

    async def check_health(self) -> None:
        if isinstance(self._model, ServedModel):
            self._model.check_health()
        elif time.monotonic() - self._failed_at > _RETRY_LOADING_S:  # the cause may have passed
            raise self._model

    async def _replaces_working_replica(self) -> bool:
        """If it does, a failure must be Ray's to see, so that Ray keeps the old one."""
        handle = sibling_handle(serve.get_replica_context().deployment)
        reports = await ask_every_replica(handle, "stats", _ANSWER_TIMEOUT_S)
        return any(report["version"] != self._version and "error" not in report for report in reports)

    async def _exit_if_hung(self, model: ServedModel) -> None:
        """Only the end of the process frees a hung engine's requests. Ray would wait for them, and while a replica
        drains it does not even check its health."""
        while not model.is_hung:
            await asyncio.sleep(_WATCH_PERIOD_S)
            with contextlib.suppress(ReplicaLostError):
                model.check_health()
        logger.error("The engine has not ended a step in %g s. This replica will exit.", model.step_timeout_s)
        await asyncio.sleep(_WATCH_PERIOD_S)
        os._exit(1)

    async def __del__(self) -> None:
        """Serve awaits this once the replica has drained."""
        if isinstance(model := getattr(self, "_model", None), ServedModel):
            await asyncio.to_thread(model.engine.close)


class Prefill(Model):
    """A replica of a model's prefill pool. The model's own replicas call it."""

    role = "prefill"

    async def prefill(self, request: GenerationRequest) -> AsyncGenerator[Any, None]:
        if isinstance(self._model, RequestError):
            yield self._model
            return
        async with aclosing(answers(self._model.prefill(request))) as messages:
            async for message in messages:
                yield message


class _RemotePrefillPool:
    def __init__(self, deployment_name: str) -> None:
        self._handle = sibling_handle(deployment_name)
        self._prefill = self._handle.options(method_name="prefill", stream=True)

    def prefill(self, request: GenerationRequest) -> AsyncGenerator[Any, None]:
        return stream(self._prefill, request)

    async def wake(self) -> None:
        with contextlib.suppress(ReplicaLostError, RequestError):
            await in_background(call(self._handle.max_length))


def _resources(server: ServerConfig, share: MachineShare) -> ReplicaResources:
    """Ray's figures for the node respect a container's limits, as the system's own do not."""
    node_id = ray.get_runtime_context().get_node_id()
    totals = next(node["Resources"] for node in ray.nodes() if node["NodeID"] == node_id)
    memory_bytes = totals.get("memory") or psutil.virtual_memory().available
    return ReplicaResources(
        cores=usable_cores(totals.get("CPU")),
        memory_bytes=int(memory_bytes / share.num_neighbours),
        gpus=share.gpus,
        cache_dir=server.cache_dir,
        weight_cache_bytes=server.weight_cache_bytes,
        address=ray.util.get_node_ip_address(),
        spans_nodes=share.spans_nodes,
    )
