"""The ingress deployment: the HTTP routes, over handles to the other stages."""

import asyncio
from collections.abc import AsyncGenerator
from typing import Any, cast

from fastapi import FastAPI
from ray import serve

from deployments.calls import Handle, ask_every_replica, call, stream
from deployments.replica import Replica
from endstop.api import replies
from endstop.api.app import create_app
from endstop.api.conversation import Conversation
from endstop.api.pooling_requests import PoolingBody
from endstop.api.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from endstop.config import ServerConfig
from endstop.messages import ChoiceRequest, PoolingJob, TextChunk, Vectors

_ANSWER_TIMEOUT_S = 2.0


@serve.ingress()
class Ingress(Replica):
    role = "ingress"

    def __init__(self, config: ServerConfig, handles: dict[str, Handle]) -> None:
        """`handles` has every other deployment, by name."""
        super().__init__()
        self._app = create_app(RayGraph(config, handles), config.max_body_bytes)

    def __serve_build_asgi_app__(self) -> FastAPI:
        return self._app


class RayGraph:
    def __init__(self, config: ServerConfig, handles: dict[str, Handle]) -> None:
        self._handles = handles
        self._preprocess = {
            name: handles["preprocess"].options(method_name=name)
            for name in ("prepare", "prepare_pooling", "tokenize", "detokenize", "describe")
        }
        self._stream = handles["postprocess"].options(method_name="stream", stream=True)
        self._pool = {model.name: handles[model.deployment_name].options(method_name="pool") for model in config.models}
        # Warm requests do not need the registry.
        self._needed = ["preprocess", "postprocess"]
        self._needed += [model.deployment_name for model in config.models if model.autoscaling.min_replicas > 0]

    async def prepare(self, body: ChatRequest | CompletionRequest, request_id: str) -> list[ChoiceRequest]:
        return cast(list[ChoiceRequest], await call(self._preprocess["prepare"], body, request_id))

    def stream(self, choice: ChoiceRequest) -> AsyncGenerator[TextChunk, None]:
        return stream(self._stream, choice)

    async def prepare_pooling(self, body: PoolingBody, request_id: str) -> PoolingJob:
        return cast(PoolingJob, await call(self._preprocess["prepare_pooling"], body, request_id))

    async def pool(self, job: PoolingJob) -> Vectors:
        return cast(Vectors, await call(self._pool[job.model], job.request))

    async def tokenize(self, body: TokenizeRequest | Conversation) -> replies.TokenizeReply:
        return cast(replies.TokenizeReply, await call(self._preprocess["tokenize"], body))

    async def detokenize(self, body: DetokenizeRequest) -> replies.DetokenizeReply:
        return cast(replies.DetokenizeReply, await call(self._preprocess["detokenize"], body))

    async def describe(self, model: str | None) -> list[replies.ModelCard]:
        return cast(list[replies.ModelCard], await call(self._preprocess["describe"], model))

    async def unavailable(self) -> list[str]:
        reports = await _reports([self._handles[name] for name in self._needed])
        return [name for name, answers in zip(self._needed, reports, strict=True) if not answers]

    async def stats(self) -> replies.Stats:
        context = serve.get_replica_context()
        own = serve.get_deployment_handle(context.deployment, context.app_name, _check_exists=False)
        replicas = [report for answers in await _reports([own, *self._handles.values()]) for report in answers]
        counts: Any = next((report.pop("counts") for report in replicas if report["role"] == "registry"), {})
        return replies.Stats(replicas=replicas, registry=counts)


async def _reports(handles: list[Handle]) -> list[list[dict[str, Any]]]:
    return await asyncio.gather(*(ask_every_replica(handle, "stats", _ANSWER_TIMEOUT_S) for handle in handles))
