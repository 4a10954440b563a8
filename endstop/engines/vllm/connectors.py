"""A model's `kv_store` and `prefill`, as settings for vLLM's own KV connectors."""

import os
import socket
from importlib.util import find_spec
from typing import Any

from endstop.config.model import ModelConfig, PrefillPoolConfig
from endstop.engines.interface import KVStoreOptions
from endstop.protocol.errors import ConfigError

_LEAST_MEMORY_BYTES = 64 << 20


def kv_transfer_config(config: ModelConfig, store: KVStoreOptions | None, is_on_cpu: bool) -> dict[str, Any] | None:
    """Returns the fields of vLLM's `KVTransferConfig`, or None if the model needs no connector."""
    connectors = []
    if config.prefill:  # first, since vLLM loads from the first that has anything
        role = "kv_producer" if isinstance(config, PrefillPoolConfig) else "kv_consumer"
        connectors.append({"kv_connector": "NixlConnector", "kv_role": role})
        if is_on_cpu:
            connectors[0]["kv_buffer_device"] = "cpu"
    if store:
        connectors.append(_offloading(store))
    if not connectors:
        return None
    several = {"kv_connector": "MultiConnector", "kv_role": "kv_both"}
    chosen = (
        connectors[0] if len(connectors) == 1 else several | {"kv_connector_extra_config": {"connectors": connectors}}
    )
    return chosen | {"kv_load_failure_policy": "recompute"}


def prepare_nixl(address: str) -> None:
    """Sets the address at which a prefill replica tells its callers where the pages are. vLLM's port is a fixed one."""
    if not find_spec("nixl"):
        raise ConfigError("On vLLM, prefill needs NIXL on the replica's node. Run pip install nixl there.")
    host = os.environ.setdefault("VLLM_NIXL_SIDE_CHANNEL_HOST", address)
    with socket.create_server((host, 0), family=socket.AF_INET6 if ":" in host else socket.AF_INET) as probe:
        os.environ["VLLM_NIXL_SIDE_CHANNEL_PORT"] = str(probe.getsockname()[1])
    if address == "127.0.0.1":  # a cluster of one machine
        os.environ.setdefault("UCX_NET_DEVICES", "lo")


def _offloading(store: KVStoreOptions) -> dict[str, Any]:
    if store.memory_bytes < _LEAST_MEMORY_BYTES:
        raise ConfigError(
            f"kv_store.memory_bytes is {store.memory_bytes}, but on vLLM every page passes through that tier. "
            f"Give it at least {_LEAST_MEMORY_BYTES}."
        )
    folder_tier = {
        "type": "FolderTier",
        "module_path": "endstop.engines.vllm.internals.folder_tier",
        "folder": str(store.dir),
        "max_bytes": store.max_bytes,
        "namespace": store.namespace,
    }
    settings = {
        "spec_name": "TieringOffloadingSpec",
        "cpu_bytes_to_use": store.memory_bytes,
        "secondary_tiers": [folder_tier],
        "offload_prompt_only": False,  # a resume needs the reply's pages too
    }
    return {"kv_connector": "OffloadingConnector", "kv_role": "kv_both", "kv_connector_extra_config": settings}
