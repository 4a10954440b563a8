"""The postprocess deployment. It calls the model itself, so tokens take no detour through ingress."""

from collections.abc import AsyncGenerator
from contextlib import aclosing

from deployments.calls import Failure, Handle, answers, stream
from deployments.registry import connect
from deployments.replica import Replica
from endstop.config import ServerConfig
from endstop.models.checkpoint import Checkpoint
from endstop.models.recipes import VocabularyRecipe
from endstop.protocol.messages import ChoiceRequest, TextChunk
from endstop.stages.postprocess import postprocess


class Postprocess(Replica):
    role = "postprocess"

    async def __init__(self, config: ServerConfig, registry: Handle, models: dict[str, Handle]) -> None:  # type: ignore[misc]
        super().__init__()
        client = connect(registry)
        self._vocabularies = {
            model.name: await client.get(VocabularyRecipe(Checkpoint.of(model))) for model in config.models
        }
        self._generate = {name: handle.options(method_name="generate", stream=True) for name, handle in models.items()}

    async def stream(self, choice: ChoiceRequest) -> AsyncGenerator[TextChunk | Failure, None]:
        tokens = stream(self._generate[choice.model], choice.generation)
        async with aclosing(answers(postprocess(choice, self._vocabularies[choice.model], tokens))) as chunks:
            async for chunk in chunks:
                yield chunk
