"""The routes under /v1/messages."""

from functools import partial

from fastapi import FastAPI, Request, Response

from endstop.api.anthropic.reply import MessagesReply, MessagesWriter, TokenCount
from endstop.api.anthropic.request import MessagesRequest
from endstop.api.errors import AnthropicErrorReply
from endstop.api.handler import RequestHandler, on_behalf
from endstop.api.middleware import RequestContext
from endstop.api.openapi import documented
from endstop.api.transport import json_response


def add_anthropic_routes(app: FastAPI, handler: RequestHandler) -> None:
    @app.post("/v1/messages", **documented(MessagesReply, MessagesRequest, streams=True, error=AnthropicErrorReply))
    async def messages(request: Request) -> Response:
        return await handler.generate(request, MessagesRequest, MessagesWriter)

    @app.post("/v1/messages/count_tokens", **documented(TokenCount, MessagesRequest, error=AnthropicErrorReply))
    async def count_tokens(request: Request) -> Response:
        given = await handler.read(request, lambda data: handler.parse(request, MessagesRequest, data).lower())
        given = on_behalf(RequestContext.of(request.scope), given)
        count = await handler.preprocess(request, partial(handler.graph.preprocessor.count_tokens, given))
        return json_response(TokenCount(input_tokens=count))
