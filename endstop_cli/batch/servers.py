"""The two ways to send a batch's requests: to a server's URL, or to an application deployed for the purpose."""

import contextlib
import logging
import os
import signal
from collections.abc import AsyncIterator, Iterator
from typing import Any

import aiohttp

from endstop.config.server import ServerConfig
from endstop.models.checkpoint import fetch_models
from endstop.protocol.errors import ConfigError, ReplicaLostError, RequestError
from endstop_cli.batch.lines import HttpRequest
from endstop_cli.batch.runner import HttpResponse, Send
from endstop_cli.local_ray import local_ray, quiet_home, start_failure
from endstop_cli.remote import key_headers, root_url

_CONNECT_TIMEOUT_S = 30


@contextlib.asynccontextmanager
async def at_url(url: str) -> AsyncIterator[Send]:
    """Yields a function that sends requests to a running server. Raises `ConfigError` if there is none at `url`."""

    async def send(call: HttpRequest) -> HttpResponse:
        try:
            address = root_url(url) + call.path
            async with session.request(call.method, address, data=call.body, allow_redirects=False) as response:
                headers = {name.lower(): value for name, value in response.headers.items()}
                return HttpResponse(response.status, headers, await response.read())
        except (TimeoutError, ValueError, aiohttp.ClientError) as error:
            raise ConnectionError(str(error) or type(error).__name__) from error

    async with aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_TIMEOUT_S),
        headers=key_headers() | {"Content-Type": "application/json"},
    ) as session:
        try:
            probe = await send(HttpRequest("GET", "/v1/models", b""))
            if probe.status == 404:  # without this check, every line would be recorded as a 404
                raise ConfigError(f"{url} has no /v1/models. Check --url.")
        except ConnectionError as error:
            raise ConfigError(f"Cannot reach {url}: {error}") from None
        yield send


@contextlib.contextmanager
def deployed(config: ServerConfig, address: str | None, name: str) -> Iterator[Send]:
    """Deploys the config as the Serve application `name`, and yields a function that sends requests to it.

    It runs on the cluster at `address`, beside any other applications, or else on a local Ray. It has no route, and is
    reached by handle, not over HTTP.
    """
    with contextlib.ExitStack() as stack:
        if address is None:
            fetch_models(config)
            stack.enter_context(quiet_home(env_vars={}))
            stack.enter_context(local_ray(config, shows_logs=False))
        else:
            stack.enter_context(_connected(address))
        from ray import serve

        from deployments.calls import call as call_replica
        from deployments.ray_internals import is_serve_running
        from graphs.server import build

        logging.getLogger("ray.serve").setLevel(logging.ERROR)
        if not is_serve_running():
            serve.start(proxy_location="Disabled")
            if address:
                stack.callback(_shut_down_serve_if_unused)
        if address:  # a local Ray ends with everything on it
            stack.callback(serve.delete, name)
        try:
            handle: Any = serve.run(build(config.model_dump(exclude_unset=True)), name=name, route_prefix=None)
        except RuntimeError as error:
            raise start_failure(str(error)) from None

        async def send(call: HttpRequest) -> HttpResponse:
            try:
                return HttpResponse(*await call_replica(handle.relay, *call))
            except (ReplicaLostError, RequestError) as error:
                raise ConnectionError(str(error)) from error

        yield send


def _shut_down_serve_if_unused() -> None:
    from ray import serve

    if not serve.status().applications:
        serve.shutdown()


@contextlib.contextmanager
def _connected(address: str) -> Iterator[None]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    import ray

    if address == "local":  # Ray would start a new cluster, without the settings that keep it from contacting others
        raise ConfigError("--address is for a cluster that is running. Leave it out to start one.")
    try:
        ray.init(address=address, namespace="serve", logging_level=logging.WARNING, log_to_driver=False)
    except Exception as error:
        raise ConfigError(f"Cannot join the Ray cluster at {address}: {error}") from None
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # Ray has put in a handler of its own
    try:
        yield
    finally:
        ray.shutdown()
