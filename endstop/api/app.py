"""The routes."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.responses import PlainTextResponse

from endstop.api import pooling_replies, replies
from endstop.api.answers import Answers
from endstop.api.bodies import parse_body
from endstop.api.conversation import Conversation
from endstop.api.errors import error_response
from endstop.api.openapi import documented, new_app
from endstop.api.pooling_requests import ClassifyRequest, EmbeddingRequest, PoolingBody, RerankRequest, ScoreRequest
from endstop.api.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from endstop.api.responses.items import needs_state
from endstop.api.responses.request import ResponsesRequest, in_our_terms, parse_responses
from endstop.api.responses.writer import ResponseReply, ResponsesWriter
from endstop.api.transport import json_response
from endstop.api.visit import Visits
from endstop.api.writers import ChatWriter, CompletionWriter
from endstop.config import IngressConfig
from endstop.errors import RequestError
from endstop.stages.ingress import Graph

_POOLING_ROUTES: list[tuple[type[PoolingBody], type[pooling_replies.PoolingReply], Any, list[str]]] = [
    (EmbeddingRequest, pooling_replies.EmbeddingReply, pooling_replies.write_embeddings, []),
    (ClassifyRequest, pooling_replies.ClassifyReply, pooling_replies.write_classes, ["/classify"]),
    (ScoreRequest, pooling_replies.ScoreReply, pooling_replies.write_scores, ["/score"]),
    (RerankRequest, pooling_replies.RerankReply, pooling_replies.write_ranking, ["/rerank", "/v2/rerank"]),
]


def create_app(
    graph: Graph, max_body_bytes: int, config: IngressConfig | None = None, api_keys: Sequence[str] = ()
) -> FastAPI:
    app, config = new_app(), config or IngressConfig()
    app.add_exception_handler(HTTPException, _on_error)
    app.add_middleware(Visits, config, api_keys)
    if config.cors_origins:  # outermost: a preflight has no key, and a page must be able to read a refusal
        app.add_middleware(
            CORSMiddleware,
            allow_origins=config.cors_origins,
            allow_methods=["GET", "POST"],
            allow_headers=["*"],
            expose_headers=["Retry-After", "X-Request-ID"],
        )
    answers = Answers(graph, max_body_bytes, config)
    _add_inference_routes(app, answers)
    _add_lookup_routes(app, answers, graph)
    _add_watching_routes(app, graph)
    return app


def _add_inference_routes(app: FastAPI, answers: Answers) -> None:
    @app.post("/v1/chat/completions", **documented(replies.ChatReply, ChatRequest, streams=True))
    async def chat_completions(request: Request) -> Response:
        body = await answers.read(request, partial(parse_body, ChatRequest))
        return await answers.generate(request, body, "chatcmpl-", ChatWriter)

    @app.post("/v1/completions", **documented(replies.CompletionReply, CompletionRequest, streams=True))
    async def completions(request: Request) -> Response:
        body = await answers.read(request, partial(parse_body, CompletionRequest))
        return await answers.generate(request, body, "cmpl-", CompletionWriter)

    @app.post("/v1/responses", **documented(ResponseReply, ResponsesRequest, streams=True))
    async def responses(request: Request) -> Response:
        source, body, indices = await answers.read(request, parse_responses)
        with in_our_terms(indices):
            return await answers.generate(request, body, "resp_", partial(ResponsesWriter, source))

    @app.api_route("/v1/responses/{rest:path}", methods=["GET", "POST", "DELETE"], include_in_schema=False)
    async def stored_response() -> Response:
        raise needs_state("response_id", "Keep the reply that you were sent.")

    for shape, reply, write, aliases in _POOLING_ROUTES:
        route = _pooling_route(answers, shape, write)
        app.post(shape.route, name=shape.route.removeprefix("/v1/"), **documented(reply, shape))(route)
        for alias in aliases:  # where vLLM's and Cohere's clients look
            app.post(alias, include_in_schema=False)(route)


def _pooling_route(answers: Answers, shape: type[PoolingBody], write: Any) -> Any:
    async def route(request: Request) -> Response:
        return await answers.pool(request, shape, write)

    return route


def _add_lookup_routes(app: FastAPI, answers: Answers, graph: Graph) -> None:
    @app.get("/v1/models", **documented(replies.ModelList))
    async def models(request: Request) -> Response:
        return json_response(replies.ModelList(data=await answers.preprocess(request, partial(graph.describe, None))))

    @app.get("/v1/models/{model:path}", **documented(replies.ModelCard))
    async def model(request: Request, model: str) -> Response:
        return json_response((await answers.preprocess(request, partial(graph.describe, model)))[0])

    @app.post("/tokenize", **documented(replies.TokenizeReply, TokenizeRequest, Conversation))
    async def tokenize(request: Request) -> Response:
        body = await answers.read(request, _parse_tokenize)
        return json_response(await answers.preprocess(request, partial(graph.tokenize, body)))

    @app.post("/detokenize", **documented(replies.DetokenizeReply, DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        body = await answers.read(request, partial(parse_body, DetokenizeRequest))
        return json_response(await answers.preprocess(request, partial(graph.detokenize, body)))


def _add_watching_routes(app: FastAPI, graph: Graph) -> None:
    @app.head("/health", include_in_schema=False)
    @app.get("/health", response_model=replies.Health, responses={503: {"model": replies.Health}})
    async def health() -> Response:
        """200 once every model can answer or is scaled to zero, else 503."""
        missing = await graph.unavailable()
        status = replies.Health(status="unavailable" if missing else "ok", unavailable=missing)
        return json_response(status, 503 if missing else 200)

    @app.get("/stats", **documented(replies.Stats))
    async def stats() -> Response:
        """Every replica that answers in time, and the registry's work since it started."""
        return json_response(await graph.stats())

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics() -> Response:
        """The whole cluster's, in Prometheus's text format."""
        return Response(await graph.metrics(), media_type=CONTENT_TYPE_LATEST)


def _parse_tokenize(data: Any) -> TokenizeRequest | Conversation:
    if not isinstance(data, dict) or data.get("messages") is None:
        return parse_body(TokenizeRequest, data)
    if data.get("prompt") is not None:
        raise RequestError("The request has both prompt and messages. Give one of them.", "prompt")
    return parse_body(Conversation, data)


async def _on_error(request: Request, error: Exception) -> Response:
    return error_response(error)
