"""The postprocess deployment. It calls the model itself, so tokens take no detour through ingress."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from deployments.calls import Handle
from deployments.feeds import StreamKey
from deployments.model_handles import ModelHandles
from deployments.registry import connect
from deployments.replica import StreamingReplica, in_background
from endstop.guidance.vocabulary import Vocabulary
from endstop.models.checkpoint import Checkpoint
from endstop.models.recipes import VocabularyRecipe
from endstop.protocol.messages import ChoiceRequest, TextChunk
from endstop.stages.postprocess import postprocess

Checkpoints = dict[str, tuple[str, str | None, bool]]  # by model, each as in `ChoiceRequest`


class Postprocess(StreamingReplica):
    role = "postprocess"

    async def __init__(self, checkpoints: Checkpoints, registry: Handle) -> None:  # type: ignore[misc]
        super().__init__()
        self._registry = connect(registry)
        self._models = ModelHandles()
        await self._warm_up(checkpoints)

    async def reconfigure(self, checkpoints: Checkpoints) -> None:
        """Ray calls this after the constructor, and with each new config. No request comes until it returns."""
        self._models.configure(checkpoints.keys())
        self._warming = in_background(self._warm_up(checkpoints))

    async def stream(self, choice: ChoiceRequest, key: StreamKey | None = None) -> AsyncGenerator[Any, None]:
        async with aclosing(self.deliver(self._text(choice), key)) as items:
            async for item in items:
                yield item

    async def _text(self, choice: ChoiceRequest) -> AsyncGenerator[TextChunk, None]:
        vocabulary = await self._vocabulary(*choice.checkpoint)
        tokens = self._models[choice.model].generate(choice.generation)
        async with aclosing(postprocess(choice, vocabulary, tokens)) as chunks:
            async for chunk in chunks:
                yield chunk

    async def _warm_up(self, checkpoints: Checkpoints) -> None:
        for checkpoint in checkpoints.values():
            await self._vocabulary(*checkpoint)

    async def _vocabulary(self, checkpoint_id: str, revision: str | None, trusts_code: bool) -> Vocabulary:
        return await self._registry.get(VocabularyRecipe(Checkpoint(checkpoint_id, revision, trusts_code=trusts_code)))
