"""The preprocess stage: it finds a request's model, tokenises the request, and refuses what the model cannot take."""

import asyncio
import contextlib
import copy
import logging
import time
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import replace
from typing import Self

from endstop import metrics, tracing
from endstop.config.model import ModelConfig
from endstop.config.server import ImageConfig, ServerConfig
from endstop.models.architecture import has_processor
from endstop.models.checkpoint import Checkpoint
from endstop.models.images.decoding import ImageReader
from endstop.models.recipes import ModelInfo, load_model_info
from endstop.protocol.errors import BudgetError, RequestError, WrongTaskError
from endstop.protocol.inputs import AllowedModels, Conversation, GenerationInput, PoolingInput
from endstop.protocol.messages import Adapter, ChoiceRequest, FormatDescription, Image, ModelDescription, PoolingJob
from endstop.protocol.validation import quote
from endstop.registry.client import RegistryClient
from endstop.stages.admission import Admission
from endstop.stages.pooling import PoolingBuilder
from endstop.stages.prefix_keys import scoped_salt
from endstop.stages.prompts import PromptBuilder

logger = logging.getLogger(__name__)

AskMaxLength = Callable[[str], Awaitable[int]]  # asks a replica of the named model for its longest request

_ASK_TIMEOUT_S = 5.0
_LEAST_ROOM = 256  # tokens that a shown schema must leave to a reply with no max_tokens


class ModelState:
    """What preprocess keeps for one model, or for one of its adapters."""

    def __init__(self, config: ModelConfig, info: ModelInfo, registry: RegistryClient) -> None:
        """Use `load`, which reads the tokenizer off the event loop."""
        self.config = config
        self.info = info
        self.adapter: Adapter | None = None
        self.task = info.architecture.task
        self.prompts = PromptBuilder(config, info)
        self.formats = self.prompts.describe_formats() if self.task == "generate" else None
        if self.formats:
            _log_formats(config.name, self.formats)
        self.admission = Admission(registry, info) if self.task == "generate" else None
        self.pooling = None if self.task == "generate" else PoolingBuilder(config, info, self.prompts)
        self.reset_max_length()

    @classmethod
    async def load(cls, config: ModelConfig, registry: RegistryClient) -> Self:
        return await asyncio.to_thread(cls, config, await load_model_info(registry, config), registry)

    def reset_max_length(self) -> None:
        """Forgets what any replica has said of the longest request."""
        pool_tokens = self.config.kv_cache_tokens
        self.max_length = self.info.architecture.limit_context(self.config.max_model_len)
        # With `kv_cache_tokens: auto`, only a replica knows whether its KV pool lowers the length.
        self.is_length_final = self.task != "generate" or pool_tokens != "auto"
        if self.task == "generate" and pool_tokens != "auto":
            self.max_length = min(self.max_length, pool_tokens)

    @property
    def name(self) -> str:
        return self.adapter.name if self.adapter else self.config.name

    def adapted(self, adapter: Adapter) -> Self:
        other = copy.copy(self)
        other.adapter = adapter
        return other

    def describe(self, max_length: int, created: int, allowed: AllowedModels) -> ModelDescription:
        source = self.adapter.id if self.adapter else self.config.id
        shows_parent = self.adapter and (allowed is None or self.config.name in allowed)
        parent = self.config.name if shows_parent else None
        return ModelDescription(self.name, source, self.task, max_length, created, self.formats, parent)


