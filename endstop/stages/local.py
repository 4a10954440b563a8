"""The stages joined in one process, with no Ray between them."""

import os
from collections.abc import AsyncGenerator, Collection
from typing import Any, Self

from endstop import metrics
from endstop.api import replies
from endstop.config import ServerConfig
from endstop.messages import ChoiceRequest, PoolingJob, TextChunk, Vectors
from endstop.models.recipes import model_facts
from endstop.registry.store import RegistryStore
from endstop.stages.model import Allotment, start_engine
from endstop.stages.postprocess import postprocess
from endstop.stages.preprocess import Preprocessor
from endstop.stages.registry import open_registry
from endstop.stages.served_model import ServedModel
from endstop.text.vocabulary import Vocabulary


class LocalGraph:
    """A `Graph` for the config's one model."""

    def __init__(self, store: RegistryStore, stage: Preprocessor, model: ServedModel, vocabulary: Vocabulary) -> None:
        self.store, self.model, self.vocabulary = store, model, vocabulary
        self.has_chat_template = stage.has_chat_template(None)
        self.prepare, self.prepare_pooling = stage.prepare, stage.prepare_pooling
        self.tokenize, self.detokenize, self.describe = stage.tokenize, stage.detokenize, stage.describe

    @classmethod
    async def start(cls, config: ServerConfig, allotment: Allotment) -> Self:
        (model_config,), store = config.models, open_registry(config)

        async def max_length(name: str) -> int:
            return engine.max_length

        stage = await Preprocessor.load(config, store.client, max_length)
        vocabulary = (await model_facts(store.client, model_config)).vocabulary
        engine = await start_engine(model_config, store.client, allotment)
        return cls(store, stage, ServedModel(engine, model_config.step_timeout_s), vocabulary)

    def stream(self, choice: ChoiceRequest) -> AsyncGenerator[TextChunk, None]:
        return postprocess(choice, self.vocabulary, self.model.generate(choice.generation))

    async def pool(self, job: PoolingJob) -> Vectors:
        return await self.model.pool(job.request)

    async def unavailable(self) -> list[str]:
        return []

    async def stats(self) -> replies.Stats:
        return replies.Stats(replicas=[self._report()], registry=self.store.counts())

    async def metrics(self) -> bytes:
        return metrics.exposition([(self._report() | {"counts": self.store.counts()}, metrics.collect())])

    async def await_replacements(self, count: int, since: float, path: Collection[str]) -> None:
        """Nothing here is ever replaced."""

    def close(self) -> None:
        self.model.engine.close()
        self.store.close()

    def _report(self) -> dict[str, Any]:
        return {"role": "model", "pid": os.getpid()} | self.model.report()
