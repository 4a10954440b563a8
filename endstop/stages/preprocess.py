"""Finds a request's model, tokenises the request, and refuses what the model cannot take."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Self

from endstop.api import replies
from endstop.api.requests import ChatRequest, CompletionRequest, Conversation, DetokenizeRequest, TokenizeRequest
from endstop.config import ModelConfig
from endstop.errors import RequestError
from endstop.messages import ChoiceRequest
from endstop.models.recipes import model_facts
from endstop.registry.recipe import Resolver
from endstop.stages.constraints import Admission
from endstop.stages.prompts import PromptBuilder
from endstop.text.encoder import PromptEncoder
from endstop.validation import quote

AskMaxLength = Callable[[str], Awaitable[int]]  # asks a replica of the model with that name


@dataclass
class _Model:
    config: ModelConfig
    builder: PromptBuilder
    admission: Admission
    max_length: int
    is_length_final: bool  # with `kv_cache_tokens: auto`, only a replica knows whether its pool lowers it

    async def choices(self, body: ChatRequest | CompletionRequest, request_id: str) -> list[ChoiceRequest]:
        choices = await asyncio.to_thread(self.builder.choices, body, request_id, self.max_length)
        tightest = min((choice.generation for choice in choices), key=lambda request: request.sampling.max_tokens)
        await self.admission.check(
            tightest, body.constraint_param, None if body.token_budget is None else body.budget_param
        )
        return choices


class Preprocessor:
    def __init__(self, models: list[_Model], ask_max_length: AskMaxLength) -> None:
        self._models = {model.config.name: model for model in models}
        self._ask_max_length = ask_max_length
        self._created = int(time.time())

    @classmethod
    async def load(cls, configs: list[ModelConfig], registry: Resolver, ask_max_length: AskMaxLength) -> Self:
        return cls([await _load_model(config, registry) for config in configs], ask_max_length)

    async def prepare(self, body: ChatRequest | CompletionRequest, request_id: str) -> list[ChoiceRequest]:
        model = self._find(body.model)
        if not model.is_length_final:  # a request that would be refused anyway must not wake the model
            await model.choices(body, request_id)
            await self._max_length(model, may_wake=True)
        return await model.choices(body, request_id)

    async def tokenize(self, body: TokenizeRequest | Conversation) -> replies.TokenizeReply:
        model = self._find(body.model)
        tokens = await asyncio.to_thread(model.builder.tokenize, body)
        return replies.TokenizeReply(tokens=tokens, count=len(tokens), max_model_len=await self._max_length(model))

    async def detokenize(self, body: DetokenizeRequest) -> replies.DetokenizeReply:
        builder = self._find(body.model).builder
        return replies.DetokenizeReply(
            prompt=await asyncio.to_thread(builder.detokenize, body.tokens, body.skip_special_tokens)
        )

    async def describe(self, name: str | None) -> list[replies.ModelCard]:
        """One model's card, or every model's."""
        return [
            replies.ModelCard(
                id=model.config.name,
                root=model.config.id,
                created=self._created,
                max_model_len=await self._max_length(model),
            )
            for model in (self._models.values() if name is None else [self._find(name)])
        ]

    def _find(self, name: str | None) -> _Model:
        if name is None and len(self._models) == 1:
            return next(iter(self._models.values()))
        if name is not None and name in self._models:
            return self._models[name]
        served = f"This server has: {', '.join(self._models)}."
        if name is None:
            raise RequestError(f"model is required. {served}", "model")
        raise RequestError(f"The model {quote(name)} does not exist. {served}", "model", "model_not_found", 404)

    async def _max_length(self, model: _Model, may_wake: bool = False) -> int:
        if not model.is_length_final and (may_wake or model.config.autoscaling.min_replicas > 0):
            model.max_length = await self._ask_max_length(model.config.name)
            model.is_length_final = True
        return model.max_length


async def _load_model(config: ModelConfig, registry: Resolver) -> _Model:
    facts = await model_facts(registry, config)
    checkpoint, architecture, vocabulary = facts.checkpoint, facts.architecture, facts.vocabulary
    encoder = await asyncio.to_thread(lambda: PromptEncoder(checkpoint.metadata_folder(), config.chat_template))
    builder = PromptBuilder(config.name, architecture, vocabulary, encoder)
    admission = await asyncio.to_thread(Admission, registry, checkpoint, vocabulary)
    context_length = architecture.limit_context(config.max_model_len)
    if config.kv_cache_tokens == "auto":
        return _Model(config, builder, admission, context_length, is_length_final=False)
    return _Model(config, builder, admission, min(context_length, config.kv_cache_tokens), is_length_final=True)
