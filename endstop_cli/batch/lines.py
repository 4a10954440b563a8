"""Reads a batch's input: its lines in any common encoding, and the request on each."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from typing import Any, BinaryIO, NamedTuple

from pydantic_core import from_json, to_json

from endstop.protocol.validation import quote

MAX_LINE_CHARACTERS = 64 << 20
_PATH = re.compile(r"/[!-~]*")


class BadLineError(Exception):
    """An error that fails one line of the batch, and goes in that line's output row."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class HttpRequest(NamedTuple):
    method: str
    path: str
    body: bytes


def read_lines(file: BinaryIO) -> Iterator[tuple[int, bytes]]:
    """Yields the number and the UTF-8 text of each line that is not blank. Undecodable bytes fail only their line."""
    buffered = io.BufferedReader(file)  # type: ignore[type-var]
    encoding = json.detect_encoding(buffered.peek(4)[:4])
    errors = "surrogateescape" if encoding.startswith("utf-8") else "endstop-mark"
    text = io.TextIOWrapper(buffered, encoding, errors)
    for number, line in enumerate(iter(lambda: text.readline(MAX_LINE_CHARACTERS + 1), ""), 1):
        rest = line
        while len(rest) > MAX_LINE_CHARACTERS and not rest.endswith("\n"):
            rest = text.readline(MAX_LINE_CHARACTERS + 1)
        if stripped := line.strip(" \t\r\n\ufeff\x1a"):  # files that were joined have a BOM in the middle too
            yield number, stripped.encode(errors="surrogateescape")


def parse_line(line: bytes) -> dict[str, Any]:
    """Returns a line's fields. Raises `BadLineError` unless it is a JSON object with a custom_id."""
    try:
        fields = from_json(line, allow_inf_nan=False)
    except ValueError as error:
        if len(line) >= MAX_LINE_CHARACTERS:
            raise BadLineError("line_too_long", f"it has over {MAX_LINE_CHARACTERS} characters") from None
        cause = str(error).replace("line 1 ", "")
        raise BadLineError("invalid_json_line", f"it is not valid JSON in the file's encoding: {cause}") from None
    if not isinstance(fields, dict):
        raise BadLineError("invalid_json_line", "it must be a JSON object")
    if not isinstance(custom_id := fields.get("custom_id"), str | int) or isinstance(custom_id, bool):
        fault = "is required" if custom_id is None else f"is {quote(custom_id)}, but must be a string"
        raise BadLineError("invalid_custom_id", f"custom_id {fault}")
    return fields


def as_request(fields: dict[str, Any]) -> HttpRequest:
    """Returns the HTTP request that a line's fields describe, without streaming. Raises `BadLineError` if invalid."""
    method, path, body = fields.get("method") or "POST", fields.get("url"), fields.get("body")
    if not isinstance(method, str) or method.upper() not in ("GET", "POST"):
        raise BadLineError("invalid_method", f'method is {quote(method)}, but must be "POST" or "GET"')
    if not isinstance(path, str) or not _PATH.fullmatch(path) or path.startswith("//"):
        raise BadLineError("invalid_url", f"url is {quote(path)}, but must be a route, such as /v1/chat/completions")
    if method.upper() == "GET":
        return HttpRequest("GET", path, b"")
    if not isinstance(body, dict):
        raise BadLineError("invalid_request", f"body is {quote(body)}, but must be an object")
    unstreamed = {name: value for name, value in body.items() if name not in ("stream", "stream_options")}
    return HttpRequest("POST", path, to_json(unstreamed))


# In UTF-16 and UTF-32, this replaces what cannot be decoded with a surrogate that makes its line invalid UTF-8.
codecs.register_error("endstop-mark", lambda error: ("\udcff", error.end))
