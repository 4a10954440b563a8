"""Makes HAProxy tell ingress when a client has hung up."""

import os

from starlette.types import ASGIApp, Message, Receive, Scope, Send


def is_behind_haproxy() -> bool:
    return os.environ.get("RAY_SERVE_ENABLE_HA_PROXY") == "1"


class NoReuseMiddleware:
    """Has HAProxy open a new connection to ingress for each request. The client's own connection stays open.

    On a connection that it has used before, HAProxy may not pass on a hang-up that comes before the reply. A request
    that does not stream would then be generated to its end, for nobody.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_and_close(message: Message) -> None:
            # A refusal may leave the body unread, and closing would then reset the connection before it is delivered.
            if message["type"] == "http.response.start" and message["status"] < 400:
                message = {**message, "headers": [*message["headers"], (b"connection", b"close")]}
            await send(message)

        await self._app(scope, receive, send_and_close)
