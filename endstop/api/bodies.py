"""Reads a request's body: bounded, strict JSON, then one of the request shapes."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import ValidationError
from starlette.requests import Request

from endstop import metrics
from endstop.api.fields import Body, parse_json
from endstop.protocol.errors import RequestError
from endstop.protocol.validation import describe

T = TypeVar("T")
B = TypeVar("B", bound=Body)

_INLINE_BYTES = 64 << 10  # validating more than this would hold up the streams on the event loop


async def read_body(
    request: Request, max_bytes: int, parse: Callable[[Any], T], reserve: Callable[[int], object] | None = None
) -> T:
    """Returns what `parse` makes of the body's JSON. `reserve` is told the size of each piece of a large body."""
    too_large = RequestError(
        f"The request body is over the limit of {max_bytes} bytes.", code="body_too_large", status=413
    )
    if int(request.headers.get("content-length", 0)) > max_bytes:
        raise too_large
    data = bytearray()
    async for piece in request.stream():
        data += piece
        if len(data) > max_bytes:
            raise too_large
        if reserve and len(data) > _INLINE_BYTES:
            reserve(len(piece))
    with metrics.STAGE_TIME.labels("parse").time():
        if len(data) <= _INLINE_BYTES:
            return parse(_decode(data))
        return await asyncio.to_thread(lambda: parse(_decode(data)))


def _decode(data: bytearray) -> Any:
    try:
        return parse_json(data.removeprefix(b"\xef\xbb\xbf"))
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}.", code="invalid_json") from None


def parse_body(shape: type[B], data: Any, is_strict: bool = True) -> B:
    """Returns the body, or raises `RequestError`. With `is_strict`, a field that would be left out is refused."""
    try:
        body = shape.model_validate(data)
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
        param, message = describe(problem, "The request body")
        code = "unsupported_parameter" if problem["type"] == "refused_field" else None
        raise RequestError(message, param, code) from None
    if is_strict and (path := next(body.left_out(), None)) is not None:
        raise RequestError(f"{path} is not supported by this server. Remove it.", path, "unsupported_parameter")
    return body
