"""Tries a new config on the head node, so that a bad one is refused before any replica is touched."""

import asyncio
import contextlib

import ray

from deployments.ray_internals import HEAD_NODE
from endstop.api.access import Keyring, keys_from_environment
from endstop.config.server import ServerConfig
from endstop.models.checkpoint import Checkpoint
from endstop.models.light_imports import block_torch_import
from endstop.protocol.errors import ConfigError
from endstop.stages.preprocess import ModelState, needs_torch
from endstop.stages.registry import open_registry


def check_on_head(config: ServerConfig) -> None:
    """Raises `ConfigError` for missing keys, or for a model or an adapter that cannot be read."""
    if cause := ray.get(ray.remote(num_cpus=0, resources=HEAD_NODE, max_calls=1)(_find_fault).remote(config)):
        raise ConfigError(cause)


def _find_fault(config: ServerConfig) -> str | None:
    try:
        Keyring(keys_from_environment(config), config.tenants)
        asyncio.run(_read_models(config))
    except ConfigError as error:
        return str(error)
    return None


async def _read_models(config: ServerConfig) -> None:
    """What this builds goes to the registry's folder, where the running registry finds it."""
    with contextlib.closing(open_registry(config)) as registry:
        if not needs_torch(config.models):
            block_torch_import()  # which is why no other task may have this process afterwards
        for model in config.models:
            await ModelState.load(model, registry.client)
            if (checkpoint := Checkpoint.of(model)).is_local:  # the head may never need a download's weights
                checkpoint.weights_folder()
