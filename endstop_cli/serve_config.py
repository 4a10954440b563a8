"""A Ray Serve config file, as the launcher reads and adjusts it."""

import contextlib
import sys
from collections.abc import Sequence
from functools import reduce
from importlib import resources
from pathlib import Path
from typing import Any, Self

import yaml
from pydantic import TypeAdapter, ValidationError

from endstop.config.server import ServerConfig, parse_config
from endstop.models.checkpoint import Checkpoint, local_path, names_folder
from endstop.protocol.errors import ConfigError
from endstop.protocol.validation import describe

_IMPORT_PATH = "graphs.server:build"


class _StrictLoader(yaml.SafeLoader):
    """A YAML loader that refuses duplicate keys. PyYAML would let the second silently replace the first."""

    def compose_mapping_node(self, anchor: Any) -> yaml.MappingNode:
        node, seen = super().compose_mapping_node(anchor), set()
        for key in (key for key, _ in node.value if isinstance(key, yaml.ScalarNode)):
            if key.value in seen:
                raise yaml.YAMLError(f"the key {key.value} is given a second time on line {key.start_mark.line + 1}.")
            seen.add(key.value)
        return node


class ServeConfig:
    """A Ray Serve config with one Endstop application. Its methods edit `document` in place."""

    def __init__(self, document: Any, source: Path) -> None:
        try:
            (self._application,) = (app for app in document["applications"] if app["import_path"] == _IMPORT_PATH)
            self._args: dict[str, Any] = self._application.setdefault("args", {})
            self._args.setdefault("models", [])
        except (AttributeError, KeyError, TypeError, ValueError):
            message = f"{source} must list one application with import_path: {_IMPORT_PATH}, and a mapping as its args."
            raise ConfigError(message) from None
        if not isinstance(http := document.get("http_options") or {}, dict):
            raise ConfigError(f"http_options in {source} must be a mapping.")
        self._http: dict[str, Any] = {"host": "127.0.0.1", "port": 8000} | http
        document["http_options"] = self._http
        self.document: dict[str, Any] = document

    @classmethod
    def read(cls, path: Path | None) -> Self:
        """Reads the file at `path`, or the built-in config if that is None."""
        path = path or _built_in()
        try:
            return cls(yaml.load(path.read_bytes(), _StrictLoader), path)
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

    @property
    def env_vars(self) -> dict[str, str]:
        """The variables in the application's `runtime_env`, or none if `check_ray_keys` will refuse them."""
        with contextlib.suppress(KeyError, TypeError, ValidationError):
            return TypeAdapter(dict[str, str]).validate_python(self._application["runtime_env"]["env_vars"])
        return {}

    @property
    def fixed_settings(self) -> dict[str, Any]:
        """What a running server cannot change."""
        of_serve = ("http_options", "grpc_options", "proxy_location", "controller_options")
        return {key: self.document.get(key) for key in of_serve} | {"The application's name": self.application_name}

    def override(
        self, models: Sequence[str], host: str | None, port: int | None, cache_dir: str | None, settings: Sequence[str]
    ) -> None:
        """Applies the command line's flags. `models` replace the file's, and `settings` apply to every model."""
        self._http.update({key: value for key, value in (("host", host), ("port", port)) if value is not None})
        if cache_dir:
            self._args["cache_dir"] = cache_dir
        if models:
            self._args["models"] = [{"id": model} for model in models]
        changes: Any = reduce(_merged, map(_parse_setting, settings), {})
        if changes:
            self._args["models"] = [_merged(model, changes) for model in self.validated_models()]

    def check_ray_keys(self, server: ServerConfig) -> None:
        """Raises `ConfigError` for a fault outside `args`, such as an override for a deployment that does not exist."""
        from ray.runtime_env import RuntimeEnv
        from ray.serve.schema import ServeDeploySchema

        try:
            ServeDeploySchema.model_validate(self.document, extra="forbid")
        except ValidationError as error:
            raise ConfigError(f"Bad config: {describe(error.errors()[0], 'the file')[1]}") from None
        try:
            RuntimeEnv(**self._application.get("runtime_env") or {})
        except (TypeError, ValueError) as error:
            raise ConfigError(f"Bad config: the application's runtime_env: {error}") from None
        for deployment in self._application.get("deployments") or ():
            if deployment["name"] not in server.deployment_names:
                raise ConfigError(
                    f"deployments has an override for {deployment['name']}, "
                    f"but the deployments are {', '.join(server.deployment_names)}."
                )

    def validated_models(self) -> list[dict[str, Any]]:
        return [model.model_dump(exclude_unset=True) for model in parse_config(self._args).models]

    def localise(self) -> ServerConfig:
        """Validates the application's args, and fits the config to this machine.

        Ray will run with another home and working folder, so every path becomes absolute.
        """
        config = parse_config(self._args)
        self._args["cache_dir"] = str(local_path(config.cache_dir))
        self._args["models"] = self.validated_models()
        for model, parsed in zip(self._args["models"], config.models, strict=True):
            checkpoint, draft = Checkpoint.of(parsed), Checkpoint.of_draft(parsed)
            if checkpoint.is_local:
                model["id"] = checkpoint.absolute_id()
            if draft and draft.is_local:
                model["engine_args"]["speculative_config"]["model"] = draft.absolute_id()
            for adapter in model.get("adapters", ()):
                if names_folder(adapter["id"]):
                    adapter["id"] = str(local_path(adapter["id"]))
            if parsed.kv_store:
                model["kv_store"]["dir"] = str(local_path(parsed.kv_store.dir))
            if (template := model.get("chat_template")) and "{" not in template:
                model["chat_template"] = _template_text(local_path(template))
        for tenant in self._args.get("tenants", ()):
            if tenant.get("api_key_file"):
                tenant["api_key_file"] = str(local_path(tenant["api_key_file"]))
        if sys.platform != "linux":
            for section in (self.document.get("controller_options", {}), self._application):
                section.get("runtime_env", {}).get("env_vars", {}).pop("RAY_SERVE_ENABLE_HA_PROXY", None)
        return parse_config(self._args)


def _built_in() -> Path:
    """Returns the default config's path: inside this package in a wheel, and at the root in a checkout."""
    packaged = Path(str(resources.files("endstop_cli") / "serve_config.yaml"))
    return packaged if packaged.exists() else packaged.parents[1] / "serve_config.yaml"


def _template_text(path: Path) -> str:
    """Returns a template file's text, so that editing the file changes the config. A bad file is left to preprocess."""
    try:
        text = path.read_text("utf-8-sig")
    except (OSError, UnicodeError):
        return str(path)
    return text if "{" in text else str(path)


def _merged(base: Any, changes: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(changes, dict)):
        return changes
    return base | {key: _merged(base.get(key), value) for key, value in changes.items()}


def _parse_setting(setting: str) -> Any:
    """Parses a --set argument into nested dicts: `a.b=1` becomes `{"a": {"b": 1}}`."""
    path, equals, value = setting.partition("=")
    try:
        if equals:
            return reduce(lambda inner, key: {key: inner}, reversed(path.split(".")), yaml.safe_load(value))
    except yaml.YAMLError:
        pass
    raise ConfigError(f"--set takes KEY=VALUE with a YAML value, not {setting!r}.")
