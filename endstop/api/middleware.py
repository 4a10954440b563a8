"""What happens around every request: its id, its API key, its deadline, its permits, its metrics and its span."""

import asyncio
import contextlib
import logging
import time
import uuid
from collections.abc import Awaitable
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from endstop import metrics, tracing
from endstop.api.access import Caller
from endstop.api.errors import error_response
from endstop.api.ignored import IGNORED_HEADER
from endstop.api.ingress_state import IngressState
from endstop.api.limiter import Permit
from endstop.api.playground.routes import is_page_path
from endstop.api.quotas import Quota
from endstop.logs import current_request, safe_id
from endstop.protocol.errors import RequestError

T = TypeVar("T")

logger = logging.getLogger(__name__)

CALLER_KEY = "endstop.caller"  # in the scope of a request from inside the cluster, which needs no API key

_CLIENT_CLOSED = 499
_ID_HEADER = b"x-request-id"
_IGNORED_HEADER = IGNORED_HEADER.lower().encode()
_PIECE_BYTES = 256 << 10
_WATCHING_ROUTES = ("/health", "/stats", "/metrics")  # they must answer under overload


class RequestContext:
    """One request's id, caller, deadline and permits. The permits are released when it ends, however it ends."""

    caller: Caller  # set once its key has been checked
    quota: Quota

    def __init__(self, request_id: str, receive: Receive, timeout_s: float) -> None:
        self.id = request_id
        self.span = tracing.NO_SPAN
        self.ignored = ""  # the value of the header that names the fields which had no effect
        self.num_prompt_tokens = 0  # that its tenant has been charged for
        self.started = time.monotonic()
        self._receive = receive
        self._timeout_s = timeout_s
        self._held: list[Permit] = []

    @staticmethod
    def of(scope: Scope) -> "RequestContext":
        context: RequestContext = scope["endstop.context"]
        return context

    def hold(self, permit: Permit) -> Permit:
        self._held.append(permit)
        return permit

    def end(self) -> None:
        for permit in self._held:
            permit.release()

    async def run(self, work: Awaitable[T], reads_body: bool = False) -> T:
        """Returns the result of `work`, which is cancelled at the deadline or if the client hangs up.

        Watching for a hang-up consumes the body. So the body must have been read, unless `work` is what reads it.
        """
        task = asyncio.ensure_future(work)
        tasks: list[asyncio.Future[Any]] = [task] if reads_body else [task, asyncio.ensure_future(self._hangup())]
        try:
            time_left = self.started + self._timeout_s - time.monotonic()
            done, _ = await asyncio.wait(tasks, timeout=time_left, return_when=asyncio.FIRST_COMPLETED)
            if task in done:
                return task.result()
            if done:
                raise ClientDisconnect
            message = f"The request was stopped at this server's limit of {self._timeout_s:g} s."
            raise RequestError(message, code="request_timeout", status=504)
        finally:
            for each in tasks:
                each.cancel()

    async def _hangup(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass


class RequestMiddleware:
    """Gives each request its `RequestContext`, and refuses those that have no valid key or are past a bound."""

    def __init__(self, app: ASGIApp, state: IngressState, proxy_echoes_id: bool) -> None:
        self._app = app
        self._state = state
        self._proxy_echoes_id = proxy_echoes_id

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = dict(scope["headers"])
        given_id = headers.get(_ID_HEADER, b"")
        request_id = safe_id(given_id.decode(errors="replace")) or uuid.uuid4().hex
        context = scope["endstop.context"] = RequestContext(request_id, receive, self._state.config.request_timeout_s)
        current_request.set(request_id)
        status = _CLIENT_CLOSED
        quota: Quota | None = None

        async def send_and_note(message: Message) -> None:
            nonlocal status
            if message["type"] == "http.response.start":
                status = message["status"]
                if not (given_id and self._proxy_echoes_id):
                    message["headers"] = [*message["headers"], (_ID_HEADER, request_id.encode())]
                if context.ignored:
                    message["headers"] = [*message["headers"], (_IGNORED_HEADER, context.ignored.encode())]
                if quota and quota.is_limited:
                    limits = ((name.encode(), value.encode()) for name, value in quota.headers().items())
                    message["headers"] = [*message["headers"], *limits]
            await self._send_in_time(send, message)

        path = scope["path"].removeprefix(scope.get("root_path", ""))
        try:
            is_page = self._state.config.playground and is_page_path(path)
            if not (is_page or path == "/health"):
                context.caller = scope.get(CALLER_KEY) or self._state.keyring.identify(headers)
                quota = context.quota = self._state.quotas.of(context.caller.tenant)
            if is_page or path in _WATCHING_ROUTES:
                return await self._app(scope, receive, send_and_note)
            context.span = tracing.begin_request("HTTP", headers)
            context.span.set({"endstop.tenant": context.caller.tenant.name, "endstop.request_id": request_id})
            tracing.current_trace.set(context.span.traceparent)
            self._state.check_open()
            context.hold(self._state.open_requests.acquire(context.caller.tenant))
            gauge = metrics.OPEN.labels("POST" if scope["method"] == "POST" else "GET")
            with context.quota.opened(), gauge.track_inprogress():
                await self._app(scope, receive, send_and_note)
        except ClientDisconnect:
            pass
        except Exception as error:
            context.span.fail(error)
            response = error_response(error, path)
            if status == _CLIENT_CLOSED:
                with contextlib.suppress(ClientDisconnect):
                    await response(scope, receive, send_and_note)
        finally:
            context.end()
            self._record(scope, context, status)

    async def _send_in_time(self, send: Send, message: Message) -> None:
        """Sends, or drops a client that reads nothing. A large body goes in pieces, or the server would buffer it."""
        body, timeout_s = message.get("body", b""), self._state.config.reader_timeout_s
        try:
            for start in range(0, len(body) or 1, _PIECE_BYTES):
                end = start + _PIECE_BYTES
                piece = {"body": body[start:end], "more_body": end < len(body) or message.get("more_body", False)}
                async with asyncio.timeout(timeout_s):
                    await send({**message, **piece} if len(body) > _PIECE_BYTES else message)
        except TimeoutError:
            logger.warning("The client read nothing for %g s, and was dropped.", timeout_s)
            metrics.REFUSALS.labels("slow_reader").inc()
            raise ClientDisconnect from None

    def _record(self, scope: Scope, context: RequestContext, status: int) -> None:
        """Counts the request under its route's pattern, since a path may be anything."""
        route, seconds = getattr(scope.get("route"), "path", "none"), time.monotonic() - context.started
        if route not in _WATCHING_ROUTES:
            metrics.REQUESTS.labels(route, status).inc()
            metrics.REQUEST_TIME.labels(route).observe(seconds)
            context.span.set({"http.route": route, "http.response.status_code": status})
            context.span.end()
            if self._state.config.log_requests:
                logger.info("%s %d in %.3f s", route, status, seconds)
