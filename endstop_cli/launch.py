"""`endstop serve` on Ray: Ray's `serve run`, with checks beforehand, no outside contact and a useful exit status."""

import contextlib
import os
import signal
import socket
import time
from pathlib import Path

import click
import psutil
import yaml

from endstop.config.server import ServerConfig
from endstop.models.checkpoint import fetch_models
from endstop.protocol.errors import ConfigError
from endstop_cli.config_source import ConfigSource
from endstop_cli.local_ray import local_ray, quiet_home
from endstop_cli.serve_config import ServeConfig

_POLL_S = 0.5


def launch(source: ConfigSource) -> None:
    """Serves on a local Ray until SIGINT or SIGTERM. Raises `ConfigError` if the application cannot start."""
    config, server = source.read()
    with quiet_home() as home:
        config.check_ray_keys(server)
        listen(*config.address).close()
        fetch_models(server)
        path = home / "serve_config.yaml"
        path.write_text(yaml.safe_dump(config.document))
        source.on_signals(signal.default_int_handler)
        try:
            _run(path, source, config, server)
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


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket. Raises `ConfigError` if the address is taken or invalid."""
    try:
        return socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None


def announce(config: ServeConfig, server: ServerConfig) -> None:
    host, port = config.address
    click.echo(f"Endstop is serving {', '.join(model.name for model in server.models)} at http://{host}:{port}/v1")


def _run(path: Path, source: ConfigSource, config: ServeConfig, server: ServerConfig) -> None:
    from deployments.ray_internals import serve_run
    from endstop_cli.application import Application

    with contextlib.suppress(KeyboardInterrupt), local_ray(server) as is_alive:
        application = Application(config, server)
        try:
            serve_run(str(path))
            application.wait_until_running()
            announce(config, server)
            while is_alive():
                time.sleep(_POLL_S)
                application.follow(source)
        except (KeyboardInterrupt, click.Abort):
            click.echo("Shutting down.")
            application.drain()
            return
        raise click.ClickException("Ray has died, so the server has stopped. The system may have run out of memory.")
