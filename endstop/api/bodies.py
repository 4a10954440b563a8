"""Reads a request's body: bounded, strict JSON, then one of the request shapes."""

import asyncio
from collections.abc import Callable
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from endstop import metrics
from endstop.protocol.errors import RequestError
from endstop.protocol.validation import describe, quote

T = TypeVar("T")
B = TypeVar("B", bound=BaseModel)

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
        # Unlike the standard library's, this parser refuses NaN, lone surrogates and bottomless nesting.
        return from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        hint = " A \\u escape may be half of a surrogate pair." if "hex escape" in str(error) else ""
        raise RequestError(f"The request body is not valid JSON: {error}.{hint}", code="invalid_json") from None


def parse_body(shape: type[B], data: Any) -> B:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
        param, message = describe(problem, "The request body", "is not supported by this server. Remove it")
        if problem["type"] != "extra_forbidden":
            raise RequestError(message, param) from None
        if harmless := getattr(shape, "unsupported", {}).get(param):
            allowed = " or ".join(map(quote, harmless))
            message = f"{param} is {quote(problem['input'])}, but any value other than {allowed} is not supported."
        raise RequestError(message, param, "unsupported_parameter") from None
