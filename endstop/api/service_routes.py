"""The routes that run no model: the list of models, the tokenizer, health, stats and metrics."""

from collections.abc import Callable
from functools import partial
from typing import Any, Literal

from fastapi import FastAPI, Request, Response
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic import BaseModel, Field
from starlette.responses import PlainTextResponse

from endstop.api.chat.request import ConversationFields
from endstop.api.fields import Body, Items, ModelName, Omitted
from endstop.api.handler import RequestHandler
from endstop.api.middleware import RequestContext
from endstop.api.openapi import documented
from endstop.api.transport import json_response
from endstop.protocol.errors import RequestError
from endstop.protocol.inputs import AllowedModels, Conversation
from endstop.protocol.messages import FormatSource, ModelDescription


class ModelCard(BaseModel):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "endstop"
    root: str
    parent: Omitted[str] = Field(None, description="For a LoRA adapter, the model that it runs on.")
    task: str
    max_model_len: int
    tool_format: Omitted[str] = Field(None, description="How the model writes calls.")
    tool_format_source: Omitted[FormatSource] = Field(None, description="fallback: the template shows no known way.")
    thinking_tags: Omitted[tuple[str, str]] = None


class ModelList(BaseModel):
    object: Literal["list"] = "list"
    data: list[ModelCard]


class TokenizeRequest(Body):
    model: ModelName = None
    prompt: str
    add_special_tokens: bool = True


class TokenizeReply(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeRequest(Body):
    model: ModelName = None
    tokens: Items[int]
    skip_special_tokens: bool = False


class DetokenizeReply(BaseModel):
    prompt: str


class Health(BaseModel):
    status: Literal["ok", "unavailable", "draining"]
    unavailable: list[str] = Field(description="The deployments that have no replica answering.")


class Stats(BaseModel):
    replicas: list[dict[str, Any]]
    registry: dict[str, dict[str, int]]
    tenants: dict[str, dict[str, int]]
    resumes: int = 0


def model_card(model: ModelDescription) -> ModelCard:
    return ModelCard(
        id=model.name,
        created=model.created,
        root=model.checkpoint_id,
        parent=model.parent,
        task=model.task,
        max_model_len=model.max_length,
        **(model.formats._asdict() if model.formats else {}),
    )


def add_service_routes(app: FastAPI, handler: RequestHandler) -> None:
    graph = handler.graph

    async def model_cards(request: Request, name: str | None) -> list[ModelCard]:
        describe = partial(graph.preprocessor.describe, name, _allowed(request))
        return list(map(model_card, await handler.preprocess(request, describe)))

    @app.get("/v1/models", **documented(ModelList))
    async def models(request: Request) -> Response:
        return json_response(ModelList(data=await model_cards(request, None)))

    @app.get("/v1/models/{model:path}", **documented(ModelCard))
    async def model(request: Request, model: str) -> Response:
        return json_response((await model_cards(request, model))[0])

    @app.post("/tokenize", **documented(TokenizeReply, TokenizeRequest, ConversationFields))
    async def tokenize(request: Request) -> Response:
        arguments = await handler.read(request, partial(_parse_tokenize, partial(handler.parse, request)))
        work = partial(graph.preprocessor.tokenize, *arguments, _allowed(request))
        tokens, max_length = await handler.preprocess(request, work)
        return json_response(TokenizeReply(tokens=tokens, count=len(tokens), max_model_len=max_length))

    @app.post("/detokenize", **documented(DetokenizeReply, DetokenizeRequest))
    async def detokenize(request: Request) -> Response:
        body = await handler.read(request, partial(handler.parse, request, DetokenizeRequest))
        arguments = body.model, body.tokens, body.skip_special_tokens
        work = partial(graph.preprocessor.detokenize, *arguments, _allowed(request))
        return json_response(DetokenizeReply(prompt=await handler.preprocess(request, work)))

    @app.head("/health", include_in_schema=False)
    @app.get("/health", response_model=Health, responses={503: {"model": Health}})
    async def health() -> Response:
        """200 once every model can answer or is scaled to zero. Else 503, as also while the server shuts down."""
        if handler.state.is_draining:
            return json_response(Health(status="draining", unavailable=[]), 503)
        missing = await graph.unavailable()
        status = Health(status="unavailable" if missing else "ok", unavailable=missing)
        return json_response(status, 503 if missing else 200)

    @app.get("/stats", **documented(Stats))
    async def stats(request: Request) -> Response:
        """Every replica that answers in time, and the registry's work since it started."""
        _check_admin(request)
        return json_response(Stats(**await graph.stats()))

    @app.get("/metrics", response_class=PlainTextResponse)
    async def metrics(request: Request) -> Response:
        """The whole cluster's metrics, in Prometheus's text format."""
        _check_admin(request)
        return Response(await graph.metrics(), media_type=CONTENT_TYPE_LATEST)


def _check_admin(request: Request) -> None:
    if not (tenant := RequestContext.of(request.scope).caller.tenant).admin:
        message = f"This route needs the key of a tenant with admin: true, and {tenant.name} is not one."
        raise RequestError(message, code="permission_denied", status=403)


def _allowed(request: Request) -> AllowedModels:
    return RequestContext.of(request.scope).caller.tenant.models


def _parse_tokenize(parse: Callable[..., Any], data: Any) -> tuple[str | None, str | Conversation, bool]:
    """Returns the arguments of `Preprocessor.tokenize`, from a body that has a prompt or messages."""
    if not isinstance(data, dict) or data.get("messages") is None:
        text = parse(TokenizeRequest, data)
        return text.model, text.prompt, text.add_special_tokens
    if data.get("prompt") is not None:
        raise RequestError("The request has both prompt and messages. Give one of them.", "prompt")
    chat = parse(ConversationFields, data)
    return chat.model, chat.conversation(), chat.add_special_tokens
