"""`endstop serve --in-process`: the same routes and stages in this one process, with no Ray."""

import asyncio
import contextlib
import logging
import os
import signal
import socket
import time
from collections.abc import Iterator

import click
import uvicorn
from fastapi import FastAPI

from endstop.api.access import keys_from_environment
from endstop.api.app import create_app
from endstop.api.ingress_state import IngressState
from endstop.api.service_routes import model_card
from endstop.config.server import ServerConfig
from endstop.logs import log_to
from endstop.models.checkpoint import fetch_models
from endstop.stages.local import LocalGraph
from endstop_cli.config_source import ConfigSource, report_refusal, report_success
from endstop_cli.launch import download, listen
from endstop_cli.memory import check_memory
from endstop_cli.serve_config import ServeConfig
from endstop_cli.summary import announce
from endstop_cli.terminal import say, step

_WATCH_PERIOD_S = 1.0


class _HttpServer(uvicorn.Server):
    """Drains on a signal, and goes on answering meanwhile. uvicorn's own would close its port at once."""

    def __init__(self, app: FastAPI, source: ConfigSource) -> None:
        super().__init__(uvicorn.Config(app, log_level="warning", lifespan="off", timeout_graceful_shutdown=1))
        self._state: IngressState = app.state.ingress
        self._source = source
        self._deadline: float | None = None

    @contextlib.contextmanager
    def capture_signals(self) -> Iterator[None]:
        """Unlike uvicorn's own, it does not raise the signal again, so the status is 0."""
        self._source.on_signals(lambda *_: self.stop())
        yield

    def stop(self) -> None:
        """The second call ends the wait."""
        self.should_exit = self._deadline is not None
        self._deadline = time.monotonic() + self._state.config.drain_delay_s + self._state.config.drain_timeout_s

    async def on_tick(self, counter: int) -> bool:
        if self._deadline is not None:
            if not self._state.is_draining:
                say("Shutting down.")
            self.should_exit |= self._state.drain() or time.monotonic() > self._deadline
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        logging.getLogger("uvicorn.error").disabled = True  # it would print a traceback for each stream that it cuts
        await super().shutdown(sockets)


def serve_in_process(source: ConfigSource) -> None:
    """Returns after SIGINT or SIGTERM. Raises `ConfigError` if a model cannot start."""
    config, server = source.read()
    listen(*config.address).close()  # a port that is taken is reported before the slow start
    os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")  # torch's threads would spin on the event loop's core
    os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
    source.on_signals(signal.default_int_handler)
    log_to(None)
    with contextlib.suppress(KeyboardInterrupt):
        download(server)
        asyncio.run(_serve(source, config, server))


async def _serve(source: ConfigSource, config: ServeConfig, server: ServerConfig) -> None:
    with step("Loading the models"):
        graph = await LocalGraph.start(server)
    with contextlib.closing(graph), listen(*config.address) as listener:
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # connections inherit it
        app = create_app(graph, server, keys_from_environment(server))
        http, state = _HttpServer(app, source), app.state.ingress
        _chores = list(map(asyncio.create_task, [state.follow_key_files(), _reload_when_asked(source, graph, state)]))
        serving = asyncio.create_task(http.serve([listener]))
        cards = [card.model_dump() for card in map(model_card, await graph.preprocessor.describe(None))]
        announce(config.address, server, cards, (await graph.stats())["replicas"])
        while not serving.done() and not graph.failures():
            await asyncio.wait([serving], timeout=_WATCH_PERIOD_S)
        if failures := graph.failures():  # only a new process can replace an engine, so leave that to a supervisor
            http.stop()
            await serving
            causes = " ".join(f"{name}: {cause}" for name, cause in failures.items())
            raise click.ClickException(f"The server has stopped. {causes}")
        serving.result()


async def _reload_when_asked(source: ConfigSource, graph: LocalGraph, state: IngressState) -> None:
    while True:
        await asyncio.sleep(_WATCH_PERIOD_S)
        if source.is_reload_wanted:
            say("Reading the config again.")
            try:
                _, server = await asyncio.to_thread(source.read)
                await asyncio.to_thread(check_memory, server)
                await asyncio.to_thread(fetch_models, server)
                apply_to_ingress = state.prepare(server)
                await graph.configure(server)
                apply_to_ingress()
            except Exception as error:  # whatever a new model raises, the old ones must go on
                report_refusal(error)
            else:
                report_success(server)
