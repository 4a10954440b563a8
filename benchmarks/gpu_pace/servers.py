"""Starts Endstop's graph or `vllm serve` on the same vLLM settings, and reads the CPU time of their processes."""

import contextlib
import json
import os
import sys
import threading
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from benchmarks.server import Server, config_file, endstop_serve, running
from endstop_cli.environment import free_ports

MODEL_NAME = "model"
MAX_MODEL_LEN = 4096
# With the batch sizes that `vllm serve` has on an H100.
STAND_IN_ARGS = {
    "worker_cls": "benchmarks.gpu_pace.stand_in.StandInWorker",
    "async_scheduling": True,
    "max_num_seqs": 1024,
    "max_num_batched_tokens": 8192,
    "kv_cache_memory_bytes": 1 << 27,
    "enforce_eager": True,
}
STAND_IN_PAGE = 32
_TURN_S = 0.1
_QUIET = {"VLLM_NO_USAGE_STATS": "1", "DO_NOT_TRACK": "1", "VLLM_HOST_IP": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo"}


def start_endstop(folder: Path, model: str, is_simulated: bool, num_ingress: int = 1) -> Any:
    entry: dict[str, Any] = {"id": model, "name": MODEL_NAME, "engine": "vllm", "max_model_len": MAX_MODEL_LEN}
    entry |= {"show_schema": False, "autoscaling": {"max_replicas": 1}}  # the same prompts, on the same one GPU
    if is_simulated:
        entry |= {"device": "cpu", "dtype": "float32", "page_size": STAND_IN_PAGE, "engine_args": STAND_IN_ARGS}
    config = config_file(folder, models=[entry], autoscaling={"ingress": {"min_replicas": num_ingress}})
    return endstop_serve(folder, "--config", config)


@contextlib.contextmanager
def start_vllm(folder: Path, model: str, is_simulated: bool, backend: str, stream_interval: int) -> Iterator[Server]:
    (port,) = free_ports(1)
    options: dict[str, Any] = {"host": "127.0.0.1", "port": port, "served_model_name": MODEL_NAME}
    options |= {"max_model_len": MAX_MODEL_LEN, "structured_outputs_config": json.dumps({"backend": backend})}
    options |= {"disable_uvicorn_access_log": True, "stream_interval": stream_interval}
    if is_simulated:
        options |= {"dtype": "float32", "block_size": STAND_IN_PAGE, **STAND_IN_ARGS}
    command = [sys.executable, "-m", "vllm.entrypoints.cli.main", "serve", model]
    for name, value in options.items():
        command += ["--" + name.replace("_", "-"), *([] if value is True else [str(value)])]
    with running(command, port, folder / "vllm.log", env=os.environ | _QUIET) as server:
        yield server


def processes_by_role(server: Server, is_endstop: bool) -> dict[str, list[psutil.Process]]:
    roles = {each["pid"]: each["role"] for each in server.stats()["replicas"]} if is_endstop else {}
    found = defaultdict(list, clients=[psutil.Process()])
    for process in (server.process, *server.process.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            if "EngineCore" in " ".join(process.cmdline()):
                found["engine core"].append(process)
            else:
                found[roles.get(process.pid, "Ray, HAProxy") if is_endstop else "API server"].append(process)
    return found


@contextlib.contextmanager
def limited(processes: list[psutil.Process], share: float) -> Iterator[None]:
    """Lets each process run for only this share of the time, which makes it the bottleneck on a small machine."""
    is_over = threading.Event()

    def pause_in_turns() -> None:
        while share < 1 and not is_over.wait(share * _TURN_S):
            for process in processes:
                process.suspend()
            time.sleep((1 - share) * _TURN_S)
            for process in processes:
                process.resume()

    with ThreadPoolExecutor(1) as pool:
        pausing = pool.submit(pause_in_turns)
        try:
            yield
        finally:
            is_over.set()
            pausing.result()


def cpu_s(processes: dict[str, list[psutil.Process]]) -> dict[str, float]:
    totals = dict.fromkeys(processes, 0.0)
    for role, group in processes.items():
        for process in group:
            with contextlib.suppress(psutil.NoSuchProcess):
                totals[role] += sum(process.cpu_times()[:2])
    return totals
