"""HTTP responses that stop their work when the client goes away."""

import asyncio
from collections.abc import AsyncGenerator, Coroutine, Iterable
from contextlib import aclosing
from typing import Any, TypeVar

from pydantic import BaseModel
from starlette.requests import ClientDisconnect
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

T = TypeVar("T")


def json_response(body: BaseModel, status: int = 200) -> Response:
    return Response(body.model_dump_json(), status, media_type="application/json")


def encode_events(events: Iterable[BaseModel]) -> str:
    return "".join(f"data: {event.model_dump_json()}\n\n" for event in events)


async def while_connected(receive: Receive, work: Coroutine[Any, Any, T]) -> T:
    """Runs `work`, and cancels it if the client hangs up first. The request's body must have been read."""
    task = asyncio.ensure_future(work)
    hangup = asyncio.ensure_future(_hangup(receive))
    try:
        await asyncio.wait([task, hangup], return_when=asyncio.FIRST_COMPLETED)
        if not task.done():
            raise ClientDisconnect
        return task.result()
    finally:
        task.cancel()
        hangup.cancel()


async def _hangup(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass


class EventStream(Response):
    """Server-sent events. Headers wait for the first event, so a failure before it still gets its own status."""

    def __init__(self, events: AsyncGenerator[str, None]) -> None:
        super().__init__()
        self.raw_headers = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]
        self._events = events

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await while_connected(receive, self._send(send))
        except ClientDisconnect:
            return

    async def _send(self, send: Send) -> None:
        async with aclosing(self._events) as events:
            text: str | None = await anext(events)
            await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
            while text is not None:
                if text:
                    await send({"type": "http.response.body", "body": text.encode(), "more_body": True})
                text = await anext(events, None)
        await send({"type": "http.response.body", "body": b""})
