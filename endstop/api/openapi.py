"""Describes the routes at /docs. They read their own bodies, so FastAPI cannot tell the shapes by itself."""

from importlib.metadata import version
from typing import Any

from fastapi import FastAPI
from pydantic import BaseModel

from endstop.api.errors import ErrorReply

_REFERENCE = "#/components/schemas/{model}"


class _App(FastAPI):
    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        for operation in (operation for path in document["paths"].values() for operation in path.values()):
            for content in operation.get("requestBody", {}).get("content", {}).values():
                for schema in content["schema"]["anyOf"]:
                    document["components"]["schemas"] |= schema.pop("$defs", {})
        return document


def new_app() -> FastAPI:
    return _App(title="Endstop", version=version("endstop"), redoc_url=None)


def documented(
    reply: type[BaseModel], *bodies: type[BaseModel], streams: bool = False, error: type[BaseModel] = ErrorReply
) -> dict[str, Any]:
    """Returns the keyword arguments with which a route documents its reply and the bodies that it takes."""
    responses: dict[int | str, Any] = {"4XX": {"model": error}, "5XX": {"model": error}}
    if streams:
        responses[200] = {"content": {"text/event-stream": {}}}
    schema = {"anyOf": [body.model_json_schema(ref_template=_REFERENCE) for body in bodies]}
    request_body = {"requestBody": {"required": True, "content": {"application/json": {"schema": schema}}}}
    return {"response_model": reply, "responses": responses, "openapi_extra": request_body if bodies else None}
