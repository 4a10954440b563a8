"""Builds a native engine or pooler from a checkpoint: picks the device, the runner and the size of the KV pool."""

import asyncio
import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, cast

import torch

from endstop.engines.interface import KVStoreOptions
from endstop.engines.native.core import EngineCore
from endstop.engines.native.device_sampler import DeviceSampler
from endstop.engines.native.engine import NativeEngine, NewPolicy
from endstop.engines.native.kv.allocator import LayerShape, PageAllocator
from endstop.engines.native.pooling.model import PoolingModel
from endstop.engines.native.pooling.pooler import NativePooler
from endstop.engines.native.runners.check import check_fused_runner, checked_general_runner
from endstop.engines.native.runners.cuda.graphs import StepBounds, with_graphs
from endstop.engines.native.runners.interface import AdaptableRunner, DeviceRunner, Runner
from endstop.engines.native.runners.paged_attention import fits_kernel, has_kernel
from endstop.engines.native.speculation.draft_checkpoint import DraftCheckpoint
from endstop.engines.native.speculation.draft_model import DraftModel
from endstop.engines.native.speculation.speculator import Speculator
from endstop.engines.native.vision import VISION_CLASSES, ImageEncoder, ProcessImages, detach_decoder
from endstop.engines.native.weights import choose_device, compute_dtype, load_model
from endstop.models.architecture import Architecture
from endstop.models.families import is_bert_family
from endstop.models.gguf import GGUF_NAME
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import EncodedInput

logger = logging.getLogger(__name__)

_CUDA_POOL_SHARE = 0.8  # of the GPU memory that the weights leave; the rest is for activations
_STEP_TOKENS = {"cpu": 256, "cuda": 2048}
_BATCH_SAMPLING_DEVICES = ("cuda",)  # on a CPU there is no copy to save, and a greedy row can often skip its mask
_HOST_TIER_DEVICES = ("cuda",)  # on a CPU, the same memory would do more good in the pool
_POOLING_STEP_TOKENS = {"cpu": 2048, "cuda": 16384}  # on a CPU, larger activations fall out of the caches


@dataclass(frozen=True, slots=True)
class NativeOptions:
    """The native engine's settings. Most are a model's config keys of the same names."""

    device: str = "auto"
    dtype: str = "auto"
    kv_dtype: str = "auto"
    threads: int = 1
    prefix_cache: bool = True
    page_size: int = 16
    kv_cache_tokens: int | None = None  # None: as many as fit the two limits below
    host_pool_bytes: int = 1 << 30
    gpu_share: float = 1.0
    cache_dir: Path | None = None
    weight_cache_bytes: int = 0
    max_model_len: int | None = None
    max_num_batched_tokens: int | None = None
    max_num_seqs: int = 64
    has_adapters: bool = False
    max_loras: int = 8
    fused: bool = True
    enforce_eager: bool = False
    prompt_lookup: bool | str = "auto"
    max_chunk_interval_s: float = 0.25
    draft: DraftCheckpoint | None = None
    kv_store: KVStoreOptions | None = None


