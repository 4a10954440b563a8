"""`serve run`, with what it lacks: checks before Ray starts, a quiet start, and a telling exit status."""

import contextlib
import io
import logging
import os
import re
import signal
import socket
import tempfile
import time
from pathlib import Path

import click
import psutil
import yaml
from pydantic import ValidationError

from endstop.api.access import keys_from_environment
from endstop.config import ServerConfig
from endstop.errors import ConfigError
from endstop.validation import describe
from endstop_cli.environment import quiet_environment
from endstop_cli.serve_config import ServeConfig

_POLL_S = 0.25


def launch(config: ServeConfig) -> None:
    """Returns after SIGINT or SIGTERM. Raises `ConfigError` if the application cannot start."""
    server = config.localise()
    keys_from_environment(server.require_api_key)
    with tempfile.TemporaryDirectory(prefix="endstop-") as folder:
        home = Path(folder)
        os.environ.update(quiet_environment(home))
        _check_ray_keys(config)
        config.check_overrides(server)
        _check_address(*config.address)
        for model in server.models:
            for checkpoint in filter(None, (model.checkpoint, model.draft)):
                checkpoint.weights_folder()
        path = home / "serve_config.yaml"
        path.write_text(yaml.safe_dump(config.document))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
        # Ray puts the working folder first on every import path, where a stray graphs.py would replace ours.
        with contextlib.chdir(home):
            try:
                _run(path, config, server)
            finally:
                _end_haproxy(home)


def _end_haproxy(home: Path) -> None:
    """If Ray has died, its HAProxy would hold our port for ever. Ours is the one whose config is in our own folder."""
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "haproxy" and f"{home}{os.sep}" in " ".join(process.info["cmdline"] or ()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _check_ray_keys(config: ServeConfig) -> None:
    from ray.serve.schema import ServeDeploySchema

    try:
        ServeDeploySchema.model_validate(config.document, extra="forbid")
    except ValidationError as error:
        raise ConfigError(f"Bad config: {describe(error.errors()[0], 'the file', 'is not a known key')[1]}") from None


def _check_address(host: str, port: int) -> None:
    try:
        socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except (OSError, OverflowError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None


def _run(path: Path, config: ServeConfig, server: ServerConfig) -> None:
    import ray
    from ray import serve
    from ray.serve.scripts import cli

    core: list[psutil.Process] = []
    try:
        # The dashboard would cost a gigabyte and a tenth of a core.
        ray.init(address="local", namespace="serve", include_dashboard=False, logging_level=logging.WARNING)
        signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put in a handler of its own
        core += (child for child in psutil.Process().children() if child.name() in ("gcs_server", "raylet"))
        _check_gpus(server, ray.cluster_resources())
        cli.main(["run", "--non-blocking", str(path)], standalone_mode=False)
        _wait_until_running(config.application_name)
        host, port = config.address
        click.echo(f"Endstop is serving {', '.join(model.name for model in server.models)} at http://{host}:{port}/v1")
        while _are_alive(core):
            time.sleep(1)
        raise click.ClickException("Ray has died, so the server has stopped. The system may have run out of memory.")
    except (KeyboardInterrupt, click.Abort):
        click.echo("Shutting down.")
    finally:
        # Serve's controller ends by killing itself, which Ray reports as a failed task.
        with contextlib.redirect_stdout(io.StringIO()), contextlib.ExitStack() as ending:
            ending.callback(ray.shutdown)
            if ray.is_initialized() and _are_alive(core):
                serve.shutdown()


def _are_alive(processes: list[psutil.Process]) -> bool:
    try:
        return all(process.status() != psutil.STATUS_ZOMBIE for process in processes)
    except psutil.NoSuchProcess:
        return False


def _check_gpus(server: ServerConfig, resources: dict[str, float]) -> None:
    """This cluster will never grow, so Ray would wait for a missing GPU for ever."""
    from graphs.placement import ACCELERATOR_PREFIX, fit_together, place_models

    num_gpus = resources.get("GPU", 0)
    placements = place_models(server.models, num_gpus)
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


def _wait_until_running(name: str) -> None:
    from ray import serve

    while True:
        application = serve.status().applications.get(name)
        if application and application.status == "RUNNING":
            return
        if application and application.status == "DEPLOY_FAILED":
            report = "\n".join([application.message, *(each.message for each in application.deployments.values())])
            ours = re.search(r"^endstop\.errors\.ConfigError: (.*)", report, re.MULTILINE)
            raise ConfigError(ours[1] if ours else f"The application failed to start.\n{report.strip()}")
        time.sleep(_POLL_S)