class Preprocessor:
    """Preprocesses for every model of the config. A model's name may be None wherever only one model fits."""

    def __init__(self, models: list[ModelState], images: ImageConfig, ask_max_length: AskMaxLength) -> None:
        self._ask_max_length = ask_max_length
        self._created = int(time.time())
        self._images = ImageReader(images)
        self.serve(models, images)

    @classmethod
    async def load(cls, config: ServerConfig, registry: RegistryClient, ask_max_length: AskMaxLength) -> Self:
        return cls([await ModelState.load(model, registry) for model in config.models], config.images, ask_max_length)

    def serve(self, models: list[ModelState], images: ImageConfig) -> None:
        """Prepares every later request for these models and their adapters."""
        self.models = {model.name: model for model in models}
        self._served = {
            each.name: each for model in models for each in (model, *map(model.adapted, model.info.adapters))
        }
        if images != self._images.config:
            self._images = ImageReader(images)

    async def prepare(self, given: GenerationInput, request_id: str) -> list[ChoiceRequest]:
        """Returns an engine request for each choice of the reply."""
        with metrics.STAGE_TIME.labels("preprocess").time(), tracing.begin("preprocess", given.traceparent):
            model = self._find(given.model, given.allowed_models, "generate")
            images = await self._read_images(model, given.source, given.n)
            given = replace(given, cache_salt=scoped_salt(given.share.tenant, given.cache_salt, model.adapter))
            given = model.prompts.with_defaults(given)
            if not model.is_length_final:  # a request that would be refused anyway must not wake the model
                await _admitted_choices(model, given, request_id, images)
                await self._max_length(model, may_wake=True)
            return await _admitted_choices(model, given, request_id, images)

    async def prepare_pooling(self, given: PoolingInput, request_id: str) -> PoolingJob:
        with metrics.STAGE_TIME.labels("preprocess").time(), tracing.begin("preprocess", given.traceparent):
            model = self._find(given.model, given.allowed_models, given.task)
            given = replace(given, cache_salt=scoped_salt(given.share.tenant, given.cache_salt))
            assert model.pooling
            images = await self._read_images(model, given.items[0].value)
            return await asyncio.to_thread(model.pooling.job, given, images, request_id, model.max_length)

    async def tokenize(
        self, name: str | None, source: str | Conversation, add_special_tokens: bool, allowed: AllowedModels = None
    ) -> tuple[list[int], int]:
        """Returns the tokens, and the length of the model's longest request."""
        model = self._find(name, allowed)
        images = await self._read_images(model, source)
        token_ids, _ = await asyncio.to_thread(model.prompts.encode, source, add_special_tokens, images)
        return list(token_ids), await self._max_length(model)

    async def count_tokens(self, given: GenerationInput) -> int:
        """Returns the length of the prompt that `prepare` would make for a conversation, even if it is too long."""
        model = self._find(given.model, given.allowed_models, "generate")
        images = await self._read_images(model, given.source)
        return await asyncio.to_thread(model.prompts.count_tokens, model.prompts.with_defaults(given), images)

    async def detokenize(
        self, name: str | None, token_ids: list[int], skip_special_tokens: bool, allowed: AllowedModels = None
    ) -> str:
        return await asyncio.to_thread(self._find(name, allowed).prompts.detokenize, token_ids, skip_special_tokens)

    async def describe(self, name: str | None, allowed: AllowedModels = None) -> list[ModelDescription]:
        """Describes one model, or with None every model that is allowed."""
        models = self._visible(allowed).values() if name is None else [self._find(name, allowed)]
        return [model.describe(await self._max_length(model), self._created, allowed) for model in models]

    async def has_chat_template(self, name: str | None) -> bool:
        return self._find(name, None).prompts.has_chat_template

    def _visible(self, allowed: AllowedModels) -> dict[str, ModelState]:
        """To a tenant, the models that it may not use do not exist."""
        return self._served if allowed is None else {name: it for name, it in self._served.items() if name in allowed}

    def _find(self, name: str | None, allowed: AllowedModels, task: str | None = None) -> ModelState:
        """Returns the named model, or else the only one for the task. With no task, a generative model is preferred."""
        models = self._visible(allowed)
        if name is None:
            fitting = [each for each, model in models.items() if model.task == (task or "generate")]
            fitting = [each for each in fitting if not models[each].adapter] or fitting
            if len(fitting) != 1 and len(models) != 1:
                raise RequestError(f"model is required. This server has: {_listed(models)}.", "model")
            name = next(iter(fitting or models))
        if (model := models.get(name)) is None:
            message = f"The model {quote(name)} does not exist. This server has: {_listed(models)}."
            raise RequestError(message, "model", "model_not_found", 404)
        if task not in (None, model.task):
            others = _listed(each for each, other in models.items() if other.task == task)
            message = (
                f"This request needs a model with the task {task}, of which this server has: {others}. "
                f"The model {name} has the task {model.task}."
            )
            raise WrongTaskError(message, model.task)
        return model

    async def _read_images(self, model: ModelState, source: object, num_copies: int = 1) -> list[Image]:
        if not (isinstance(source, Conversation) and source.image_urls):
            return []
        if not model.prompts.takes_images:
            param = next(iter(source.image_urls))
            raise RequestError(f"{param}: The model {model.name} does not take images.", param, "invalid_image")
        return await self._images.read(source.image_urls, num_copies)

    async def _max_length(self, model: ModelState, may_wake: bool = False) -> int:
        """Returns the model's longest request. Only `may_wake` asks a model that is scaled to zero."""
        if not model.is_length_final and (may_wake or model.config.autoscaling.min_replicas > 0):
            with contextlib.suppress(TimeoutError):  # a model that is still loading must not hold up the list of all
                async with asyncio.timeout(None if may_wake else _ASK_TIMEOUT_S):
                    model.max_length = await self._ask_max_length(model.config.name)
                    model.is_length_final = True
        return model.max_length


