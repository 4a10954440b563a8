"""The Serve application that `endstop serve` runs: waiting for it, giving it a new config, and draining it."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable

import click
import ray
from ray import serve

from deployments.calls import ask_every_replica
from deployments.ray_internals import serve_deploy
from endstop.config.server import ServerConfig
from endstop.models.checkpoint import fetch_models
from endstop.protocol.errors import ConfigError
from endstop_cli.config_source import ConfigSource, report_refusal, report_success
from endstop_cli.local_ray import check_gpus, start_failure
from endstop_cli.serve_config import ServeConfig

_POLL_S = 0.25
_ANSWER_TIMEOUT_S = 5.0


class Application:
    def __init__(self, config: ServeConfig, server: ServerConfig) -> None:
        self._name = config.application_name
        self._config, self._server = config, server  # the last that ran
        self._has_run = False

    def wait_until_running(self, gives_up: Callable[[], bool] = lambda: False) -> bool:
        """Returns False if it gave up first. Raises `ConfigError` if Ray has."""
        while not gives_up():
            application = serve.status().applications.get(self._name)
            if application and application.status == "RUNNING" and (not self._has_run or self._is_settled()):
                self._has_run = True
                logging.getLogger("ray.serve").setLevel(logging.WARNING)  # it would announce each handle's router
                return True
            if application and application.status == "DEPLOY_FAILED":
                messages = [application.message, *(each.message for each in application.deployments.values())]
                raise start_failure("\n".join(messages))
            time.sleep(_POLL_S)
        return False

    def reload(self, source: ConfigSource) -> None:
        """Applies the config file again, and says how that went. If it fails, the last config that ran is put back."""
        click.echo("Reading the config again.")
        try:
            config, server = source.read()
            config.check_ray_keys(server)
            check_gpus(server, ray.cluster_resources())
            fetch_models(server)
        except ConfigError as error:
            report_refusal(error)
            return
        try:
            serve_deploy(config.document)
            if self.wait_until_running(lambda: source.is_reload_wanted):
                self._config, self._server = config, server
                report_success(server)
        except ConfigError as error:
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

    def _is_settled(self) -> bool:
        preprocess = serve.get_deployment_handle("preprocess", self._name)
        return set(asyncio.run(ask_every_replica(preprocess, "is_settled", _ANSWER_TIMEOUT_S))) == {True}
