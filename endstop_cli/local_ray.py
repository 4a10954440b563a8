"""Starts a private Ray cluster on this machine, which contacts no other host and ends with this process."""

import contextlib
import io
import logging
import os
import re
import signal
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from endstop.config.server import ServerConfig
from endstop.protocol.errors import ConfigError
from endstop_cli import janitor
from endstop_cli.environment import quiet_environment
from endstop_cli.forking import start_worker
from endstop_cli.forking.launch import fork_servers

_LONGEST_PARENT = 16  # of the home folder. Ray puts sockets deep in that, and their paths may have only 107 bytes.
# As a replica raises it, and as `graphs.server:build` does.
_OUR_ERROR = re.compile(r"(?:\nendstop\.protocol\.errors\.ConfigError: |failed with exception:\n(?!Traceback))(.*)")


@contextlib.contextmanager
def quiet_home(env_vars: dict[str, str]) -> Iterator[Path]:
    """Switches to a temporary home and working folder, with Ray's reporting off. Enter it before Ray is imported.

    It also starts the fork servers, for an application whose `runtime_env` has `env_vars`.
    """
    _use_batch_scheduling()
    parent = tempfile.gettempdir()
    home = Path(tempfile.mkdtemp(prefix="endstop-", dir=parent if len(parent) <= _LONGEST_PARENT else "/tmp"))
    clear_up = [sys.executable, "-P", janitor.__file__, str(home)]
    with subprocess.Popen(clear_up, stdin=subprocess.PIPE, start_new_session=True):
        os.environ.update(quiet_environment(home))
        # Ray puts the working folder first on every import path, where a stray graphs.py would replace ours.
        with contextlib.chdir(home), fork_servers(home, env_vars):
            yield home


@contextlib.contextmanager
def local_ray(server: ServerConfig, shows_logs: bool = True) -> Iterator[Callable[[], bool]]:
    """Runs a local Ray cluster for the length of the block, and yields a function that says if it is still alive."""
    import ray
    from ray import serve

    from deployments.ray_internals import SETUP_WORKER_SCRIPT, local_node_settings

    os.environ[start_worker.FALLBACK_VARIABLE] = SETUP_WORKER_SCRIPT
    core: list[psutil.Process] = []
    try:
        # The dashboard would cost a gigabyte and a tenth of a core.
        with local_node_settings(start_worker.__file__):
            ray.init(
                "local",
                namespace="serve",
                include_dashboard=False,
                logging_level=logging.WARNING,
                log_to_driver=shows_logs,
            )
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put in a handler of its own
        core += (child for child in psutil.Process().children() if child.name() in ("gcs_server", "raylet"))
        check_gpus(server, ray.cluster_resources())
        yield lambda: _are_alive(core)
    finally:
        # Serve's controller ends by killing itself, which Ray reports as a failed task.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as ending:
            ending.callback(ray.shutdown)
            if ray.is_initialized() and _are_alive(core):
                serve.shutdown()


def start_failure(report: str) -> ConfigError:
    """Returns the error for a failed start: the `ConfigError` in Ray Serve's `report`, or else the whole report."""
    ours = _OUR_ERROR.search(report)
    return ConfigError(ours[1] if ours else f"The application failed to start.\n{report.strip()}")


def _use_batch_scheduling() -> None:
    """Puts this process under Linux's SCHED_BATCH policy, which Ray's processes inherit.

    Their timers fire over a thousand times a second, and each would otherwise take a core from the middle of a model's
    step. Under this policy they wait for the end of the step, or of the running thread's time slice.
    """
    with contextlib.suppress(AttributeError, OSError):  # it is Linux's, and a sandbox may forbid it
        if os.sched_getscheduler(0) == os.SCHED_OTHER:
            os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))


def _are_alive(processes: list[psutil.Process]) -> bool:
    try:
        return all(process.status() != psutil.STATUS_ZOMBIE for process in processes)
    except psutil.NoSuchProcess:
        return False


def check_gpus(server: ServerConfig, resources: dict[str, float]) -> None:
    """Raises `ConfigError` if this machine lacks the models' GPUs.

    The cluster never grows, so Ray would wait for ever.
    """
    from graphs.placement import ACCELERATOR_PREFIX, fit_together, place_models

    num_gpus = resources.get("GPU", 0)
    placements = place_models(server.pools, num_gpus)
    if not fit_together(placements.values(), num_gpus):
        needs = ", ".join(
            f"{name}: {max(1, it.min_replicas)} x {it.gpus:g}" for name, it in placements.items() if it.gpus
        )
        raise ConfigError(
            f"The models need more GPUs than this machine's {num_gpus:g} ({needs}). Lower gpus, tensor_parallel_size "
            "or min_replicas. To use none, leave out gpus and accelerator_type, and set device and engine to auto."
        )
    kinds = [name.removeprefix(ACCELERATOR_PREFIX) for name in resources if name.startswith(ACCELERATOR_PREFIX)]
    for model in server.models:
        if model.accelerator_type and model.accelerator_type not in kinds:
            found = ", ".join(kinds) or "of no type that Ray knows"
            raise ConfigError(f"accelerator_type is {model.accelerator_type}, but this machine's GPUs are {found}.")
