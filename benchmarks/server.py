"""An Endstop server in a child process, for benchmarks and end-to-end tests."""

import contextlib
import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families

from endstop_cli.environment import free_ports
from endstop_cli.serve_config import ServeConfig

SMALL_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [SMALL_MODEL, "HuggingFaceTB/SmolLM2-360M-Instruct"]
_START_TIMEOUT_S = 600


@dataclass(frozen=True)
class Server:
    url: str
    process: psutil.Process
    log: Path
    startup_s: float
    headers: dict[str, str]

    def stats(self) -> Any:
        return httpx.get(f"{self.url}/stats", headers=self.headers, timeout=30, trust_env=False, verify=False).json()

    def replicas(self, name: str) -> list[Any]:
        """The entries in /stats of a model's own replicas, or of another role."""
        return [each for each in self.stats()["replicas"] if name_of(each) == name]

    def await_replicas(self, name: str, count: int) -> None:
        deadline = time.monotonic() + _START_TIMEOUT_S
        while len(self.replicas(name)) != count:
            if time.monotonic() > deadline:
                raise RuntimeError(f"{name} never had {count} replicas.")
            time.sleep(0.5)

    def metric(self, name: str, **labels: str) -> float:
        """Summed over the samples that have these labels."""
        text = httpx.get(f"{self.url}/metrics", headers=self.headers, timeout=30, trust_env=False, verify=False).text
        samples = (sample for family in text_string_to_metric_families(text) for sample in family.samples)
        return sum(each.value for each in samples if each.name == name and each.labels.items() >= labels.items())

    def replica(self, name: str) -> Any:
        return next(iter(self.replicas(name)))

    def memory_gib(self, measure: str) -> float:
        """Summed over every process: "pss" counts a shared page once, and "rss" once for each process that maps it."""
        return self._total(lambda process: getattr(process.memory_full_info(), measure)) / 2**30

    def cpu_s(self) -> float:
        return self._total(lambda process: sum(process.cpu_times()[:2]))

    def _total(self, read: Callable[[psutil.Process], float]) -> float:
        total = 0.0
        for process in (self.process, *self.process.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                total += read(process)
        return total


def name_of(replica: Any) -> str:
    return str(replica["model" if replica["role"] == "model" else "role"])


def config_file(folder: Path, deployments: Sequence[Any] = (), **args: Any) -> str:
    """The default config with these `args`, and these overrides by deployment."""
    document = ServeConfig.read(None).document
    document["applications"][0]["args"] |= args
    document["applications"][0]["deployments"] = list(deployments)
    (folder / "config.yaml").write_text(yaml.safe_dump(document))
    return str(folder / "config.yaml")


@contextlib.contextmanager
def endstop_serve(folder: Path, *arguments: str) -> Iterator[Server]:
    """`endstop serve` on a free port, with its cache and its log in `folder`."""
    (port,) = free_ports(1)
    command = [sys.executable, "-m", "endstop_cli", "serve", "--verbose", "--port", str(port)]
    command += ["--cache-dir", str(folder / "cache")]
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
        key = options.get("env", os.environ).get("ENDSTOP_API_KEY", "").partition(",")[0]
        yield Server(url, process, log, time.perf_counter() - start, {"Authorization": f"Bearer {key}"} if key else {})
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
