"""Builds the ASGI app: the middleware, and a table of each dialect's routes."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel
from starlette.exceptions import HTTPException

from endstop.api.anthropic.routes import add_anthropic_routes
from endstop.api.chat.reply import ChatReply, ChatWriter
from endstop.api.chat.request import ChatRequest
from endstop.api.completions.reply import CompletionReply, CompletionWriter
from endstop.api.completions.request import CompletionRequest
from endstop.api.cors import CorsMiddleware
from endstop.api.errors import error_response
from endstop.api.generation import GenerationFields
from endstop.api.handler import RequestHandler
from endstop.api.ingress_state import IngressState
from endstop.api.middleware import RequestMiddleware
from endstop.api.openapi import documented, new_app
from endstop.api.playground.routes import add_playground_routes
from endstop.api.pooling import replies as pooling
from endstop.api.pooling.requests import ClassifyRequest, EmbeddingRequest, PoolingFields, RerankRequest, ScoreRequest
from endstop.api.responses.routes import add_responses_routes
from endstop.api.service_routes import add_service_routes
from endstop.api.writer import ReplyWriter
from endstop.config.server import IngressConfig
from endstop.protocol.errors import RequestError
from endstop.protocol.validation import describe
from endstop.stages.graph import Graph

# By path: the body, which lowers itself to a neutral input; the reply, for /docs; and what writes that reply.
_GENERATION_ROUTES: dict[str, tuple[type[GenerationFields], type[BaseModel], type[ReplyWriter[Any]]]] = {
    "/v1/chat/completions": (ChatRequest, ChatReply, ChatWriter),
    "/v1/completions": (CompletionRequest, CompletionReply, CompletionWriter),
}
_POOLING_ROUTES: dict[str, tuple[type[PoolingFields], type[BaseModel], Callable[..., BaseModel]]] = {
    "/v1/embeddings": (EmbeddingRequest, pooling.EmbeddingReply, pooling.write_embeddings),
    "/v1/classify": (ClassifyRequest, pooling.ClassifyReply, pooling.write_classes),
    "/v1/score": (ScoreRequest, pooling.ScoreReply, pooling.write_scores),
    "/v1/rerank": (RerankRequest, pooling.RerankReply, pooling.write_ranking),
}
# Where vLLM's and Cohere's clients look for them.
_ALIASES = {"/v1/classify": ["/classify"], "/v1/score": ["/score"], "/v1/rerank": ["/rerank", "/v2/rerank"]}


def create_app(
    graph: Graph, config: IngressConfig, api_keys: Sequence[str] = (), proxy_echoes_request_id: bool = False
) -> FastAPI:
    """Returns the app for a graph. Ray's proxies send X-Request-ID back themselves; without one, the app does.

    Its `IngressState` is `app.state.ingress`.
    """
    app = new_app()
    state = app.state.ingress = IngressState(config, api_keys)
    handler = RequestHandler(graph, state)
    app.add_exception_handler(HTTPException, _on_error)
    app.add_exception_handler(RequestValidationError, _on_error)
    app.add_middleware(RequestMiddleware, state, proxy_echoes_request_id)
    app.add_middleware(CorsMiddleware, state)  # outermost: a preflight has no key, and a page must see refusals

    for path, (body, reply, writer) in _GENERATION_ROUTES.items():
        _add_route(app, path, _endpoint(handler.generate, body, writer), documented(reply, body, streams=True))
    for path, (inputs, reply, write) in _POOLING_ROUTES.items():
        _add_route(app, path, _endpoint(handler.pool, inputs, write), documented(reply, inputs))
    add_responses_routes(app, handler)
    add_anthropic_routes(app, handler)
    add_service_routes(app, handler)
    add_playground_routes(app, state)
    return app


def _add_route(app: FastAPI, path: str, endpoint: Any, documentation: dict[str, Any]) -> None:
    app.post(path, name=path.removeprefix("/v1/").replace("/", "_"), **documentation)(endpoint)
    for alias in _ALIASES.get(path, ()):
        app.post(alias, include_in_schema=False)(endpoint)


def _endpoint(serve: Callable[..., Awaitable[Response]], *args: Any) -> Any:
    async def endpoint(request: Request) -> Response:
        return await serve(request, *args)

    return endpoint


async def _on_error(request: Request, error: Exception) -> Response:
    if isinstance(error, RequestValidationError):  # of a query parameter
        problem = error.errors()[0]
        param, message = describe(problem | {"loc": problem["loc"][1:]}, "The query")
        error = RequestError(message, param)
    return error_response(error, request.scope["path"].removeprefix(request.scope.get("root_path", "")))
