"""The stages joined in one process, with no Ray between them: for `endstop.LLM` and `endstop serve --in-process`."""

import asyncio
import contextlib
import os
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Awaitable, Collection
from typing import Any, Self, TypeVar

from endstop import metrics
from endstop.config.model import ModelConfig, model_deployment_name
from endstop.config.server import REGISTRY_KEYS, ServerConfig
from endstop.guidance.vocabulary import Vocabulary
from endstop.models.recipes import load_model_info
from endstop.protocol.errors import ConfigError, ModelChangedError, ReplicaLostError, RequestError
from endstop.protocol.messages import ChoiceRequest, PoolingJob, TextChunk, Vectors
from endstop.registry.store import RegistryStore
from endstop.stages.engine_loader import (
    ReplicaResources,
    engine_version,
    import_engine_libraries,
    local_resources,
    start_engine,
)
from endstop.stages.postprocess import postprocess
from endstop.stages.preprocess import ModelState, Preprocessor
from endstop.stages.registry import open_registry
from endstop.stages.response_store import ResponseStore
from endstop.stages.served_model import ServedModel

T = TypeVar("T")

_RETIRE_POLL_S = 0.5


class LocalGraph:
    """A `Graph` with one replica of each of the config's models. Only a new config ever replaces one."""

    def __init__(self, config: ServerConfig, resources: ReplicaResources | None = None) -> None:
        """Use `start`, which also loads the models."""
        self.registry: RegistryStore = open_registry(config)
        self.responses = ResponseStore(config)
        self.preprocessor = Preprocessor([], config.images, self._max_length)
        self.models: dict[str, ServedModel] = {}
        self._config = config
        self._resources = resources
        self._versions: dict[str, str] = {}  # of the models' engines
        self._retiring: dict[ServedModel, asyncio.Task[None]] = {}
        self._waits: dict[ServedModel, set[asyncio.Timeout]] = defaultdict(set)
        self._started = time.monotonic()

    @classmethod
    async def start(cls, config: ServerConfig, resources: ReplicaResources | None = None) -> Self:
        """Loads every model, each with those `resources` or else with its share of this machine."""
        graph = cls(config, resources)
        try:
            await graph.configure(config)
        except BaseException:
            graph.close()
            raise
        return graph

    async def configure(self, config: ServerConfig) -> None:
        """Loads the models that are new or changed, and then serves this config. If it raises, nothing has changed.

        An engine that is replaced finishes its requests first.
        """
        for key in sorted(REGISTRY_KEYS):
            if getattr(config, key) != getattr(self._config, key):
                raise ConfigError(f"In one process, {key} changes only at a restart.")
        states = await self._load_states(config)
        versions = {model.name: engine_version(model, config, self._has_gpu(model)) for model in config.models}
        models = {name: model for name, model in self.models.items() if versions.get(name) == self._versions[name]}
        with contextlib.ExitStack() as undo:
            for model in config.models:
                if model.name not in models:
                    share = self._resources or local_resources(model, config)
                    engine = await start_engine(model, self.registry.client, share)
                    undo.callback(engine.close)
                    models[model.name] = ServedModel(model, engine)
            undo.pop_all()
        for old in set(self.models.values()) - set(models.values()):
            self._retiring[old] = asyncio.create_task(self._retire(old))
        self.models, self._versions, self._config = models, versions, config
        self.preprocessor.serve(states, config.images)

    @property
    def vocabularies(self) -> dict[str, Vocabulary]:
        return {name: state.info.vocabulary for name, state in self.preprocessor.models.items()}

    async def stream(self, choice: ChoiceRequest) -> AsyncGenerator[TextChunk, None]:
        model = self._model(choice.model)
        vocabulary = self.preprocessor.models[choice.model].info.vocabulary
        async with contextlib.aclosing(postprocess(choice, vocabulary, model.generate(choice.generation))) as chunks:
            while chunk := await self._wait_on(model, anext(chunks, None)):
                yield chunk

    async def pool(self, job: PoolingJob) -> Vectors:
        model = self._model(job.model)
        return await self._wait_on(model, model.pool(job.request))

    async def unavailable(self) -> list[str]:
        return list(map(model_deployment_name, self.failures()))

    def failures(self) -> dict[str, str]:
        """Returns the cause for each model whose engine has died or hung, and ends the requests that wait on it.

        Only frequent calls can tell a hang.
        """
        causes = {name: self._failure_of(model) for name, model in self.models.items()}
        return {name: cause for name, cause in causes.items() if cause}

    async def stats(self) -> dict[str, Any]:
        return {
            "replicas": [self._report(model) for model in self._config.models],
            "registry": self.registry.counts(),
            "tenants": metrics.tokens_by_tenant(),
        }

    async def metrics(self) -> bytes:
        process = {"role": "ingress", "replica": "local", "counts": self.registry.counts()}
        return metrics.exposition(
            [(process, metrics.collect()), *((self._report(it), []) for it in self._config.models)]
        )

    async def await_replacements(self, count: int, since: float, roles: Collection[str]) -> None:
        """Returns at once, since no replica will come."""

    def close(self) -> None:
        for task in self._retiring.values():
            task.cancel()
        for model in (*self.models.values(), *self._retiring):
            if not model.is_hung:  # closing an engine waits for its step to end
                model.engine.close()
        self.registry.close()
        self.responses.close()

    async def _load_states(self, config: ServerConfig) -> list[ModelState]:
        async def read_infos() -> None:
            for model in config.models:
                await load_model_info(self.registry.client, model)

        # The registry reads in other processes, so this one can import meanwhile.
        await asyncio.gather(read_infos(), asyncio.to_thread(import_engine_libraries))
        known = {name: state for name, state in self.preprocessor.models.items() if state.config in config.models}
        return [known.get(model.name) or await ModelState.load(model, self.registry.client) for model in config.models]

    def _has_gpu(self, model: ModelConfig) -> bool:
        return bool((self._resources or local_resources(model, self._config)).gpus)

    def _model(self, name: str) -> ServedModel:
        if name not in self.models:
            raise ModelChangedError
        return self.models[name]

    async def _max_length(self, name: str) -> int:
        return self._model(name).engine.max_length

    async def _retire(self, model: ServedModel) -> None:
        while not (model.is_idle or self._failure_of(model)):  # noqa: ASYNC110
            await asyncio.sleep(_RETIRE_POLL_S)
        del self._retiring[model]
        if not model.is_hung:
            await asyncio.to_thread(model.engine.close)
        self._waits.pop(model, None)

    def _failure_of(self, model: ServedModel) -> str | None:
        try:
            model.check_health()
        except ReplicaLostError as error:
            while self._waits[model]:
                self._waits[model].pop().reschedule(0)
            return str(error)
        return None

    async def _wait_on(self, model: ServedModel, result: Awaitable[T]) -> T:
        """Awaits an engine's result. A lost engine is an error for the client, since no other replica can resume."""
        wait, waits = asyncio.timeout(None), self._waits[model]
        try:
            async with wait:
                waits.add(wait)
                return await result
        except (ReplicaLostError, TimeoutError) as error:
            message = f"The engine of {model.name} has stopped. The server's log has the cause."
            raise RequestError(message, code="unavailable", status=503) from error
        finally:
            waits.discard(wait)

    def _report(self, model: ModelConfig) -> dict[str, Any]:
        """Returns a model's entry in /stats, with the same keys as a Ray replica's."""
        identity = {
            "role": "model",
            "deployment": model.deployment_name,
            "replica": f"local-{self._config.models.index(model)}",
            "node": "local",
            "pid": os.getpid(),
            "uptime_s": round(time.monotonic() - self._started, 1),
            "model": model.name,
            "version": self._versions[model.name],
            "gpu_ids": [],
        }
        return identity | self.models[model.name].report()
