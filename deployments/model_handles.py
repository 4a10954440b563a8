"""The way to each model's deployment, from a stage whose list of models changes while it runs."""

import asyncio
from collections.abc import AsyncGenerator, Collection
from typing import Any

from deployments.calls import call
from deployments.feeds import Receiver
from deployments.ray_internals import sibling_handle
from endstop.config.model import model_deployment_name
from endstop.protocol.errors import ModelChangedError
from endstop.protocol.messages import GenerationRequest, TokenChunk


class ModelHandle:
    def __init__(self, deployment_name: str) -> None:
        self.handle = sibling_handle(deployment_name)
        self._receiver = Receiver(self.handle, "generate")
        self._waits: set[asyncio.Timeout] = set()

    def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenChunk, None]:
        return self._receiver.stream(request)

    async def call(self, method_name: str, *args: Any) -> Any:
        wait = asyncio.timeout(None)
        try:
            async with wait:
                self._waits.add(wait)
                return await call(getattr(self.handle, method_name), *args)
        except TimeoutError:
            raise ModelChangedError from None
        finally:
            self._waits.discard(wait)

    def end_waits(self) -> None:
        """Ends the requests that have had no answer yet. Ray would keep them waiting for a replica for ever."""
        self._receiver.fail_unanswered(ModelChangedError())
        while self._waits:
            self._waits.pop().reschedule(0)


class ModelHandles:
    """Has a `ModelHandle` for each model of the config, by the model's name."""

    def __init__(self) -> None:
        self.current: dict[str, ModelHandle] = {}
        self._made: dict[str, ModelHandle] = {}  # by deployment. That of a removed model may still carry streams.

    def __getitem__(self, name: str) -> ModelHandle:
        if name not in self.current:  # it is gone, or this stage has yet to hear of it
            raise ModelChangedError
        return self.current[name]

    def configure(self, names: Collection[str]) -> None:
        for name in self.current.keys() - names:
            self.current.pop(name).end_waits()
        for name in names:
            if (deployment := model_deployment_name(name)) not in self._made:
                self._made[deployment] = ModelHandle(deployment)
            self.current[name] = self._made[deployment]
