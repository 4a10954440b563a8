"""The preprocess deployment. It decides when requests pass from a model's old config to its new one."""

import asyncio
import logging
import time
from typing import Any, TypedDict

from deployments.calls import Handle, answer, ask_every_replica
from deployments.model_handles import ModelHandles
from deployments.registry import connect
from deployments.replica import Replica, in_background
from endstop.config.model import ModelConfig
from endstop.config.server import ServerConfig, parse_config
from endstop.models.light_imports import block_torch_import
from endstop.protocol.errors import ConfigError, ReplicaLostError, RequestError
from endstop.stages.preprocess import ModelState, Preprocessor

logger = logging.getLogger("endstop")

_POLL_S = 0.5
_ANSWER_TIMEOUT_S = 5.0
_SILENCE_S = 5.0
_RETRY_S = 10.0


class PreprocessSettings(TypedDict):
    args: dict[str, Any]  # the config's `models` and `images`
    versions: dict[str, str]  # of each model's replicas
    needs_torch: bool  # a change restarts preprocess, since torch cannot be let in later


class Preprocess(Replica):
    role = "preprocess"

    async def __init__(self, settings: PreprocessSettings, registry: Handle) -> None:  # type: ignore[misc]
        super().__init__()
        self._settings = settings
        self._registry = connect(registry)
        self._handles = ModelHandles()
        self._handles.configure(settings["versions"].keys())
        self._changeovers: list[asyncio.Task[None]] = []
        config = parse_config(settings["args"])
        if not settings["needs_torch"]:
            block_torch_import()
        self._stage = await Preprocessor.load(
            config, self._registry, lambda name: self._handles[name].call("max_length")
        )

    async def reconfigure(self, settings: PreprocessSettings) -> None:
        """Ray calls this after the constructor, and with each new config. No request comes until it returns."""
        if settings == self._settings:
            return
        self._settings, config = settings, parse_config(settings["args"])
        for task in self._changeovers:
            task.cancel()
        self._handles.configure(settings["versions"].keys())
        self._serve(config, {})
        self._changeovers = [in_background(self._change_over(config, model)) for model in config.models]

    async def run(self, method_name: str, *args: Any) -> Any:
        """Calls a method of the `Preprocessor`."""
        return await answer(getattr(self._stage, method_name)(*args))

    async def is_settled(self) -> bool:
        """Returns whether every model's requests follow the latest config."""
        return all(task.done() for task in self._changeovers)

    async def _change_over(self, config: ServerConfig, model: ModelConfig) -> None:
        """Follows a model's replicas as Ray replaces them, and prepares requests for the side that has more.

        So a new model appears once it can answer, and one that fails to start leaves the old one in service.
        """
        old = self._stage.models.get(model.name)
        new = old if old and old.config == model else await self._load(model)
        last_answer = time.monotonic()
        while True:
            reports = await ask_every_replica(self._handles[model.name].handle, "stats", _ANSWER_TIMEOUT_S)
            num_new = sum(report["version"] == self._settings["versions"][model.name] for report in reports)
            num_old = len(reports) - num_new
            last_answer = time.monotonic() if reports else last_answer
            # A replica is silent for a moment while Ray reconfigures it.
            has_none = not reports and (old in (None, new) or time.monotonic() - last_answer > _SILENCE_S)
            if (num_new and not num_old) or (has_none and model.autoscaling.min_replicas == 0):
                new.reset_max_length()
                self._serve(config, {model.name: new})
                return
            if num_old > num_new and old:
                self._serve(config, {model.name: old})
            elif num_new or (has_none and old):
                self._serve(config, {model.name: new})
            await asyncio.sleep(_POLL_S)

    async def _load(self, model: ModelConfig) -> ModelState:
        while True:
            try:
                return await ModelState.load(model, self._registry)
            except (ConfigError, ReplicaLostError, RequestError) as error:
                logger.error("The new config of %s cannot be applied yet. %s", model.name, error)
                await asyncio.sleep(_RETRY_S)

    def _serve(self, config: ServerConfig, changed: dict[str, ModelState]) -> None:
        states = self._stage.models | changed
        self._stage.serve([states[model.name] for model in config.models if model.name in states], config.images)
