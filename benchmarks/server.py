"""An Endstop server in a child process, for benchmarks and end-to-end tests."""

import contextlib
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil

from endstop_cli.environment import free_ports

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_START_TIMEOUT_S = 600


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    log: Path
    startup_s: float

    def stats(self) -> Any:
        return httpx.get(f"{self.url}/stats", timeout=30, trust_env=False).json()

    def replica(self, name: str) -> Any:
        """The entry in /stats of a model, or of another role."""
        return next(each for each in self.stats()["replicas"] if each.get("model", each["role"]) == name)

    def memory_gib(self, measure: str) -> float:
        """Summed over every process: "pss" counts a shared page once, and "rss" once for each process that maps it."""
        total = 0
        for process in (self.process, *self.process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += getattr(process.memory_full_info(), measure)
        return total / 2**30


@contextlib.contextmanager
def endstop_serve(folder: Path, *arguments: str) -> Iterator[Server]:
    """`endstop serve` on a free port, with its cache and its log in `folder`."""
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "endstop_cli", "serve", "--port", str(port), "--cache-dir", str(folder / "cache")]
    with running([*command, *arguments], port, folder / "server.log") as server:
        yield server


@contextlib.contextmanager
def running(command: Sequence[str], port: int, log: Path, **options: Any) -> Iterator[Server]:
    """Starts the command, waits for /health, and in the end stops every process that it made."""
    url, start = f"http://127.0.0.1:{port}", time.perf_counter()
    with log.open("w") as output:
        process = psutil.Popen(command, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options)
    try:
        while not _is_healthy(url):
            if process.poll() is not None or time.perf_counter() - start > _START_TIMEOUT_S:
                raise RuntimeError(f"The server did not start:\n{log.read_text()}")
            time.sleep(0.25)
        yield Server(url, process, log, time.perf_counter() - start)
    finally:
        if process.poll() is None:
            family = [process, *process.children(recursive=True)]
            process.terminate()
            psutil.wait_procs([process], timeout=30)
            for member in family:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()


def _is_healthy(url: str) -> bool:
    try:
        return httpx.get(f"{url}/health", timeout=10, trust_env=False, verify=False).status_code == 200
    except httpx.TransportError:
        return False
