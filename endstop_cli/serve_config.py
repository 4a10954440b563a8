"""A Ray Serve config file, as the launcher reads and adjusts it."""

import sys
from collections.abc import Sequence
from importlib import resources
from pathlib import Path
from typing import Any, Self

import yaml

from endstop.config import ServerConfig, parse_config
from endstop.errors import ConfigError

_IMPORT_PATH = "graphs.server:build"


class ServeConfig:
    def __init__(self, document: Any, source: Path) -> None:
        try:
            (self._application,) = (app for app in document["applications"] if app["import_path"] == _IMPORT_PATH)
            self._args: dict[str, Any] = self._application.setdefault("args", {})
            self._args.setdefault("models", [])
            self._http = document["http_options"] = {"host": "127.0.0.1", "port": 8000} | document.get(
                "http_options", {}
            )
        except (AttributeError, KeyError, TypeError, ValueError):
            message = f"{source} must list one application with import_path: {_IMPORT_PATH}, and a mapping as its args."
            raise ConfigError(message) from None
        self.document: dict[str, Any] = document

    @classmethod
    def read(cls, path: Path | None) -> Self:
        path = path or _built_in()
        try:
            return cls(yaml.safe_load(path.read_bytes()), path)
        except OSError as error:
            raise ConfigError(f"Cannot read {path}: {error.strerror}.") from None
        except yaml.YAMLError as error:
            raise ConfigError(f"{path} is not valid YAML: {error}") from None

    @property
    def address(self) -> tuple[str, int]:
        return self._http["host"], self._http["port"]

    @property
    def application_name(self) -> str:
        return str(self._application.get("name", "default"))

    def override(
        self, models: Sequence[str], host: str | None, port: int | None, cache_dir: str | None, settings: Sequence[str]
    ) -> None:
        self._http.update({key: value for key, value in (("host", host), ("port", port)) if value is not None})
        if cache_dir:
            self._args["cache_dir"] = cache_dir
        if models:
            self._args["models"] = [{"id": model} for model in models]
        for key, value in map(_parse_setting, settings):
            self._args["models"] = [model | {key: value} for model in self.validated_models()]

    def validated_models(self) -> list[dict[str, Any]]:
        return [model.model_dump(exclude_unset=True) for model in parse_config(self._args).models]

    def localise(self) -> ServerConfig:
        """Validates the application's args, and fits the config to this machine.

        Ray will run with another home folder, so no path may keep its `~`.
        """
        config = parse_config(self._args)
        self._args["cache_dir"] = str(config.cache_path.absolute())
        self._args["models"] = self.validated_models()
        for model in self._args["models"]:
            for key in ("id", "chat_template"):
                if (model.get(key) or "").startswith("~"):
                    model[key] = str(Path(model[key]).expanduser())
        if sys.platform != "linux":
            for section in (self.document.get("controller_options", {}), self._application):
                section.get("runtime_env", {}).get("env_vars", {}).pop("RAY_SERVE_ENABLE_HA_PROXY", None)
        return parse_config(self._args)


def _built_in() -> Path:
    """A wheel carries the file inside this package; a checkout has it at its root."""
    packaged = Path(str(resources.files("endstop_cli") / "serve_config.yaml"))
    return packaged if packaged.exists() else packaged.parents[1] / "serve_config.yaml"


def _parse_setting(setting: str) -> tuple[str, Any]:
    key, equals, value = setting.partition("=")
    try:
        if equals:
            return key, yaml.safe_load(value)
    except yaml.YAMLError:
        pass
    raise ConfigError(f"--set takes KEY=VALUE with a YAML value, not {setting!r}.")
