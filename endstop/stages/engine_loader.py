"""Starts the engine that a model's config asks for. Only a process that does so pays for importing one."""

import asyncio
import importlib
import logging
from dataclasses import dataclass
from functools import partial

import psutil

from endstop.config.fields import digest
from endstop.config.model import PREFILL_NEEDS_STORE, ModelConfig
from endstop.config.server import ServerConfig
from endstop.engines.guide_cache import FetchCompiled, GuideCache
from endstop.engines.interface import Engine, KVStoreOptions, Pooler
from endstop.engines.native.speculation.draft_checkpoint import DraftCheckpoint
from endstop.engines.selection import choose_engine, is_vllm_installed
from endstop.engines.vllm.arguments import max_lora_rank
from endstop.guidance.compiler import CompilerOutput
from endstop.models.adapters import stated_rank
from endstop.models.checkpoint import local_path
from endstop.models.images.processor import find_processor
from endstop.models.recipes import ModelInfo, load_model_info
from endstop.models.tokenizers.loading import load_tokenizer_info
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import ConfigError
from endstop.registry.client import RegistryClient
from endstop.stages.draft_loader import find_draft
from endstop.stages.page_namespace import page_namespace
from endstop.stages.registry import ConstraintRecipe

logger = logging.getLogger(__name__)

_HOST_POOL_SHARE = 0.25


@dataclass(frozen=True, slots=True)
class ReplicaResources:
    """The share of its machine that one model replica may use."""

    cores: int
    memory_bytes: int
    gpus: float
    cache_dir: str | None = None  # where it may keep packed weights, which all models' replicas share
    weight_cache_bytes: int = 0
    address: str = "127.0.0.1"  # by which other nodes reach this one
    spans_nodes: bool = False  # its GPUs are then the bundles of its placement group


def usable_cores(limit: float | None = None) -> int:
    limits = [limit, psutil.cpu_count(logical=False)]
    if hasattr(psutil.Process, "cpu_affinity"):
        limits.append(len(psutil.Process().cpu_affinity()))
    return max(1, int(min(filter(None, limits), default=1)))


def local_resources(config: ModelConfig, server: ServerConfig) -> ReplicaResources:
    """Returns a model's share of this machine, where there is no Ray to divide it among the server's models."""
    import torch

    gpus, num_models = 0.0, len(server.models)
    if config.takes_gpu(torch.cuda.is_available()):
        gpus = config.gpus or (config.num_workers if config.num_workers > 1 else 1 / num_models)
    memory_bytes = psutil.virtual_memory().available // num_models
    return ReplicaResources(usable_cores(), memory_bytes, gpus, server.cache_dir, server.weight_cache_bytes)


def engine_version(config: ModelConfig, server: ServerConfig, has_gpu: bool) -> str:
    """Names all that a model's engine starts with. A new config replaces the engine only if this changes."""
    rank = 0
    if config.adapters and (config.engine == "vllm" or (has_gpu and config.engine == "auto")):
        rank = max_lora_rank(max(map(stated_rank, config.adapters)))
    return digest(config.engine_key, rank, server.cache_dir, server.weight_cache_bytes)


def import_engine_libraries() -> None:
    """Imports what is slowest to import, for a caller that has other waiting to do."""
    importlib.import_module("transformers.modeling_utils")


async def start_engine(config: ModelConfig, registry: RegistryClient, resources: ReplicaResources) -> Engine | Pooler:
    choice = choose_engine(config, has_gpu=resources.gpus > 0, has_vllm=is_vllm_installed())
    logger.info("%s gets the %s engine, because %s.", config.pool_name, choice.engine, choice.reason)
    model = await load_model_info(registry, config)

    async def fetch_compiled(constraint: Constraint) -> CompilerOutput:
        return await registry.get(ConstraintRecipe.of(constraint, model))

    if choice.engine == "vllm":
        return await asyncio.to_thread(_start_vllm, config, model, fetch_compiled, resources)
    draft = await find_draft(config, model, registry)
    return await asyncio.to_thread(_start_native, config, model, draft, fetch_compiled, resources)


def _store_options(config: ModelConfig, model: ModelInfo) -> KVStoreOptions | None:
    if (store := config.kv_store) is None:
        return None
    return KVStoreOptions(local_path(store.dir), store.max_bytes, store.memory_bytes, page_namespace(config, model))


def _start_native(
    config: ModelConfig,
    model: ModelInfo,
    draft: DraftCheckpoint | None,
    fetch_compiled: FetchCompiled,
    resources: ReplicaResources,
) -> Engine | Pooler:
    from endstop.engines.native.loader import NativeOptions, load_engine, load_pooler

    if config.prefill and not config.kv_store:
        raise ConfigError(f"{config.name} cannot start: {PREFILL_NEEDS_STORE}.")
    device = "auto" if resources.gpus else "cpu"
    options = NativeOptions(
        device="cuda" if config.needs_gpu else device,
        dtype=config.dtype,
        kv_dtype=config.kv_dtype,
        threads=resources.cores if config.threads == "auto" else config.threads,
        prefix_cache=config.prefix_cache,
        page_size=config.page_size,
        kv_cache_tokens=None if config.kv_cache_tokens == "auto" else config.kv_cache_tokens,
        host_pool_bytes=int(_HOST_POOL_SHARE * resources.memory_bytes),
        gpu_share=resources.gpus,
        cache_dir=local_path(resources.cache_dir) if resources.cache_dir else None,
        weight_cache_bytes=resources.weight_cache_bytes,
        max_model_len=config.max_model_len,
        has_adapters=bool(model.adapters),
        draft=draft,
        kv_store=_store_options(config, model),
        **config.engine_args.model_dump(exclude_unset=True, exclude={"speculative_config"}),
    )
    folder, architecture = model.checkpoint.weights_folder(), model.architecture
    process_images = processor.tensors if (processor := find_processor(config, model)) else None
    if architecture.task != "generate":
        return load_pooler(folder, architecture, model.vocabulary.size, options, process_images)
    guides = GuideCache(load_tokenizer_info(model.vocabulary, folder, config.trust_remote_code))
    new_policy = partial(guides.fetch_policy, fetch_compiled)
    return load_engine(folder, architecture, model.vocabulary.size, options, new_policy, process_images)


def _start_vllm(
    config: ModelConfig, model: ModelInfo, fetch_compiled: FetchCompiled, resources: ReplicaResources
) -> Engine | Pooler:
    from endstop.engines.vllm.loader import load_backend

    # Before vLLM is imported, for the sake of its checks.
    store = _store_options(config, model)
    backend = load_backend(config, model, resources.gpus, store, resources.address, resources.spans_nodes)

    from endstop.engines.vllm.engine import VllmEngine
    from endstop.engines.vllm.pooler import VllmPooler

    if model.architecture.task != "generate":
        return VllmPooler(backend, model.vocabulary.size, model.architecture.embedder)
    return VllmEngine(backend, model.vocabulary.size, fetch_compiled)
