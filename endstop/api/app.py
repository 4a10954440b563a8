"""The routes."""

import asyncio
import uuid
from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import partial
from typing import Any

from fastapi import FastAPI, Request, Response
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

from endstop.api import pooling_replies, replies
from endstop.api.bodies import parse_body, read_body
from endstop.api.conversation import Conversation
from endstop.api.errors import error_reply
from endstop.api.openapi import documented, new_app
from endstop.api.pooling_requests import ClassifyRequest, EmbeddingRequest, PoolingBody, RerankRequest, ScoreRequest
from endstop.api.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from endstop.api.transport import EventStream, encode_events, json_response, while_connected
from endstop.api.writers import ChatWriter, CompletionWriter, ReplyWriter
from endstop.errors import RequestError
from endstop.stages.ingress import Chunks, Graph, generate, with_retries

_CLIENT_CLOSED = 499
_INLINE_NUMBERS = 1 << 15  # writing more than this would hold up the streams on the event loop
_POOLING_ROUTES: list[tuple[type[PoolingBody], type[pooling_replies.PoolingReply], Any, list[str]]] = [
    (EmbeddingRequest, pooling_replies.EmbeddingReply, pooling_replies.write_embeddings, []),
    (ClassifyRequest, pooling_replies.ClassifyReply, pooling_replies.write_classes, ["/classify"]),
    (ScoreRequest, pooling_replies.ScoreReply, pooling_replies.write_scores, ["/score"]),
    (RerankRequest, pooling_replies.RerankReply, pooling_replies.write_ranking, ["/rerank", "/v2/rerank"]),
]


def create_app(graph: Graph, max_body_bytes: int) -> FastAPI:
    app = new_app()
    for failure in (RequestError, HTTPException, Exception):
        app.add_exception_handler(failure, _on_error)
    app.add_exception_handler(ClientDisconnect, lambda request, error: Response(status_code=_CLIENT_CLOSED))

    async def answer(request: Request, shape: type[ChatRequest | CompletionRequest], writer_type: Any) -> Response:
        body = await read_body(request, max_body_bytes, partial(parse_body, shape))
        reply_id = f"{writer_type.id_prefix}-{uuid.uuid4().hex}"
        choices = await while_connected(request.receive, with_retries(lambda: graph.prepare(body, reply_id)))
        writer, chunks = writer_type(body, reply_id, choices), generate(graph, choices)
        if body.stream:
            return EventStream(_events(writer, chunks))
        return json_response(await while_connected(request.receive, _whole(writer, chunks)))

    @app.post("/v1/chat/completions", **documented(replies.ChatReply, ChatRequest, streams=True))
    async def chat_completions(request: Request) -> Response:
        return await answer(request, ChatRequest, ChatWriter)

    @app.post("/v1/completions", **documented(replies.CompletionReply, CompletionRequest, streams=True))
    async def completions(request: Request) -> Response:
        return await answer(request, CompletionRequest, CompletionWriter)

    for shape, reply, write, aliases in _POOLING_ROUTES:
        route = _pooling_route(graph, max_body_bytes, shape, write)
        app.post(shape.route, name=shape.route.removeprefix("/v1/"), **documented(reply, shape))(route)
        for alias in aliases:  # where vLLM's and Cohere's clients look
            app.post(alias, include_in_schema=False)(route)

    @app.get("/v1/models", **documented(replies.ModelList))
    async def models() -> Response:
        return json_response(replies.ModelList(data=await with_retries(lambda: graph.describe(None))))

    @app.get("/v1/models/{model:path}", **documented(replies.ModelCard))
    async def model(model: str) -> Response:
        return json_response((await with_retries(lambda: graph.describe(model)))[0])

    @app.post("/tokenize", **documented(replies.TokenizeReply, TokenizeRequest, Conversation))
    async def tokenize(request: Request) -> Response:
        body = await read_body(request, max_body_bytes, _parse_tokenize)
        return json_response(await with_retries(lambda: graph.tokenize(body)))

    @app.post("/detokenize", **documented(replies.DetokenizeReply, DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        body = await read_body(request, max_body_bytes, partial(parse_body, DetokenizeRequest))
        return json_response(await with_retries(lambda: graph.detokenize(body)))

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

    return app


def _pooling_route(graph: Graph, max_body_bytes: int, shape: type[PoolingBody], write: Any) -> Any:
    async def answer(body: PoolingBody) -> Response:
        reply_id = f"{shape.task}-{uuid.uuid4().hex}"
        job = await with_retries(lambda: graph.prepare_pooling(body, reply_id))
        vectors = await with_retries(lambda: graph.pool(job))
        if vectors.size <= _INLINE_NUMBERS:
            return json_response(write(body, job, vectors))
        return await asyncio.to_thread(lambda: json_response(write(body, job, vectors)))

    async def route(request: Request) -> Response:
        body = await read_body(request, max_body_bytes, partial(parse_body, shape))
        return await while_connected(request.receive, answer(body))

    return route


def _parse_tokenize(data: Any) -> TokenizeRequest | Conversation:
    if not isinstance(data, dict) or data.get("messages") is None:
        return parse_body(TokenizeRequest, data)
    if data.get("prompt") is not None:
        raise RequestError("The request has both prompt and messages. Give one of them.", "prompt")
    return parse_body(Conversation, data)


async def _on_error(request: Request, error: Exception) -> Response:
    status, body = error_reply(error)
    response = json_response(body, status)
    response.headers.update(getattr(error, "headers", None) or {})
    return response


async def _whole(writer: ReplyWriter, chunks: Chunks) -> replies.Reply:
    async with aclosing(chunks):
        async for index, chunk in chunks:
            writer.add(index, chunk)
    return writer.whole()


async def _events(writer: ReplyWriter, chunks: Chunks) -> AsyncGenerator[str, None]:
    async with aclosing(chunks):
        yield encode_events(writer.events(*await anext(chunks)))
        try:
            async for index, chunk in chunks:
                yield encode_events(writer.events(index, chunk))
            ending = encode_events(writer.closing_events())
        except Exception as error:  # the status has gone out, so the failure must be told in the stream
            ending = encode_events([error_reply(error)[1]])
    yield ending + "data: [DONE]\n\n"
