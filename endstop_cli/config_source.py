"""Where `endstop serve` gets its config: a file and the command's flags, at the start and again on SIGHUP."""

import contextlib
import os
import signal
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from endstop.api.access import Keyring, keys_from_environment
from endstop.config.server import ServerConfig
from endstop.protocol.errors import ConfigError
from endstop_cli.serve_config import ServeConfig
from endstop_cli.terminal import say


class ConfigSource:
    def __init__(self, path: Path | None, **flags: Any) -> None:
        """`flags` are those of `ServeConfig.override`."""
        self.is_reload_wanted = False
        self._path = path
        self._flags = flags
        self._folder, self._home = Path.cwd(), Path.home()
        self._first: ServeConfig | None = None

    def read(self) -> tuple[ServeConfig, ServerConfig]:
        """Returns the file with the flags applied, and its validated `args`. Raises `ConfigError` for any fault."""
        self.is_reload_wanted = False
        with self._as_at_start():
            config = ServeConfig.read(self._path)
            config.override(**self._flags)
            server = config.localise()
        Keyring(keys_from_environment(server), server.tenants)  # a missing key is reported before anything slow
        self._first = self._first or config
        for key, value in self._first.fixed_settings.items():
            if config.fixed_settings[key] != value:
                raise ConfigError(f"{key} changes only at a restart.")
        return config, server

    def on_signals(self, stop: Callable[..., Any]) -> None:
        """Has SIGINT and SIGTERM call `stop`. So does SIGHUP, unless there is a file to read again."""
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, stop)
        signal.signal(signal.SIGHUP, self._want_reload if self._path else stop)

    def _want_reload(self, *_: object) -> None:
        self.is_reload_wanted = True

    @contextlib.contextmanager
    def _as_at_start(self) -> Iterator[None]:
        """Ray runs with another home and working folder, but the config's paths mean the user's."""
        home = Path.home()
        os.environ["HOME"] = str(self._home)
        try:
            with contextlib.chdir(self._folder):
                yield
        finally:
            os.environ["HOME"] = str(home)


def report_refusal(cause: Exception) -> None:
    say(f"The new config is refused, and the old one goes on serving. {cause}")


def report_success(server: ServerConfig) -> None:
    say(f"The new config is applied. Endstop is serving {', '.join(model.name for model in server.models)}.")
