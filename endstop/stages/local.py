"""The stages joined in one process, with no Ray between them: for `endstop.LLM` and `endstop serve --in-process`."""

import asyncio
import contextlib
import os
import time
from collections.abc import AsyncGenerator, Awaitable, Collection
from typing import Any, Self, TypeVar

from endstop import metrics
from endstop.config import ModelConfig, ServerConfig
from endstop.guidance.vocabulary import Vocabulary
from endstop.models.recipes import load_model_info
from endstop.protocol.errors import ReplicaLostError, RequestError
from endstop.protocol.messages import ChoiceRequest, PoolingJob, TextChunk, Vectors
from endstop.registry.store import RegistryStore
from endstop.stages.engine_loader import ReplicaResources, import_engine_libraries, local_resources, start_engine
from endstop.stages.postprocess import postprocess
from endstop.stages.preprocess import Preprocessor
from endstop.stages.registry import open_registry
from endstop.stages.response_store import ResponseStore
from endstop.stages.served_model import ServedModel

T = TypeVar("T")


class LocalGraph:
    """A `Graph` with one replica of each of the config's models. Nothing in it is ever scaled or replaced."""

    preprocessor: Preprocessor

    def __init__(self, config: ServerConfig) -> None:
        """Use `start`, which also loads the models."""
        self.registry: RegistryStore = open_registry(config)
        self.responses = ResponseStore(config)
        self.models: dict[str, ServedModel] = {}
        self.vocabularies: dict[str, Vocabulary] = {}
        self._configs = {model.name: model for model in config.models}
        self._waits: dict[str, set[asyncio.Timeout]] = {name: set() for name in self._configs}
        self._started = time.monotonic()

    @classmethod
    async def start(cls, config: ServerConfig, resources: ReplicaResources | None = None) -> Self:
        """Loads every model, each with those `resources` or else with its share of this machine."""
        graph = cls(config)
        try:
            await graph._load(config, resources)
        except BaseException:
            graph.close()
            raise
        return graph

    async def stream(self, choice: ChoiceRequest) -> AsyncGenerator[TextChunk, None]:
        tokens = self.models[choice.model].generate(choice.generation)
        async with contextlib.aclosing(postprocess(choice, self.vocabularies[choice.model], tokens)) as chunks:
            while chunk := await self._wait_on(choice.model, anext(chunks, None)):
                yield chunk

    async def pool(self, job: PoolingJob) -> Vectors:
        return await self._wait_on(job.model, self.models[job.model].pool(job.request))

    async def unavailable(self) -> list[str]:
        return [self._configs[name].deployment_name for name in self.failures()]

    def failures(self) -> dict[str, str]:
        """Returns the cause for each model whose engine has died or hung, and ends the requests that wait on it.

        Only frequent calls can tell a hang.
        """
        causes = {}
        for name, model in self.models.items():
            try:
                model.check_health()
            except ReplicaLostError as error:
                causes[name] = str(error)
                while self._waits[name]:
                    self._waits[name].pop().reschedule(0)
        return causes

    async def stats(self) -> dict[str, Any]:
        return {
            "replicas": [self._report(model) for model in self._configs.values()],
            "registry": self.registry.counts(),
            "tenants": metrics.tokens_by_tenant(),
        }

    async def metrics(self) -> bytes:
        process = {"role": "ingress", "replica": "local", "counts": self.registry.counts()}
        return metrics.exposition(
            [(process, metrics.collect()), *((self._report(it), []) for it in self._configs.values())]
        )

    async def await_replacements(self, count: int, since: float, roles: Collection[str]) -> None:
        """Returns at once, since no replica will come."""

    def close(self) -> None:
        for model in self.models.values():
            if not model.is_hung:  # closing an engine waits for its step to end
                model.engine.close()
        self.registry.close()
        self.responses.close()

    async def _load(self, config: ServerConfig, resources: ReplicaResources | None) -> None:
        async def read_infos() -> None:
            for model in config.models:
                self.vocabularies[model.name] = (await load_model_info(self.registry.client, model)).vocabulary

        async def max_length(name: str) -> int:
            return self.models[name].engine.max_length

        # The registry reads in other processes, so this one can import meanwhile.
        await asyncio.gather(read_infos(), asyncio.to_thread(import_engine_libraries))
        self.preprocessor = await Preprocessor.load(config, self.registry.client, max_length)
        for model in config.models:
            share = resources or local_resources(model, config)
            engine = await start_engine(model, self.registry.client, share)
            self.models[model.name] = ServedModel(model.name, engine, model.step_timeout_s, model.engine_args.max_loras)

    async def _wait_on(self, model: str, result: Awaitable[T]) -> T:
        """Awaits an engine's result. A lost engine is an error for the client, since no other replica can resume."""
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._waits[model].add(wait)
                return await result
        except (ReplicaLostError, TimeoutError) as error:
            message = f"The engine of {model} has stopped. The server's log has the cause."
            raise RequestError(message, code="unavailable", status=503) from error
        finally:
            self._waits[model].discard(wait)

    def _report(self, model: ModelConfig) -> dict[str, Any]:
        """Returns a model's entry in /stats, with the same keys as a Ray replica's."""
        identity = {
            "role": "model",
            "deployment": model.deployment_name,
            "replica": f"local-{list(self._configs).index(model.name)}",
            "node": "local",
            "pid": os.getpid(),
            "uptime_s": round(time.monotonic() - self._started, 1),
            "model": model.name,
            "gpu_ids": [],
        }
        return identity | self.models[model.name].report()
