"""Starts the engine that a model's config asks for."""

import asyncio
from dataclasses import dataclass

from endstop.config import ModelConfig
from endstop.engines.protocol import Engine
from endstop.models.recipes import model_facts
from endstop.registry.recipe import Resolver
from endstop.stages.constraints import GuideSource

_HOST_POOL_SHARE = 0.25


@dataclass(frozen=True, slots=True)
class Allotment:
    """What one replica may count on of its machine."""

    cores: int
    memory_bytes: int
    gpus: float


async def start_engine(config: ModelConfig, registry: Resolver, allotment: Allotment) -> Engine:
    from endstop.engines.native.loader import NativeOptions, load_engine  # only model replicas pay for torch

    checkpoint, architecture, vocabulary = await model_facts(registry, config.checkpoint)
    options = NativeOptions(
        device=config.device if allotment.gpus or config.device == "cuda" else "cpu",
        dtype=config.dtype,
        threads=allotment.cores if config.threads == "auto" else config.threads,
        prefix_cache=config.prefix_cache,
        page_size=config.page_size,
        kv_cache_tokens=None if config.kv_cache_tokens == "auto" else config.kv_cache_tokens,
        host_pool_bytes=int(_HOST_POOL_SHARE * allotment.memory_bytes),
        gpu_share=allotment.gpus,
        max_model_len=config.max_model_len,
        **config.engine_args.model_dump(),
    )
    guides = await asyncio.to_thread(GuideSource, registry, checkpoint, vocabulary)
    return await asyncio.to_thread(
        lambda: load_engine(checkpoint.weights_folder(), architecture, vocabulary.size, options, guides.guide)
    )
