"""`endstop serve` on Ray: Ray's `serve run`, with checks beforehand, no outside contact and a useful exit status."""

import contextlib
import signal
import socket
import time
from pathlib import Path

import click
import yaml

from endstop.config.server import ServerConfig
from endstop.logs import COMPILING_NOTICE
from endstop.models.checkpoint import fetch_models
from endstop.protocol.errors import ConfigError
from endstop_cli.config_source import ConfigSource
from endstop_cli.local_ray import local_ray, quiet_home
from endstop_cli.memory import check_memory
from endstop_cli.serve_config import ServeConfig
from endstop_cli.summary import announce
from endstop_cli.terminal import logging_to, say, step

_POLL_S = 0.5


def launch(source: ConfigSource, is_verbose: bool) -> None:
    """Serves on a local Ray until SIGINT or SIGTERM. Raises `ConfigError` if the application cannot start."""
    config, server = source.read()
    with quiet_home(config.env_vars) as home:
        config.check_ray_keys(server)
        listen(*config.address).close()
        download(server)
        path = home / "serve_config.yaml"
        path.write_text(yaml.safe_dump(config.document))
        source.on_signals(signal.default_int_handler)
        log = None if is_verbose else Path(server.cache_dir, "logs", f"serve-{config.address[1]}.log")
        with logging_to(log) if log else contextlib.nullcontext():
            _run(path, source, config, server, log)


def listen(host: str, port: int) -> socket.socket:
    """Returns a listening socket. Raises `ConfigError` if the address is taken or invalid."""
    try:
        return socket.create_server((host, int(port)), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, OverflowError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot listen on {host}:{port}: {error}. Choose another --host or --port.") from None


def download(server: ServerConfig) -> None:
    """Fetches what is not on disk yet, if it can fit in memory. The hub's client shows each file's progress."""
    check_memory(server)
    with step("Fetching the models"):
        fetch_models(server)


def _run(path: Path, source: ConfigSource, config: ServeConfig, server: ServerConfig, log: Path | None) -> None:
    from deployments.ray_internals import serve_run
    from endstop_cli.application import Application

    application = Application(config, server)
    with contextlib.suppress(KeyboardInterrupt), contextlib.ExitStack() as stack:
        with step("Starting Ray", is_live=bool(log)):
            is_alive = stack.enter_context(local_ray(server))
        try:
            with step("Loading the models", is_live=bool(log)) as report:
                serve_run(str(path))
                application.wait_until_running(lambda waiting: report(_progress(waiting, log)))
            announce(
                config.address,
                server,
                application.get("/v1/models")["data"],
                application.get("/stats")["replicas"],
                log,
                config.env_vars,
            )
            while is_alive():
                time.sleep(_POLL_S)
                application.follow(source)
        except (KeyboardInterrupt, click.Abort):
            say("Shutting down.")
            application.drain()
            return
        raise click.ClickException("Ray has died, so the server has stopped. The system may have run out of memory.")


def _progress(waiting: list[str], log: Path | None) -> str:
    if log and COMPILING_NOTICE.encode() in log.read_bytes():
        return "compiling the kernels for this CPU, which takes a minute at the first start"
    return f"waiting for {', '.join(waiting) or 'Ray Serve'}"
