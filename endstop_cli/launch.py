"""`endstop serve` on Ray: Ray's `serve run`, with checks beforehand, no outside contact and a useful exit status."""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path

import click
import httpx
import psutil
import yaml
from prometheus_client.parser import text_string_to_metric_families
from pydantic import ValidationError

from endstop.api.access import keys_from_environment
from endstop.config import ServerConfig
from endstop.models.checkpoint import fetch_models
from endstop.protocol.errors import ConfigError
from endstop.protocol.validation import describe
from endstop_cli.local_ray import local_ray, quiet_home, start_failure
from endstop_cli.remote import key_headers
from endstop_cli.serve_config import ServeConfig

_POLL_S = 0.25
DRAIN_S = 20  # how long open requests get to finish after a signal


def launch(config: ServeConfig) -> None:
    """Serves on a local Ray until SIGINT or SIGTERM. Raises `ConfigError` if the application cannot start."""
    server = config.localise()
    keys_from_environment(server.require_api_key)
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
            _let_requests_finish(*config.address)
            return
        raise click.ClickException("Ray has died, so the server has stopped. The system may have run out of memory.")


def _let_requests_finish(host: str, port: int) -> None:
    """Waits up to `DRAIN_S` for /metrics to show no open requests. A second Ctrl-C ends the wait.

    Ray Serve's own shutdown stops its proxy first, which cuts every connection.
    """
    address = httpx.URL(scheme="http", host={"0.0.0.0": "127.0.0.1", "::": "::1"}.get(host, host), port=int(port))
    deadline = time.monotonic() + DRAIN_S
    with (
        contextlib.suppress(httpx.HTTPError, ValueError),
        httpx.Client(headers=key_headers(), trust_env=False) as client,
    ):
        while time.monotonic() < deadline:
            families = text_string_to_metric_families(client.get(address.join("/metrics")).raise_for_status().text)
            if not any(
                sample.value for each in families if each.name == "endstop_open_requests" for sample in each.samples
            ):
                return
            time.sleep(_POLL_S)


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
