"""What surrounds vLLM's start: a turn on a shared GPU, and the cause of a failure in one of its processes."""

import contextlib
import json
import os
import re
from pathlib import Path
from typing import Any

from endstop.engines.file_lock import file_lock

_EXCEPTION = re.compile(r"^[\w.]*(?:Error|Exception): (.+)", re.M)


def gpu_lock(gpus: float) -> contextlib.AbstractContextManager[None]:
    """vLLM sizes its pool by how far the GPU's free memory falls as it loads, so neighbours must load one by one."""
    return file_lock(f"gpu-{os.environ.get('CUDA_VISIBLE_DEVICES')}") if 0 < gpus < 1 else contextlib.nullcontext()


class ErrorLog:
    """Has vLLM's processes copy their errors to a file. The replica is told only that one of them has ended."""

    def __init__(self, folder: Path, logging_config: dict[str, Any]) -> None:
        self._errors, self.config_file = folder / "errors.log", folder / "logging.json"
        copy = {"class": "logging.FileHandler", "filename": str(self._errors), "level": "ERROR"}
        logger = logging_config["loggers"]["vllm"]
        extended = {
            "handlers": logging_config["handlers"] | {"copy": copy},
            "loggers": {"vllm": logger | {"handlers": [*logger["handlers"], "copy"]}},
        }
        self.config_file.write_text(json.dumps(logging_config | extended))

    def cause(self) -> str | None:
        """The first exception: those after it are other processes giving up."""
        found = _EXCEPTION.search(self._errors.read_text(errors="replace")) if self._errors.exists() else None
        return found[1] if found else None
