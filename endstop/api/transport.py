"""HTTP responses: JSON, and streams of events."""

import asyncio
import contextlib
import time
from collections.abc import AsyncGenerator, Callable, Iterable

from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from endstop.api.middleware import RequestContext

KEEP_ALIVE_S = 15.0  # a stream that waits for a new replica must not look dead to the proxies on its way


def json_response(body: BaseModel, status: int = 200) -> Response:
    return Response(body.model_dump_json(), status, media_type="application/json")


def encode_events(events: Iterable[BaseModel]) -> str:
    return "".join(f"data: {event.model_dump_json()}\n\n" for event in events)


class EventStream(Response):
    """Server-sent events. The first is at hand already, so a failure before it has had its own status.

    A later failure is told in the stream, in the words of `failure_events`.
    """

    def __init__(
        self, first: str, events: AsyncGenerator[str, None], failure_events: Callable[[Exception], str]
    ) -> None:
        super().__init__()
        self.raw_headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        self._first, self._events = first, events
        self._failure_events = failure_events
        self._last_sent: float | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        ending = ""
        try:
            await RequestContext.of(scope).run(self._relay(send))
        except ClientDisconnect:
            raise
        except Exception as error:
            if self._last_sent is None:
                raise
            ending = self._failure_events(error)
        await self._send(send, {"type": "http.response.body", "body": ending.encode()})

    async def _relay(self, send: Send) -> None:
        async with contextlib.aclosing(self._events) as events:
            text: str | None = self._first
            await self._send(send, {"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            comments = asyncio.create_task(self._keep_alive(send))
            try:
                while text is not None:
                    if text:
                        await self._send(send, _part(text))
                    text = await anext(events, None)
            finally:
                comments.cancel()

    async def _keep_alive(self, send: Send) -> None:
        with contextlib.suppress(ClientDisconnect):
            while self._last_sent is not None:
                if (wait_s := self._last_sent + KEEP_ALIVE_S - time.monotonic()) > 0:
                    await asyncio.sleep(wait_s)
                else:
                    await self._send(send, _part(": keep-alive\n\n"))

    async def _send(self, send: Send, message: Message) -> None:
        self._last_sent = time.monotonic()
        await send(message)


def _part(text: str) -> Message:
    return {"type": "http.response.body", "body": text.encode(), "more_body": True}
