"""Starts the engine that a model's config asks for. Only model replicas pay for importing one."""

import asyncio
import logging
from dataclasses import dataclass

import psutil

from endstop.config import ModelConfig
from endstop.engines.choice import choose_engine, is_vllm_installed
from endstop.engines.protocol import Engine, Pooler
from endstop.guidance.recipes import PackedConstraintRecipe
from endstop.models.processor import find_processor
from endstop.models.recipes import ModelFacts, model_facts
from endstop.registry.recipe import Resolver
from endstop.stages.constraints import GuideSource

logger = logging.getLogger(__name__)

_HOST_POOL_SHARE = 0.25


@dataclass(frozen=True, slots=True)
class Allotment:
    """What one replica may count on of its machine."""

    cores: int
    memory_bytes: int
    gpus: float


def usable_cores(limit: float | None = None) -> int:
    limits = [limit, psutil.cpu_count(logical=False)]
    if hasattr(psutil.Process, "cpu_affinity"):
        limits.append(len(psutil.Process().cpu_affinity()))
    return max(1, int(min(filter(None, limits), default=1)))


def local_allotment(config: ModelConfig) -> Allotment:
    """For a model that has this machine to itself."""
    import torch

    has_gpu = config.takes_gpu(torch.cuda.is_available())
    return Allotment(usable_cores(), psutil.virtual_memory().available, has_gpu * (config.gpus or config.num_workers))


async def start_engine(config: ModelConfig, registry: Resolver, allotment: Allotment) -> Engine | Pooler:
    choice = choose_engine(config, has_gpu=allotment.gpus > 0, has_vllm=is_vllm_installed())
    logger.info("%s gets the %s engine, because %s.", config.name, choice.engine, choice.reason)
    start = _start_vllm if choice.engine == "vllm" else _start_native
    return await asyncio.to_thread(start, config, await model_facts(registry, config), registry, allotment)


def _start_native(config: ModelConfig, facts: ModelFacts, registry: Resolver, allotment: Allotment) -> Engine | Pooler:
    from endstop.engines.native.loader import NativeOptions, load_engine, load_pooler

    options = NativeOptions(
        device="cuda" if config.needs_gpu else "auto" if allotment.gpus else "cpu",
        dtype=config.dtype,
        kv_dtype=config.kv_dtype,
        threads=allotment.cores if config.threads == "auto" else config.threads,
        prefix_cache=config.prefix_cache,
        page_size=config.page_size,
        kv_cache_tokens=None if config.kv_cache_tokens == "auto" else config.kv_cache_tokens,
        host_pool_bytes=int(_HOST_POOL_SHARE * allotment.memory_bytes),
        gpu_share=allotment.gpus,
        max_model_len=config.max_model_len,
        **config.engine_args.model_dump(exclude_unset=True),
    )
    folder, architecture, size = facts.checkpoint.weights_folder(), facts.architecture, facts.vocabulary.size
    process_images = processor.tensors if (processor := find_processor(config, facts)) else None
    if architecture.task != "generate":
        return load_pooler(folder, architecture, size, options, process_images)
    guides = GuideSource(registry, facts.checkpoint, facts.vocabulary)
    return load_engine(folder, architecture, size, options, guides.guide, process_images)


def _start_vllm(config: ModelConfig, facts: ModelFacts, registry: Resolver, allotment: Allotment) -> Engine | Pooler:
    from endstop.engines.vllm.loader import load_backend

    backend = load_backend(config, facts, allotment.gpus)  # before vLLM is imported, for the sake of its checks

    from endstop.engines.vllm.engine import VllmEngine
    from endstop.engines.vllm.pooler import VllmPooler

    if facts.architecture.task != "generate":
        return VllmPooler(backend, facts.vocabulary.size, facts.architecture.embedder)
    return VllmEngine(
        backend,
        facts.vocabulary.size,
        lambda constraint: registry.get(PackedConstraintRecipe.of(constraint, facts.checkpoint, facts.vocabulary)),
    )
