"""Lets pages from the config's `cors_origins` call the API."""

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from endstop.api import quotas
from endstop.api.ignored import IGNORED_HEADER
from endstop.api.ingress_state import IngressState


class CorsMiddleware:
    """Starlette's middleware, made again whenever the origins change."""

    def __init__(self, app: ASGIApp, state: IngressState) -> None:
        self._app = app
        self._state = state
        self._origins: list[str] = []
        self._with_cors = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if (origins := self._state.config.cors_origins) != self._origins:
            self._origins = origins
            self._with_cors = CORSMiddleware(
                self._app,
                allow_origins=origins,
                allow_methods=["GET", "POST", "DELETE"],
                allow_headers=["*"],
                expose_headers=["Retry-After", "X-Request-ID", IGNORED_HEADER, *quotas.HEADERS],
            )
        await (self._with_cors if origins else self._app)(scope, receive, send)
