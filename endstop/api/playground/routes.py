"""Serves the page's files. They hold no data, so they need no API key."""

from pathlib import Path

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from endstop.api.ingress_state import IngressState

_PREFIX = "/playground/"
_POLICY = [
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "connect")),
    "img-src 'self' data:",
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors")),
    "require-trusted-types-for 'script'",
    "trusted-types dompurify",
]
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",  # the browser asks each time, so an upgrade never leaves it with a mix of files
}


def is_page_path(path: str) -> bool:
    return path == "/" or path.startswith(_PREFIX)


def add_playground_routes(app: FastAPI, state: IngressState) -> None:
    files = StaticFiles(directory=Path(__file__).with_name("static"))

    @app.get("/", include_in_schema=False)
    @app.get(_PREFIX + "{name:path}", include_in_schema=False)
    async def playground(request: Request) -> Response:
        if not state.config.playground:
            raise HTTPException(404)
        response = await files.get_response(request.path_params.get("name", "index.html"), request.scope)
        response.headers.update(_HEADERS)
        return response
