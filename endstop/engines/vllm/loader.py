"""Starts vLLM for a model's config, or says why it cannot be."""

import dataclasses
import difflib
import logging
import os
import sys
import tempfile
import weakref
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING

from endstop.config.model import ModelConfig
from endstop.engines.interface import KVStoreOptions
from endstop.engines.vllm.arguments import vllm_arguments
from endstop.engines.vllm.connectors import kv_transfer_config, prepare_nixl
from endstop.engines.vllm.startup import gpu_lock
from endstop.models.recipes import ModelInfo
from endstop.protocol.errors import ConfigError

if TYPE_CHECKING:
    from endstop.engines.vllm.internals.backend import Backend

logger = logging.getLogger(__name__)

VERSION = "0.35.0"
_QUIET = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",  # a replica has threads, so it must not fork
}


def load_backend(
    config: ModelConfig,
    model_info: ModelInfo,
    gpus: float,
    store: KVStoreOptions | None = None,
    address: str = "127.0.0.1",
    spans_nodes: bool = False,
) -> "Backend":
    """`address` is the one by which the cluster's other nodes reach this one."""
    if (found := version("vllm").partition("+")[0]) != VERSION:
        raise ConfigError(
            f"vLLM {found} is installed, but Endstop works inside vLLM {VERSION} alone. "
            f"Run pip install vllm=={VERSION}, or set engine to native."
        )
    # Unless it is told its address, vLLM looks for one by opening a route to 8.8.8.8.
    network = {"VLLM_HOST_IP": address if spans_nodes else "127.0.0.1"}
    if network["VLLM_HOST_IP"] == "127.0.0.1" and sys.platform == "linux":
        network["GLOO_SOCKET_IFNAME"] = "lo"
    os.environ.update(_QUIET | network | dict(os.environ))
    if spans_nodes and (key := config.single_node_setting):
        raise ConfigError(f"{config.name} fits on no node, and with {key} it cannot be split across several.")
    if config.prefill:
        prepare_nixl(address)
    try:
        from vllm import AsyncEngineArgs
        from vllm.config import KVTransferConfig

        from endstop.engines.vllm.internals.backend import Backend, device_type, log_errors
    except Exception as error:
        raise ConfigError(f"vLLM cannot be imported: {error!r}. Reinstall it, or set engine to native.") from error

    _check_device(device_type(), wants_gpu=config.device != "cpu")
    _check_keys(config, [field.name for field in dataclasses.fields(AsyncEngineArgs)])
    folder = model_info.checkpoint.weights_folder()
    draft_folder = model_info.draft.weights_folder() if model_info.draft else None
    arguments = vllm_arguments(config, model_info.architecture, folder, draft_folder, gpus, model_info.adapters)
    if connectors := kv_transfer_config(config, store, is_on_cpu=device_type() == "cpu"):
        arguments["kv_transfer_config"] = KVTransferConfig(**connectors)
    if spans_nodes:
        arguments["distributed_executor_backend"] = "ray"
    scratch = tempfile.TemporaryDirectory(prefix="endstop-vllm-")
    with gpu_lock(0 if spans_nodes else gpus):
        errors = None
        try:
            args = AsyncEngineArgs(**arguments)
            errors = None if spans_nodes else log_errors(args, Path(scratch.name))  # other nodes lack the folder
            backend = Backend(args, model_info.vocabulary, folder, config.engine_args.max_chunk_interval_s)
        except Exception as error:
            cause = (errors and errors.cause()) or " ".join(str(error).split())
            scratch.cleanup()
            raise ConfigError(f"vLLM could not start {config.name}: {cause}") from error
    weakref.finalize(backend, scratch.cleanup)  # vLLM opens the log again for a later error, and would die without it
    stats = backend.stats()
    logger.info(
        "%s runs on %s, in vLLM %s with its %s scheduler. Its KV pool has %d pages of %d tokens.",
        *(model_info.architecture.class_name, stats.device, found, stats.path, stats.kv.total, stats.page_size),
    )
    return backend


def _check_device(found: str, wants_gpu: bool) -> None:
    if wants_gpu and found in ("", "cpu"):
        raise ConfigError(
            "vLLM finds no GPU on this node. Install the NVIDIA driver and a CUDA build of vLLM there, "
            "or set engine to native and device to cpu."
        )
    if not wants_gpu and found != "cpu":
        raise ConfigError(
            "device is cpu, but this build of vLLM does not run on a CPU. Set engine to native, or device to cuda."
        )


def _check_keys(config: ModelConfig, known: list[str]) -> None:
    for key in config.vllm_args:
        if key not in known:
            hint = "".join(f" Did you mean {close}?" for close in difflib.get_close_matches(key, known, n=1))
            raise ConfigError(f"engine_args.{key} is not an argument of vLLM's.{hint}")
