"""The postprocess deployment. It calls the model itself, so tokens take no detour through ingress."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from deployments.calls import Handle
from deployments.feeds import Receiver, StreamKey
from deployments.registry import connect
from deployments.replica import StreamingReplica
from endstop.config import ServerConfig
from endstop.models.checkpoint import Checkpoint
from endstop.models.recipes import VocabularyRecipe
from endstop.protocol.messages import ChoiceRequest
from endstop.stages.postprocess import postprocess


class Postprocess(StreamingReplica):
    role = "postprocess"

    async def __init__(self, config: ServerConfig, registry: Handle, models: dict[str, Handle]) -> None:  # type: ignore[misc]
        super().__init__()
        client = connect(registry)
        self._vocabularies = {
            model.name: await client.get(VocabularyRecipe(Checkpoint.of(model))) for model in config.models
        }
        self._models = {name: Receiver(handle, "generate") for name, handle in models.items()}

    async def stream(self, choice: ChoiceRequest, key: StreamKey | None = None) -> AsyncGenerator[Any, None]:
        tokens = self._models[choice.model].stream(choice.generation)
        async with aclosing(self.deliver(postprocess(choice, self._vocabularies[choice.model], tokens), key)) as items:
            async for item in items:
                yield item
