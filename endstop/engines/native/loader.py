"""Builds a native engine from a checkpoint: picks the device, the path and the size of the pool."""

import logging
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers

from endstop.engines.native.core import EngineCore
from endstop.engines.native.engine import NativeEngine
from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.runners.check import checked_general_runner, paged_logits
from endstop.engines.native.runners.protocol import Runner
from endstop.engines.protocol import FindGuide
from endstop.errors import ConfigError
from endstop.models.architecture import Architecture

logger = logging.getLogger(__name__)

_CUDA_POOL_SHARE = 0.8  # of what the weights leave; the rest is for activations


@dataclass(frozen=True, slots=True)
class NativeOptions:
    device: str = "auto"
    dtype: str = "auto"
    threads: int = 1
    prefix_cache: bool = True
    page_size: int = 16
    kv_cache_tokens: int | None = None  # None: as many as fit the two limits below
    host_pool_bytes: int = 1 << 30
    gpu_share: float = 1.0
    max_model_len: int | None = None
    max_num_batched_tokens: int = 256
    max_num_seqs: int = 64
    fused: bool = True


def load_engine(
    folder: Path,
    architecture: Architecture,
    vocabulary_size: int,
    options: NativeOptions,
    find_guide: FindGuide | None = None,
) -> NativeEngine:
    torch.set_num_threads(options.threads)
    device = _choose_device(options.device)
    runner = load_runner(folder, architecture, device, options)
    context_length = architecture.limit_context(options.max_model_len)
    num_tokens = options.kv_cache_tokens or min(
        _pool_bytes(device, options) // runner.kv_layout.bytes_per_token, options.max_num_seqs * context_length
    )
    num_pages = -(-num_tokens // options.page_size)
    try:
        if num_pages < 1:
            raise MemoryError("the weights leave no room for it")
        # The host lends memory as it is first used, so an impossible pool would fail only under load.
        num_bytes, host_bytes = num_tokens * runner.kv_layout.bytes_per_token, _host_bytes()
        if device.type == "cpu" and num_bytes > host_bytes:
            raise MemoryError(f"it needs {num_bytes / 2**30:.1f} GiB, and the machine has {host_bytes / 2**30:.1f}")
        pool = PageAllocator(runner.kv_layout, num_pages, options.page_size, device)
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
    core = EngineCore(runner, pool, options.prefix_cache, options.max_num_batched_tokens, options.max_num_seqs)
    return NativeEngine(core, vocabulary_size, min(context_length, num_tokens), find_guide)


def load_runner(folder: Path, architecture: Architecture, device: torch.device, options: NativeOptions) -> Runner:
    if device.type == "cpu" and architecture.is_llama_family and options.fused:
        from endstop.engines.native.runners.fused import FusedRunner  # numba is slow to import

        # The kernels sum in float32 whatever the weights are stored as, so widening them would change nothing.
        model = _load_model(folder, architecture, "auto" if options.dtype == "float32" else options.dtype)
        runner = FusedRunner(model, options.threads)
        paged_logits(runner, [[0] * 12] * 2, device)  # compiles the kernels, so that no request waits for that
        return runner
    # Most CPUs would emulate 16-bit arithmetic, several times slower.
    dtype = "float32" if options.dtype == "auto" and device.type == "cpu" else options.dtype
    return checked_general_runner(_load_model(folder, architecture, dtype).to(device))


def _load_model(folder: Path, architecture: Architecture, dtype: str) -> Any:
    transformers.logging.disable_progress_bar()
    model_class = getattr(transformers, architecture.class_name)
    try:
        model, report = model_class.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    except Exception as error:
        raise ConfigError(f"Cannot load the weights in {folder}: {error}") from error
    if missing := sorted(report["missing_keys"]):  # transformers has filled these with random numbers
        raise ConfigError(
            f"The checkpoint in {folder} lacks {len(missing)} of the model's weights, such as {missing[0]}."
        )
    return model.eval()


def _choose_device(requested: str) -> torch.device:
    if requested == "cuda" and not torch.cuda.is_available():
        raise ConfigError(
            f"The model needs a GPU, but torch {torch.__version__} finds no CUDA device here. "
            "Install a CUDA build of torch on a machine with a GPU, or set device to cpu."
        )
    if requested == "auto" and not torch.cuda.is_available():
        logger.warning("torch %s finds no CUDA device, so the model runs on the CPU.", torch.__version__)
    return torch.device("cuda" if requested != "cpu" and torch.cuda.is_available() else "cpu")


def _host_bytes() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _pool_bytes(device: torch.device, options: NativeOptions) -> int:
    if device.type == "cpu":
        return options.host_pool_bytes
    free, total = torch.cuda.mem_get_info(device)
    return int(_CUDA_POOL_SHARE * min(free, total * options.gpu_share - torch.cuda.memory_reserved(device)))
