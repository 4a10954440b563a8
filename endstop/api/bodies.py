"""Reads a request's body: bounded, strict JSON, then one of the request shapes."""

from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError
from pydantic_core import from_json
from starlette.requests import Request

from endstop.errors import RequestError
from endstop.validation import describe

Body = TypeVar("Body", bound=BaseModel)


async def read_json(request: Request, max_bytes: int) -> Any:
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
    try:
        # Unlike the standard library's, this parser refuses NaN, lone surrogates and bottomless nesting.
        return from_json(data.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise RequestError(f"The request body is not valid JSON: {error}.", code="invalid_json") from None


def parse_body(shape: type[Body], data: Any) -> Body:
    try:
        return shape.model_validate(data)
    except ValidationError as error:
        problem = error.errors(include_url=False)[0]
        param, message = describe(problem, "The request body", "is not supported by this server. Remove it")
        code = "unsupported_parameter" if problem["type"] == "extra_forbidden" else None
        raise RequestError(message, param, code) from None