def needs_torch(models: list[ModelConfig]) -> bool:
    """Returns whether preparing these models' requests may import torch. It fetches their configs if need be."""
    return any(each.trust_remote_code or has_processor(Checkpoint.of(each).metadata_folder()) for each in models)


def _listed(names: Iterable[str]) -> str:
    return ", ".join(names) or "none"


def _log_formats(name: str, formats: FormatDescription) -> None:
    reason = {
        "template": "as its chat template does",
        "config": "as its config says",
        "fallback": "as a fallback: its chat template shows no way that Endstop can follow, so it may call badly",
    }[formats.tool_format_source]
    thinking = f" It thinks between {' and '.join(map(quote, formats.thinking_tags))}." if formats.thinking_tags else ""
    logger.info("%s writes tool calls in the %s format, %s.%s", name, formats.tool_format, reason, thinking)


async def _admitted_choices(
    model: ModelState, given: GenerationInput, request_id: str, images: list[Image]
) -> list[ChoiceRequest]:
    """A schema that would crowd out the reply is not shown to the model."""
    shown = None
    if given.shows_schema:
        try:
            shown = await _checked_choices(model, given, request_id, images)
            if _budget_of(shown) >= (given.max_tokens or _LEAST_ROOM):
                return shown
        except RequestError as error:
            if not _may_be_for_want_of_room(error):
                raise
    plain = await _checked_choices(model, replace(given, show_schema=False), request_id, images)
    is_lowered_anyway = _budget_of(plain) != given.max_tokens
    return shown if shown and is_lowered_anyway and _budget_of(shown) >= _LEAST_ROOM else plain


def _budget_of(choices: list[ChoiceRequest]) -> int:
    return choices[0].generation.sampling.max_tokens


def _may_be_for_want_of_room(error: RequestError) -> bool:
    """Whether the prompt was too long for the context, or left too little of it for a document or for `min_tokens`."""
    return error.code == "context_length_exceeded" or isinstance(error, BudgetError) or error.param == "min_tokens"


async def _checked_choices(
    model: ModelState, given: GenerationInput, request_id: str, images: list[Image]
) -> list[ChoiceRequest]:
    assert model.admission
    choices = await asyncio.to_thread(model.prompts.choices, given, request_id, model.max_length, images)
    requests = [choice.generation for choice in choices[:: given.n]]
    if not any(each.may_quote for each in requests[0].constraints):  # then only their budgets differ
        requests = [min(requests, key=lambda request: request.sampling.max_tokens)]
    required = [await model.admission.check(request, given) for request in requests]
    least_budget = max(1, requests[0].sampling.min_tokens, *required)
    return [
        replace(each, generation=replace(each.generation, least_budget=least_budget, adapter=model.adapter))
        for each in choices
    ]
