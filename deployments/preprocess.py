"""The preprocess deployment."""

from deployments.calls import Failure, Handle, answer, call
from deployments.registry import connect
from deployments.replica import Replica
from endstop.api import replies
from endstop.api.conversation import Conversation
from endstop.api.pooling_requests import PoolingBody
from endstop.api.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from endstop.config import ServerConfig
from endstop.messages import ChoiceRequest, PoolingJob
from endstop.metrics import STAGE_TIME
from endstop.models.light_imports import forgo_torch
from endstop.models.recipes import model_facts
from endstop.stages.preprocess import Preprocessor


class Preprocess(Replica):
    role = "preprocess"

    async def __init__(self, config: ServerConfig, registry: Handle, models: dict[str, Handle]) -> None:  # type: ignore[misc]
        super().__init__()
        client = connect(registry)
        facts = [await model_facts(client, model) for model in config.models]
        if not any(each.architecture.takes_images or each.checkpoint.trusts_code for each in facts):
            forgo_torch()
        self._stage = await Preprocessor.load(config, client, lambda name: call(models[name].max_length))

    async def prepare(self, body: ChatRequest | CompletionRequest, request_id: str) -> list[ChoiceRequest] | Failure:
        with STAGE_TIME.labels("preprocess").time():
            return await answer(self._stage.prepare(body, request_id))

    async def prepare_pooling(self, body: PoolingBody, request_id: str) -> PoolingJob | Failure:
        with STAGE_TIME.labels("preprocess").time():
            return await answer(self._stage.prepare_pooling(body, request_id))

    async def tokenize(self, body: TokenizeRequest | Conversation) -> replies.TokenizeReply | Failure:
        return await answer(self._stage.tokenize(body))

    async def detokenize(self, body: DetokenizeRequest) -> replies.DetokenizeReply | Failure:
        return await answer(self._stage.detokenize(body))

    async def describe(self, model: str | None) -> list[replies.ModelCard] | Failure:
        return await answer(self._stage.describe(model))
