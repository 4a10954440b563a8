"""The Serve application that `endstop serve` runs: waiting for it, giving it a new config, and draining it."""

import asyncio
import contextlib
import json
import logging
import time
from collections.abc import Callable
from typing import Any

import ray
from ray import serve

from deployments.calls import ask_every_replica, call
from deployments.ray_internals import serve_deploy
from endstop.api.access import check_stays_closed, keys_from_environment
from endstop.config.server import ServerConfig
from endstop.models.checkpoint import fetch_models
from endstop.protocol.errors import ConfigError
from endstop_cli.config_source import ConfigSource, report_refusal, report_success
from endstop_cli.local_ray import check_gpus, start_failure
from endstop_cli.memory import check_memory
from endstop_cli.serve_config import ServeConfig
from endstop_cli.terminal import say

_POLL_S = 0.25
_ANSWER_TIMEOUT_S = 5.0


class Application:
    def __init__(self, config: ServeConfig, server: ServerConfig) -> None:
        self._name = config.application_name
        self._config, self._server = config, server  # the last that ran
        self._pending: tuple[ServeConfig, ServerConfig] | None = None  # one that Ray is still working on
        self._waiting: list[str] = []  # the deployments that were not up when it last looked
        self._has_run = False

    def wait_until_running(self, report: Callable[[list[str]], None]) -> None:
        """Reports the deployments that are not up yet, again and again. Raises `ConfigError` if Ray gives up."""
        while not self._is_running():
            report(self._waiting)
            time.sleep(_POLL_S)
        self._has_run = True
        logging.getLogger("ray.serve").setLevel(logging.WARNING)  # it would announce each handle's router

    def get(self, path: str) -> Any:
        """Returns a route's JSON. It goes by handle, and so needs no key."""
        _, _, body = asyncio.run(call(serve.get_app_handle(self._name).relay, "GET", path, b""))
        return json.loads(body)

    def follow(self, source: ConfigSource) -> None:
        """Deploys the config file if it was asked to, and says how that ends. Call it again and again."""
        if source.is_reload_wanted:
            say("Reading the config again.")
            try:
                self._deploy(*source.read())
            except Exception as error:  # whatever the file holds, the server must go on
                report_refusal(error)
        try:
            if self._pending and self._is_running() and self._is_settled():
                (self._config, self._server), self._pending = self._pending, None
                report_success(self._server)
        except ConfigError as error:
            self._pending = None
            serve_deploy(self._config.document)
            report_refusal(error)

    def drain(self) -> None:
        """Has every ingress replica fail /health and finish its requests. A second Ctrl-C ends the wait.

        Ray Serve's own shutdown stops its proxy first, which cuts every connection.
        """
        if self._has_run:
            asyncio.run(self._drain(serve.get_app_handle(self._name)))

    async def _drain(self, ingress: object) -> None:
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(self._server.drain_delay_s + self._server.drain_timeout_s):
                while set(await ask_every_replica(ingress, "drain", _ANSWER_TIMEOUT_S)) != {True}:  # noqa: ASYNC110
                    await asyncio.sleep(_POLL_S)

    def _deploy(self, config: ServeConfig, server: ServerConfig) -> None:
        config.check_ray_keys(server)
        check_stays_closed(self._server, server, has_own_keys=bool(keys_from_environment()))
        check_gpus(server, ray.cluster_resources())
        check_memory(server)
        fetch_models(server)
        serve_deploy(config.document)
        self._pending = config, server

    def _is_running(self) -> bool:
        application = serve.status().applications.get(self._name)
        if application and application.status == "DEPLOY_FAILED":
            messages = [application.message, *(each.message for each in application.deployments.values())]
            raise start_failure("\n".join(messages))
        deployments = application.deployments if application else {}
        self._waiting = [name for name, deployment in deployments.items() if deployment.status != "HEALTHY"]
        return application is not None and application.status == "RUNNING"

    def _is_settled(self) -> bool:
        preprocess = serve.get_deployment_handle("preprocess", self._name)
        return set(asyncio.run(ask_every_replica(preprocess, "is_settled", _ANSWER_TIMEOUT_S))) == {True}
