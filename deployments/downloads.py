"""Puts a model's files on every node of a replica that spans several."""

import asyncio

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from endstop.models.recipes import ModelInfo
from endstop.protocol.errors import ConfigError


async def fetch_on_every_node(model: ModelInfo) -> None:
    """Raises `ConfigError` unless each node ends up with the files at one path, which is all that vLLM is told."""
    group = ray.util.placement_group_table(ray.util.get_current_placement_group())
    fetch = ray.remote(num_cpus=0)(_fetch)
    found = await asyncio.gather(
        *(
            fetch.options(scheduling_strategy=NodeAffinitySchedulingStrategy(node_id, soft=False)).remote(model)
            for node_id in set(group["bundles_to_node_id"].values())
        )
    )
    if fault := next((each for each in found if isinstance(each, ConfigError)), None):
        raise fault
    if len(set(found)) > 1:
        paths = " and ".join(sorted(set(map(str, found))))
        raise ConfigError(f"The nodes of one replica keep the model at {paths}. Give them the same HF_HOME.")


def _fetch(model: ModelInfo) -> str | ConfigError:
    try:
        return ", ".join(str(each.weights_folder()) for each in (model.checkpoint, model.draft) if each)
    except ConfigError as error:
        return error
