"""Refuses models whose weights cannot fit in this machine's memory, before they are downloaded."""

import contextlib
import shutil
from pathlib import Path

import psutil

from endstop.config.server import ServerConfig
from endstop.models.footprint import BYTES_PER_WEIGHT, estimate_footprint
from endstop.protocol.errors import ConfigError

_CONTAINER_LIMIT = Path("/sys/fs/cgroup/memory.max")
_SERVER_BYTES = 1 << 30  # the least that the server takes beside the weights


def check_memory(server: ServerConfig) -> None:
    """Counts each model once, and leaves out those on a GPU or scaled to zero. So it refuses only what must fail."""
    has_gpu = shutil.which("nvidia-smi") is not None
    models = [model for model in server.models if model.autoscaling.min_replicas and not model.takes_gpu(has_gpu)]
    footprints = {model.name: estimate_footprint(model) for model in models}
    total, limit = sum(each.num_bytes for each in footprints.values()), _memory_bytes()
    if total + _SERVER_BYTES <= limit:
        return
    name, largest = max(footprints.items(), key=lambda item: item[1].num_bytes)
    room = max(0, limit - _SERVER_BYTES - (total - largest.num_bytes))
    if dtype := next((dtype for dtype, size in largest.by_dtype.items() if size <= room), None):
        advice = f"With dtype: {dtype} it would take {_gib(largest.by_dtype[dtype])}, which fits."
    else:
        advice = f"At 4 bits, a model of up to {room / BYTES_PER_WEIGHT['int4'] / 1e9:.1f} billion weights would fit."
    others = " and the other models" if len(models) > 1 else ""
    raise ConfigError(
        f"{name} needs {_gib(largest.num_bytes)} of memory, but this machine's {_gib(limit)} leave "
        f"{_gib(room)} beside the server{others}. {advice}"
    )


def _memory_bytes() -> int:
    total = psutil.virtual_memory().total
    with contextlib.suppress(OSError, ValueError):  # with no limit, the file says "max"
        return min(total, int(_CONTAINER_LIMIT.read_text()))
    return total


def _gib(num_bytes: int) -> str:
    return f"{num_bytes / 2**30:.1f} GiB"
