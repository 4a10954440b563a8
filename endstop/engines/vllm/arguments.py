"""A model's config, in vLLM's terms."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from endstop.config.model import ModelConfig
from endstop.models.architecture import Architecture
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import Adapter

_GPU_MEMORY_SHARE = 0.9  # of a replica's share of one GPU. On a whole GPU, vLLM measures what it can take.
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # that vLLM can make room for
_FIT_TO_MEMORY = -1  # the model's context, or as much of it as the KV pool holds


def vllm_arguments(
    config: ModelConfig,
    architecture: Architecture,
    folder: Path,
    draft_folder: Path | None,
    gpus: float,
    adapters: Sequence[Adapter] = (),
) -> dict[str, Any]:
    """The keywords for `AsyncEngineArgs`."""
    context = architecture.limit_context(config.max_model_len)
    arguments: dict[str, Any] = {
        "model": str(folder),
        "served_model_name": config.name,
        "skip_tokenizer_init": not architecture.takes_images,  # its image processors need the tokenizer
        "generation_config": "vllm",  # preprocess has applied the model's defaults
        "dtype": config.dtype,
        "max_model_len": config.max_model_len or _FIT_TO_MEMORY,
        "enable_prefix_caching": None if config.prefix_cache else False,  # None: on, where the model allows it
        # By default a sliding-window layer caches none of a reply's pages, so a refused token would cost them all.
        "prefix_cache_retention_interval": None,
        "tensor_parallel_size": config.tensor_parallel_size,
    }
    if config.trust_remote_code:
        arguments["trust_remote_code"] = True
    if architecture.takes_images:
        arguments["mm_processor_kwargs"] = config.processor_args or None
        arguments["tokenizer_mode"] = "hf"  # the one that preprocess uses, even for a Mistral checkpoint
    if architecture.task != "generate":
        arguments |= _pooling_arguments(architecture) | {"max_model_len": context}
    if config.num_workers > 1:  # inside a placement group vLLM would ask Ray for GPUs, but the replica holds them
        arguments["distributed_executor_backend"] = "mp"
    if 0 < gpus < 1:
        arguments["gpu_memory_utilization"] = _GPU_MEMORY_SHARE * gpus
    if "page_size" in config.model_fields_set or config.kv_cache_tokens != "auto":  # else the attention kernel's choice
        arguments["block_size"] = config.page_size
    if config.kv_cache_tokens != "auto":
        arguments["num_gpu_blocks_override"] = -(-config.kv_cache_tokens // config.page_size) + 1  # one is never used
        arguments["disable_hybrid_kv_cache_manager"] = True  # or a page would hold only some of the layers
        arguments["max_model_len"] = min(context, config.kv_cache_tokens)
    if adapters:
        arguments |= _lora_arguments(adapters, config)
    arguments |= config.vllm_args
    if architecture.context_overrides:
        arguments["hf_overrides"] = _merged(arguments.get("hf_overrides") or {}, architecture.context_overrides)
    if draft_folder:
        arguments["speculative_config"] = arguments["speculative_config"] | {
            "model": str(draft_folder),
            "revision": None,
        }
    return arguments


def max_lora_rank(largest_rank: int) -> int:
    """Returns the rank that vLLM makes room for as it starts."""
    return next((rank for rank in _LORA_RANKS if rank >= largest_rank), largest_rank)


def _lora_arguments(adapters: Sequence[Adapter], config: ModelConfig) -> dict[str, Any]:
    largest = max(adapters, key=lambda adapter: adapter.rank)
    if largest.rank > _LORA_RANKS[-1]:
        raise ConfigError(f"The adapter {largest.name} has the rank {largest.rank}, and vLLM takes {_LORA_RANKS[-1]}.")
    max_rank = config.vllm_args.get("max_lora_rank", max_lora_rank(largest.rank))
    if isinstance(max_rank, int) and max_rank < largest.rank:
        raise ConfigError(f"The adapter {largest.name} has the rank {largest.rank}, above engine_args.max_lora_rank.")
    return {"enable_lora": True, "max_loras": config.engine_args.max_loras, "max_lora_rank": max_rank}


def _merged(overrides: dict[str, Any], ours: dict[str, Any]) -> dict[str, Any]:
    """Lays our overrides over the user's. Ours hold the user's `rope_scaling` already, under its newer name."""
    if "text_config" in ours:
        return overrides | {"text_config": _merged(overrides.get("text_config", {}), ours["text_config"])}
    return {name: value for name, value in overrides.items() if name != "rope_scaling"} | ours


def _pooling_arguments(architecture: Architecture) -> dict[str, Any]:
    """vLLM reads a checkpoint's dense layers itself, and applies them all before it normalises."""
    if (embedder := architecture.embedder) is None:
        return {"runner": "pooling"}
    if embedder.modes not in [("last",), ("mean",), ("cls",)] or None in embedder.layers[:-1]:
        raise ConfigError(
            f"vLLM cannot pool as this model does ({' and '.join(embedder.modes)}, then its own order of layers). "
            "Set engine to native."
        )
    pooler = {"task": "embed", "seq_pooling_type": embedder.modes[0].upper()}
    return {"runner": "pooling", "convert": "embed", "pooler_config": pooler}