def load_engine(
    folder: Path,
    architecture: Architecture,
    vocabulary_size: int,
    options: NativeOptions,
    new_policy: NewPolicy | None = None,
    process_images: ProcessImages | None = None,
) -> NativeEngine:
    """Loads a generative model, allocates its KV pool, and returns a running engine.

    Raises `ConfigError` if the model cannot be served or the pool does not fit.
    """
    context_length = _context_length(architecture, options)
    torch.set_num_threads(options.threads)
    device = choose_device(options.device)
    runner, vision = load_runner(folder, architecture, device, options)
    adapters = None
    if options.has_adapters:  # only these need the server's libraries
        from endstop.engines.adapter_cache import AdapterCache
        from endstop.models.adapters import read_factors

        load = cast(AdaptableRunner, runner).load_adapter
        adapters = AdapterCache(lambda each: asyncio.to_thread(lambda: load(read_factors(each))), options.max_loras)
    draft = options.draft
    draft_runner = load_runner(draft.folder, draft.architecture, device, options)[0] if draft else None
    # A draft model's pool holds as many tokens as the target's.
    bytes_per_token = sum(each.kv_layout.bytes_per_token for each in (runner, draft_runner) if each)
    num_tokens = options.kv_cache_tokens or min(
        _pool_bytes(device, options) // bytes_per_token, options.max_num_seqs * context_length
    )
    num_pages = -(-num_tokens // options.page_size)
    try:
        if num_pages < 1:
            raise MemoryError("the weights leave no room for it")
        # The OS backs memory only when it is first used, so a pool that is too large would fail only under load.
        num_bytes, host_bytes = num_tokens * bytes_per_token, _host_bytes()
        if device.type == "cpu" and num_bytes > host_bytes:
            raise MemoryError(f"it needs {num_bytes / 2**30:.1f} GiB, and the machine has {host_bytes / 2**30:.1f}")
        pool = PageAllocator(runner.kv_layout, num_pages, options.page_size, device)
        draft_pool = draft_runner and PageAllocator(draft_runner.kv_layout, num_pages, options.page_size, device)
    except (MemoryError, RuntimeError) as error:
        raise ConfigError(f"kv_cache_tokens: cannot make a pool of {num_tokens} tokens on {device}: {error}") from error
    logger.info(
        "%s runs on %s, on the %s path, with %d threads. Its KV pool holds %d tokens (%d MiB).",
        *(
            architecture.class_name,
            pool.device,
            runner.path,
            options.threads,
            pool.num_slots,
            pool.storage.nbytes >> 20,
        ),
    )
    max_step_tokens = options.max_num_batched_tokens or _STEP_TOKENS[device.type]
    if device.type == "cuda" and not options.enforce_eager:
        max_pages = options.max_num_seqs * min(num_pages, -(-context_length // options.page_size))
        bounds = StepBounds(max_step_tokens, options.max_num_seqs, max_pages)
        runner = with_graphs(cast(DeviceRunner, runner), pool, bounds)
        if draft_runner and draft_pool:
            draft_runner = with_graphs(cast(DeviceRunner, draft_runner), draft_pool, bounds)
    # "auto" speculates only on the fused CPU kernels. Elsewhere a row's rounding depends on the rows beside it, and in
    # 16 bits that changes greedy output.
    is_batch_invariant = runner.path == "fused" and device.type == "cpu"
    looks_up = is_batch_invariant if options.prompt_lookup == "auto" else bool(options.prompt_lookup)
    draft_model = None
    if draft and draft_runner and draft_pool:
        draft_model = DraftModel(
            draft, draft_runner, draft_pool, options.prefix_cache, vocabulary_size, max_step_tokens
        )
    speculator = Speculator(looks_up, draft_model) if looks_up or draft_model else None
    sampler = DeviceSampler(vocabulary_size) if device.type in _BATCH_SAMPLING_DEVICES else None
    store = _open_store(options.kv_store, runner, pool) if options.kv_store else None
    core = EngineCore(
        runner, pool, options.prefix_cache, max_step_tokens, options.max_num_seqs, speculator, sampler, store
    )
    encoder = ImageEncoder(vision, process_images) if vision and process_images else None
    interval_s = options.max_chunk_interval_s if device.type == "cpu" else 0
    max_length = min(context_length, num_tokens)
    return NativeEngine(core, vocabulary_size, max_length, new_policy, encoder, interval_s, adapters)


def _open_store(options: KVStoreOptions, runner: Runner, pool: PageAllocator) -> Any:
    # Only a store needs these libraries.
    from endstop.engines.native.kv.tiered import TieredCache, Tiers
    from endstop.engines.page_folder import PageFolder

    if (page_bytes := pool.layout.bytes_per_token * pool.page_size) >= options.max_bytes:
        raise ConfigError(f"kv_store.max_bytes is {options.max_bytes}, but a single page takes {page_bytes}. Raise it.")
    namespace = repr((options.namespace, "native", runner.path, pool.device.type, pool.layout, pool.page_size))
    host_bytes = options.memory_bytes if pool.device.type in _HOST_TIER_DEVICES else 0
    return TieredCache(pool, Tiers(PageFolder(options.dir, options.max_bytes), host_bytes, namespace))


def _context_length(architecture: Architecture, options: NativeOptions) -> int:
    length = architecture.limit_context(options.max_model_len)
    # Past this, transformers changes LongRoPE's frequencies for the whole batch: one request would alter the others.
    if length > architecture.context_length:
        raise ConfigError(
            f"max_model_len is {length}, but the native engine holds a LongRoPE model to its original context of "
            f"{architecture.context_length}. Lower it, or set engine to vllm."
        )
    return length


def load_pooler(
    folder: Path,
    architecture: Architecture,
    vocabulary_size: int,
    options: NativeOptions,
    process_images: ProcessImages | None = None,
) -> NativePooler:
    """Loads an embedding or classification model, tries it on one input, and returns a running pooler."""
    torch.set_num_threads(options.threads)
    device = choose_device(options.device)
    _refuse_fused_options(folder, options, architecture, device)
    model = load_model(folder, architecture, compute_dtype(options.dtype, device)).to(device)
    process_images = process_images if architecture.class_name in VISION_CLASSES else None
    if options.fused and device.type == "cpu" and is_bert_family(model.config) and model.dtype == torch.float32:
        from endstop.engines.native.pooling.fused import fuse_encoder  # numba is slow to import

        fuse_encoder(model.base_model, options.threads)
    pooling = PoolingModel(model, folder, architecture.embedder, process_images)
    try:
        pooling.run([EncodedInput((0, 0))])
    except Exception as error:
        raise ConfigError(f"The native engine cannot serve {architecture.class_name}: {error}") from error
    logger.info("%s runs on %s, with %d threads.", architecture.class_name, device, options.threads)
    max_step_tokens = options.max_num_batched_tokens or _POOLING_STEP_TOKENS[device.type]
    return NativePooler(
        pooling,
        vocabulary_size,
        _context_length(architecture, options),
        max_step_tokens,
        options.max_num_seqs,
    )


def load_runner(
    folder: Path, architecture: Architecture, device: torch.device, options: NativeOptions
) -> tuple[Runner, Any]:
    """Returns the runner, and the vision tower if the model has one."""
    is_fused = device.type == "cpu" and architecture.is_llama_family and options.fused
    if is_fused and architecture.class_name.endswith("ForCausalLM"):
        return _fused_runner(folder, architecture, None, options), None
    is_fused = is_fused and architecture.class_name in VISION_CLASSES
    if not is_fused:
        _refuse_fused_options(folder, options, architecture, device)
    model = load_model(folder, architecture, "auto" if is_fused else compute_dtype(options.dtype, device))
    vision = None
    if architecture.class_name in VISION_CLASSES:
        model, vision = detach_decoder(model), model
        vision = vision.float() if is_fused else vision.to(device)
    if is_fused:
        return _fused_runner(folder, architecture, model, options), vision
    model.to(device)
    is_plain = vision is None and not options.has_adapters
    if options.fused and architecture.is_llama_family and is_plain and _takes_cuda_kernels(model):
        from endstop.engines.native.runners.cuda.llama import FusedCudaRunner

        runner = FusedCudaRunner(model)
        check_fused_runner(runner, model)
        return runner, None
    return checked_general_runner(model), vision


def _takes_cuda_kernels(model: Any) -> bool:
    """Returns whether the Triton kernels can run a model of the Llama family where it is."""
    if not (type(model).__name__.endswith("ForCausalLM") and has_kernel(model.device)):
        return False
    config, dim = model.config, model.model.layers[0].self_attn.head_dim
    return fits_kernel(config.num_attention_heads, LayerShape(config.num_key_value_heads, dim, dim))


def _fused_runner(folder: Path, architecture: Architecture, decoder: Any | None, options: NativeOptions) -> Runner:
    # Numba is slow to import.
    from endstop.engines.native.runners.fused.cache import WeightCache
    from endstop.engines.native.runners.fused.loading import load_fused_runner

    cache = WeightCache(options.cache_dir / "weights", options.weight_cache_bytes) if options.cache_dir else None
    return load_fused_runner(folder, architecture, decoder, options.dtype, options.kv_dtype, options.threads, cache)


def _refuse_fused_options(
    folder: Path, options: NativeOptions, architecture: Architecture, device: torch.device
) -> None:
    cause = f"the model is a {architecture.class_name} on {device}"
    if architecture.task != "generate":
        cause = f"the task is {architecture.task}"
    elif not options.fused:
        cause = "engine_args.fused is false"
    refusal = (
        "which only the fused path has: Llama, Mistral, Qwen 2 and 3, Granite, SmolLM3, Gemma 3 and Phi-3 and 4, "
        f"generating on a CPU. Here {cause}."
    )
    if (folder / GGUF_NAME).exists():
        raise ConfigError(f"The model is in GGUF, {refusal} Serve the checkpoint that it was made from.")
    for key, values in (("dtype", ("int8", "int4")), ("kv_dtype", ("float16", "float32"))):
        if (value := getattr(options, key)) in values:
            raise ConfigError(f"{key} is {value}, {refusal} Leave {key} out.")


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _pool_bytes(device: torch.device, options: NativeOptions) -> int:
    """Returns how much memory the KV pool may take on the device."""
    if device.type == "cpu":
        return options.host_pool_bytes
    torch.cuda.empty_cache()  # the weights that were stacked at load have left their old memory there
    free, total = torch.cuda.mem_get_info(device)
    return int(_CUDA_POOL_SHARE * min(free, total * options.gpu_share - torch.cuda.memory_reserved(device)))
