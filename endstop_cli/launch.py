"""`endstop serve` on Ray: Ray's `serve run`, with checks beforehand, no outside contact and a useful exit status."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from pathlib import Path

import click
import psutil
import yaml
from pydantic import ValidationError

from endstop.api.access import Keyring, keys_from_environment
from endstop.config import ServerConfig
from endstop.models.checkpoint import fetch_models
from endstop.protocol.errors import ConfigError
from endstop.protocol.validation import describe
from endstop_cli.local_ray import local_ray, quiet_home, start_failure
from endstop_cli.serve_config import ServeConfig

_POLL_S = 0.25
_ANSWER_TIMEOUT_S = 5.0


def launch(config: ServeConfig) -> None:
    """Serves on a local Ray until SIGINT or SIGTERM. Raises `ConfigError` if the application cannot start."""
    server = config.localise()
    Keyring(keys_from_environment(server), server.tenants)  # a missing key is reported before the slow start
    with quiet_home() as home:
        _check_ray_keys(config)
        config.check_overrides(server)
        listen(*config.address).close()
        fetch_models(server)
        path = home / "serve_config.yaml"
        path.write_text(yaml.safe_dump(config.document))
        for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(number, signal.default_int_handler)
        try:
            _run(path, config, server)
        finally:
            _end_haproxy(home)


def _end_haproxy(home: Path) -> None:
    """Kills this server's HAProxy, which would hold the port for ever if Ray has died.

    Ours is the one whose config file is under `home`.
    """
    for process in psutil.process_iter(["name", "cmdline"]):
        if process.info["name"] == "haproxy" and f"{home}{os.sep}" in " ".join(process.info["cmdline"] or ()):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _check_ray_keys(config: ServeConfig) -> None:
    from ray.serve.schema import ServeDeploySchema

    try:
        ServeDeploySchema.model_validate(config.document, extra="forbid")
    except ValidationError as error:
        raise ConfigError(f"Bad config: {describe(error.errors()[0], 'the file')[1]}") from None


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket. Raises `ConfigError` if the address is taken or invalid."""
    try:
        return socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None


def announce(config: ServeConfig, server: ServerConfig) -> None:
    host, port = config.address
    click.echo(f"Endstop is serving {', '.join(model.name for model in server.models)} at http://{host}:{port}/v1")


def _run(path: Path, config: ServeConfig, server: ServerConfig) -> None:
    from deployments.ray_internals import serve_run

    with contextlib.suppress(KeyboardInterrupt), local_ray(server) as is_alive:
        try:
            serve_run(str(path))
            _wait_until_running(config.application_name)
            announce(config, server)
            while is_alive():
                time.sleep(1)
        except (KeyboardInterrupt, click.Abort):
            click.echo("Shutting down.")
            asyncio.run(_drain(config.application_name, server))
            return
        raise click.ClickException("Ray has died, so the server has stopped. The system may have run out of memory.")


async def _drain(application: str, server: ServerConfig) -> None:
    """Has every ingress replica fail /health and finish its requests. A second Ctrl-C ends the wait.

    Ray Serve's own shutdown stops its proxy first, which cuts every connection.
    """
    from ray import serve

    from deployments.calls import ask_every_replica

    if (status := serve.status().applications.get(application)) is None or status.status == "DEPLOYING":
        return
    logging.getLogger("ray.serve").setLevel(logging.WARNING)  # it would announce the handle's router
    ingress = serve.get_app_handle(application)
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(server.drain_delay_s + server.drain_timeout_s):
            while set(await ask_every_replica(ingress, "drain", _ANSWER_TIMEOUT_S)) != {True}:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_S)


def _wait_until_running(name: str) -> None:
    from ray import serve

    while True:
        application = serve.status().applications.get(name)
        if application and application.status == "RUNNING":
            return
        if application and application.status == "DEPLOY_FAILED":
            report = "\n".join([application.message, *(each.message for each in application.deployments.values())])
            raise start_failure(report)
        time.sleep(_POLL_S)
