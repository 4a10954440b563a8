"""The routes under /v1/responses."""

import asyncio
import secrets
from functools import partial
from typing import Annotated, Any, Literal

from fastapi import FastAPI, Query, Request, Response
from pydantic import BaseModel
from pydantic_core import from_json

from endstop.api.handler import RequestHandler
from endstop.api.middleware import RequestContext
from endstop.api.openapi import documented
from endstop.api.responses.history import History
from endstop.api.responses.reply import ResponsesReply, ResponsesWriter
from endstop.api.responses.request import ResponsesRequest
from endstop.api.transport import json_response
from endstop.protocol.errors import RequestError
from endstop.protocol.validation import quote


class Deleted(BaseModel):
    id: str
    object: Literal["response"] = "response"
    deleted: bool = True


class ItemList(BaseModel):
    object: Literal["list"] = "list"
    data: list[dict[str, Any]]
    first_id: str
    last_id: str
    has_more: bool


def add_responses_routes(app: FastAPI, handler: RequestHandler) -> None:
    @app.post("/v1/responses", **documented(ResponsesReply, ResponsesRequest, streams=True))
    async def responses(request: Request) -> Response:
        body = await handler.read(request, partial(handler.parse, request, ResponsesRequest))
        history = History(handler, request)
        items = await history.conversation(body)
        given = await asyncio.to_thread(body.lower, items)
        # A client chooses its request's id, and may use one twice.
        reply_id = f"{ResponsesWriter.id_prefix}{secrets.token_hex(8)}{RequestContext.of(request.scope).id}"
        new_writer = partial(ResponsesWriter, body, given, reply_id, partial(history.keep, body, items))
        return await handler.reply(request, given, reply_id, new_writer)

    @app.get("/v1/responses/{response_id}", **documented(ResponsesReply))
    async def get_response(request: Request, response_id: str, stream: bool = False) -> Response:
        if stream:
            raise RequestError("stream is true, but a stored response's events are not kept.", "stream")
        return Response((await History(handler, request).get(response_id)).json, media_type="application/json")

    @app.delete("/v1/responses/{response_id}", **documented(Deleted))
    async def delete_response(request: Request, response_id: str) -> Response:
        await History(handler, request).delete(response_id)
        return json_response(Deleted(id=response_id))

    @app.get("/v1/responses/{response_id}/input_items", **documented(ItemList))
    async def input_items(
        request: Request,
        response_id: str,
        limit: Annotated[int, Query(ge=1, le=100)] = 20,
        order: Literal["asc", "desc"] = "desc",
        after: str | None = None,
    ) -> Response:
        """The whole conversation that the response was given, a page at a time."""
        items = [item for item in (await History(handler, request).get(response_id)).items if not item.is_output]
        if order == "desc":
            items.reverse()
        if after:
            places = {item.id: index for index, item in enumerate(items)}
            if after not in places:
                raise RequestError(f"after is {quote(after)}, but this response has no such input item.", "after")
            items = items[places[after] + 1 :]
        page, has_more = items[:limit], len(items) > limit
        first_id, last_id = (page[0].id, page[-1].id) if page else ("", "")
        data = [from_json(item.json) for item in page]
        return json_response(ItemList(data=data, first_id=first_id, last_id=last_id, has_more=has_more))

    @app.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def other_route() -> Response:
        message = "This server can create, get and delete a response, and list its input items, and no more."
        raise RequestError(message, code="unsupported_parameter")
