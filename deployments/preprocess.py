"""The preprocess deployment."""

from typing import Any

from deployments.calls import Handle, answer, call
from deployments.registry import connect
from deployments.replica import Replica
from endstop.config import ServerConfig
from endstop.models.light_imports import block_torch_import
from endstop.models.recipes import load_model_info
from endstop.stages.preprocess import Preprocessor


class Preprocess(Replica):
    role = "preprocess"

    async def __init__(self, config: ServerConfig, registry: Handle, models: dict[str, Handle]) -> None:  # type: ignore[misc]
        super().__init__()
        client = connect(registry)
        infos = [await load_model_info(client, model) for model in config.models]
        if not any(each.architecture.takes_images or each.checkpoint.trusts_code for each in infos):
            block_torch_import()
        self._stage = await Preprocessor.load(config, client, lambda name: call(models[name].max_length))

    async def run(self, method_name: str, *args: Any) -> Any:
        """Calls a method of the `Preprocessor`."""
        return await answer(getattr(self._stage, method_name)(*args))
