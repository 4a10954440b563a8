"""The ingress deployment: the HTTP routes, over handles to the other stages."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncGenerator, Callable, Collection, Coroutine
from functools import partial
from typing import Any, TypedDict, TypeVar, cast

import httpx
from ray import serve
from starlette.types import Receive, Scope, Send

from deployments.calls import Handle, ask_every_replica, call
from deployments.feeds import Receiver
from deployments.haproxy import NoReuseMiddleware, is_behind_haproxy
from deployments.model_handles import ModelHandles
from deployments.ray_internals import BuildsOwnApp, sibling_handle
from deployments.replica import Replica, in_background
from endstop import metrics
from endstop.api.access import KEY_VARIABLE, keys_from_environment
from endstop.api.app import create_app
from endstop.api.ingress_state import IngressState
from endstop.api.middleware import CALLER_KEY
from endstop.config.model import model_deployment_name
from endstop.config.server import IngressConfig
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import ChoiceRequest, PoolingJob, TextChunk, Vectors

T = TypeVar("T")

logger = logging.getLogger("endstop")

_ANSWER_TIMEOUT_S = 2.0
_HEALTH_TIMEOUT_S = 8.0  # a busy replica is still a healthy one
_RECONFIGURING_S = 3.0
_REPLACEMENT_TIMEOUT_S = 60.0  # the cluster may have no room for one
_REPLACEMENT_POLL_S = 1.0


class IngressSettings(TypedDict):
    args: dict[str, Any]  # the keys of `IngressConfig`
    min_replicas: dict[str, int]  # for each model
    prefill_pools: list[str]  # their deployments


@serve.ingress()
class Ingress(Replica, BuildsOwnApp):
    role = "ingress"

    async def __init__(self, settings: IngressSettings, handles: dict[str, Handle]) -> None:  # type: ignore[misc]
        """`handles` has every other deployment, by name."""
        super().__init__()
        config = IngressConfig.model_validate(settings["args"])
        if keys := keys_from_environment(config):
            logger.info("Requests need one of the %d keys in %s.", len(keys), KEY_VARIABLE)
        self._graph = RayGraph(handles, settings)
        self._app = app = create_app(self._graph, config, keys, proxy_echoes_request_id=True)
        if is_behind_haproxy():
            app.add_middleware(NoReuseMiddleware)
        self._state: IngressState = app.state.ingress
        exchange = partial(call, handles["registry"].exchange_usage, serve.get_replica_context().replica_id.unique_id)
        self._tasks = list(
            map(in_background, [self._state.quotas.keep_in_step(exchange), self._state.follow_key_files()])
        )

    async def reconfigure(self, settings: IngressSettings) -> None:
        """Ray calls this after the constructor, and with each new config. If it raised, Ray would end the replica."""
        self._graph.configure(settings)
        try:
            self._state.configure(IngressConfig.model_validate(settings["args"]))
        except ConfigError as error:
            logger.error("Ingress keeps its old config. %s", error)

    async def relay(self, method: str, path: str, body: bytes) -> tuple[int, dict[str, str], bytes]:
        """Answers an HTTP request that comes by handle. Whoever has a handle is in the cluster, and needs no key."""

        async def as_operator(scope: Scope, receive: Receive, send: Send) -> None:
            await self._app({**scope, CALLER_KEY: self._state.keyring.operator}, receive, send)

        request = httpx.Request(method, f"http://ingress{path}", content=body)
        response = await httpx.ASGITransport(as_operator).handle_async_request(request)
        return response.status_code, dict(response.headers), await response.aread()

    async def drain(self) -> bool:
        return self._state.drain()

    async def stats(self) -> dict[str, Any]:
        return await super().stats() | {"tenants": metrics.tokens_by_tenant(), "resumes": metrics.count_resumes()}


class _Remote:
    """Has each method of an object in another deployment, whose method `dispatcher` calls them by name."""

    def __init__(self, handle: Handle, dispatcher: str) -> None:
        self._run = handle.options(method_name=dispatcher)

    def __getattr__(self, method_name: str) -> Any:
        return partial(call, self._run, method_name)


class RayGraph:
    """The `Graph` whose stages are Ray Serve deployments."""

    def __init__(self, handles: dict[str, Handle], settings: IngressSettings) -> None:
        self.preprocessor: Any = _Remote(handles["preprocess"], "run")
        self.responses: Any = _Remote(handles["registry"], "responses")
        self._stages = {name: handles[name] for name in ("preprocess", "postprocess", "registry")}
        self._own_handle = sibling_handle("ingress")
        self._postprocess = Receiver(handles["postprocess"], "stream")
        self._models = ModelHandles()
        self._surveys: dict[str, asyncio.Future[Any]] = {}
        self._prefill_pools: dict[str, Handle] = {}
        # A model that is added later is not missed until it has been up.
        self._have_answered = set(settings["min_replicas"])
        self.configure(settings)

    def configure(self, settings: IngressSettings) -> None:
        min_replicas, known = settings["min_replicas"], self._prefill_pools
        self._models.configure(min_replicas.keys())
        self._prefill_pools = {name: known.get(name) or sibling_handle(name) for name in settings["prefill_pools"]}
        self._always_on = [name for name, count in min_replicas.items() if count > 0]
        self._have_answered &= set(self._always_on)

    def stream(self, choice: ChoiceRequest) -> AsyncGenerator[TextChunk, None]:
        return self._postprocess.stream(choice)

    async def pool(self, job: PoolingJob) -> Vectors:
        return cast(Vectors, await self._models[job.model].call("pool", job.request))

    async def unavailable(self) -> list[str]:
        async def survey() -> list[str]:
            stages = ["preprocess", "postprocess"]  # warm requests do not need the registry
            checks = {name: _answers_in_time(self._stages[name]) for name in stages}
            checks |= {model_deployment_name(name): self._is_model_in_order(name) for name in self._always_on}
            results = await asyncio.gather(*checks.values())
            return [name for name, is_up in zip(checks, results, strict=True) if not is_up]

        return await self._shared("health", survey)

    async def stats(self) -> dict[str, Any]:
        replicas = await self._ask_everyone("stats")
        counts: Any = next((report.pop("counts") for report in replicas if report["role"] == "registry"), {})
        tenants: dict[str, Counter[str]] = defaultdict(Counter)
        for report in replicas:
            for name, tokens in report.pop("tenants", {}).items():
                tenants[name].update(tokens)
        num_resumes = sum(report.pop("resumes", 0) for report in replicas)
        return {"replicas": replicas, "registry": counts, "tenants": tenants, "resumes": num_resumes}

    async def metrics(self) -> bytes:
        return await asyncio.to_thread(metrics.exposition, await self._ask_everyone("metrics"))

    async def await_replacements(self, count: int, since: float, roles: Collection[str]) -> None:
        async def survey() -> list[dict[str, Any]]:
            await asyncio.sleep(_REPLACEMENT_POLL_S)
            return await self._ask_everyone("stats")

        deadline = time.monotonic() + _REPLACEMENT_TIMEOUT_S
        while time.monotonic() < deadline:
            reports = await self._shared("replacements", survey)
            reports = [each for each in reports if each["role"] != "prefill"]
            ages = (each["uptime_s"] for each in reports if each.get("model", each["role"]) in roles)
            if sum(age <= time.monotonic() - since for age in ages) >= count:
                return

    async def _is_model_in_order(self, name: str) -> bool:
        if (model := self._models.current.get(name)) is None:
            return True
        is_up = await _answers_in_time(model.handle, may_wait=name in self._have_answered)
        if is_up and name in self._always_on:  # a new config may have come meanwhile
            self._have_answered.add(name)
        return is_up or name not in self._have_answered

    async def _ask_everyone(self, method_name: str) -> list[Any]:
        models = [*(model.handle for model in self._models.current.values()), *self._prefill_pools.values()]
        handles = [self._own_handle, *self._stages.values(), *models]
        answers = await asyncio.gather(*(ask_every_replica(each, method_name, _ANSWER_TIMEOUT_S) for each in handles))
        return [answer for each in answers for answer in each]

    async def _shared(self, name: str, survey: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Runs `survey` once for all callers that overlap. No caller's end cancels it."""
        if name not in self._surveys or self._surveys[name].done():
            self._surveys[name] = in_background(survey())
        result: T = await asyncio.shield(self._surveys[name])
        return result


async def _answers_in_time(handle: Handle, may_wait: bool = True) -> bool:
    """Returns whether any replica answers. Ray leaves one out for a moment while it gives it a new config."""
    deadline = time.monotonic() + (_RECONFIGURING_S if may_wait else 0)
    while not await ask_every_replica(handle, "stats", _HEALTH_TIMEOUT_S):
        if time.monotonic() > deadline:
            return False
        await asyncio.sleep(_RECONFIGURING_S / 10)
    return True
