"""Finds a request's model, tokenises the request, and refuses what the model cannot take."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Self

from endstop.api import replies
from endstop.api.conversation import Conversation
from endstop.api.pooling_requests import PoolingBody
from endstop.api.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from endstop.config import ModelConfig, ServerConfig
from endstop.errors import RequestError
from endstop.images.decoding import ImageReader
from endstop.images.placement import ImagePlacer
from endstop.messages import ChoiceRequest, Image, PoolingJob
from endstop.models.processor import find_processor
from endstop.models.recipes import ModelFacts, model_facts
from endstop.registry.recipe import Resolver
from endstop.stages.chat import ChatFormat
from endstop.stages.constraints import Admission
from endstop.stages.pooling import PoolingBuilder
from endstop.stages.prompts import PromptBuilder
from endstop.text.batches import BatchEncoder
from endstop.text.encoder import PromptEncoder
from endstop.validation import quote

AskMaxLength = Callable[[str], Awaitable[int]]  # asks a replica of the model with that name


_ROUTES = {
    "generate": "/v1/chat/completions and /v1/completions",
    "embed": "/v1/embeddings",
    "classify": "/v1/classify",
    "rerank": "/v1/rerank and /v1/score",
}


@dataclass
class _Model:
    config: ModelConfig
    task: str
    builder: PromptBuilder
    admission: Admission | None  # if it generates
    pooling: PoolingBuilder | None  # if it does not
    max_length: int
    is_length_final: bool  # with `kv_cache_tokens: auto`, only a replica knows whether its pool lowers it

    async def choices(
        self, body: ChatRequest | CompletionRequest, request_id: str, images: list[Image]
    ) -> list[ChoiceRequest]:
        assert self.admission
        choices = await asyncio.to_thread(self.builder.choices, body, request_id, self.max_length, images)
        tightest = min((choice.generation for choice in choices), key=lambda request: request.sampling.max_tokens)
        budget_param = None if body.token_budget is None else body.budget_param
        tool_params = list(body.callable_tools) if isinstance(body, ChatRequest) else []
        await self.admission.check(tightest, body.constraint_param, budget_param, tool_params)
        return choices


class Preprocessor:
    def __init__(self, models: list[_Model], images: ImageReader, ask_max_length: AskMaxLength) -> None:
        self._models = {model.config.name: model for model in models}
        self._images = images
        self._ask_max_length = ask_max_length
        self._created = int(time.time())

    @classmethod
    async def load(cls, config: ServerConfig, registry: Resolver, ask_max_length: AskMaxLength) -> Self:
        models = [await _load_model(model, registry) for model in config.models]
        return cls(models, ImageReader(config.images), ask_max_length)

    async def prepare(self, body: ChatRequest | CompletionRequest, request_id: str) -> list[ChoiceRequest]:
        model = self._find(body.model, "generate")
        images = await self._read_images(model, body.image_urls if isinstance(body, ChatRequest) else {}, body.n)
        if not model.is_length_final:  # a request that would be refused anyway must not wake the model
            await model.choices(body, request_id, images)
            await self._max_length(model, may_wake=True)
        return await model.choices(body, request_id, images)

    async def prepare_pooling(self, body: PoolingBody, request_id: str) -> PoolingJob:
        model, inputs = self._find(body.model, body.task), body.inputs()
        assert model.pooling
        images = await self._read_images(model, inputs[0].image_urls)
        return await asyncio.to_thread(model.pooling.job, body, inputs, images, request_id, model.max_length)

    async def tokenize(self, body: TokenizeRequest | Conversation) -> replies.TokenizeReply:
        model = self._find(body.model)
        images = await self._read_images(model, body.image_urls if isinstance(body, Conversation) else {})
        tokens = await asyncio.to_thread(model.builder.tokenize, body, images)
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
                task=model.task,
                created=self._created,
                max_model_len=await self._max_length(model),
            )
            for model in (self._models.values() if name is None else [self._find(name)])
        ]

    def has_chat_template(self, name: str | None) -> bool:
        return self._find(name).builder.has_chat_template

    def _find(self, name: str | None, task: str | None = None) -> _Model:
        """With no name, the task's only model. The tokenizer's routes take any, and a generative one by default."""
        if name is None:
            fitting = [model for model in self._models.values() if model.task == (task or "generate")]
            if len(fitting) != 1 and len(self._models) != 1:
                raise RequestError(f"model is required. This server has: {', '.join(self._models)}.", "model")
            name = fitting[0].config.name if fitting else next(iter(self._models))
        if (model := self._models.get(name)) is None:
            message = f"The model {quote(name)} does not exist. This server has: {', '.join(self._models)}."
            raise RequestError(message, "model", "model_not_found", 404)
        if task not in (None, model.task):
            others = ", ".join(each for each, other in self._models.items() if other.task == task) or "none"
            message = (
                f"The model {name} has the task {model.task}, so it serves {_ROUTES[model.task]}. "
                f"This route needs a model with the task {task}, of which this server has: {others}."
            )
            raise RequestError(message, "model", "wrong_task")
        return model

    async def _read_images(self, model: _Model, urls: dict[str, str], num_copies: int = 1) -> list[Image]:
        if urls and not model.builder.takes_images:
            param = next(iter(urls))
            raise RequestError(f"{param}: The model {model.config.name} does not take images.", param, "invalid_image")
        return await self._images.read(urls, num_copies) if urls else []

    async def _max_length(self, model: _Model, may_wake: bool = False) -> int:
        if not model.is_length_final and (may_wake or model.config.autoscaling.min_replicas > 0):
            model.max_length = await self._ask_max_length(model.config.name)
            model.is_length_final = True
        return model.max_length


async def _load_model(config: ModelConfig, registry: Resolver) -> _Model:
    return await asyncio.to_thread(_build_model, config, await model_facts(registry, config), registry)


def _build_model(config: ModelConfig, facts: ModelFacts, registry: Resolver) -> _Model:
    folder, architecture, vocabulary = facts.checkpoint.metadata_folder(), facts.architecture, facts.vocabulary
    processor = find_processor(config, facts)
    encoder = PromptEncoder(
        folder, config.chat_template, processor and processor.chat_template, config.trust_remote_code
    )
    chat = ChatFormat(encoder, processor is not None, config.tool_format, config.reasoning)
    placer = ImagePlacer(processor) if processor else None
    builder = PromptBuilder(config.name, architecture, vocabulary, encoder, placer, config.prefix_cache, chat)
    max_length, pooling = architecture.limit_context(config.max_model_len), None
    if architecture.task != "generate":
        pooling = PoolingBuilder(
            config.name, architecture, vocabulary.size, BatchEncoder(folder, config.trust_remote_code), builder
        )
    elif config.kv_cache_tokens != "auto":
        max_length = min(max_length, config.kv_cache_tokens)
    is_length_final = pooling is not None or config.kv_cache_tokens != "auto"
    admission = None if pooling else Admission(registry, facts.checkpoint, vocabulary)
    return _Model(config, architecture.task, builder, admission, pooling, max_length, is_length_final)
