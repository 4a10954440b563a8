"""A constraint's way from the registry to a request: admitted by preprocess, and made a guide by a model replica."""

import asyncio
import math
from collections.abc import Sequence
from functools import partial
from itertools import starmap

from endstop.errors import BudgetError, RequestError
from endstop.guidance.compiled import MAX_LIVE_CONSTRAINTS, Compiled, Guides
from endstop.guidance.guide import Guide
from endstop.guidance.lexicon import Lexicon
from endstop.guidance.recipes import ConstraintRecipe
from endstop.guidance.requests import request_guide, required_tokens
from endstop.guidance.spelling import Speller
from endstop.messages import Constraint, GenerationRequest
from endstop.models.checkpoint import Checkpoint
from endstop.registry.once import OnceCache
from endstop.registry.recipe import Resolver
from endstop.text.encoder import content_encoder
from endstop.text.vocabulary import Vocabulary


class Admission:
    """Refuses, before anything is generated, a request whose document could not be guaranteed."""

    def __init__(self, registry: Resolver, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self._registry = registry
        self._checkpoint, self._vocabulary = checkpoint, vocabulary
        self._speller = Speller(vocabulary.content_bytes)

    async def check(
        self, request: GenerationRequest, param: str, budget_param: str | None, tool_params: Sequence[str] = ()
    ) -> None:
        """`param` held the constraint, and `budget_param` the budget, unless that is what the context leaves."""
        calls = request.outline.calls if request.outline else None
        params = dict(zip((tool.arguments for tool in calls.tools), tool_params, strict=True)) if calls else {}
        params |= {request.constraint: param} if request.constraint else {}
        if not params:
            return
        compiled = dict(zip(params, await asyncio.gather(*starmap(self._compiled, params.items())), strict=True))
        if request.outline is None and request.constraint and request.constraint.kind == "grammar":
            return
        required = required_tokens(request, compiled, self._vocabulary, self._speller)
        if math.isinf(required):
            raise _unwritable("tools" if calls else param)
        if request.closes_within_budget and (budget := request.sampling.max_tokens) < required:
            limit = f"{budget_param} is {budget}" if budget_param else f"The prompt leaves room for {budget} tokens"
            remedy = f"Raise {budget_param}" if budget_param else "Shorten the prompt"
            subject = f"a reply for this {request.constraint.kind}" if request.constraint else "a tool call"
            message = f'{limit}, but {subject} needs {required}. {remedy}, or set on_budget to "truncate".'
            raise BudgetError(message, budget_param or "max_tokens", int(required))

    async def _compiled(self, constraint: Constraint, param: str) -> Compiled:
        try:
            compiled = await self._registry.get(ConstraintRecipe.of(constraint, self._checkpoint, self._vocabulary))
        except RequestError as error:
            raise RequestError(f"{param}: {error.message}", param, error.code, error.status) from None
        if constraint.kind != "grammar" and compiled.required_tokens(self._speller) is None:
            raise _unwritable(param)
        return compiled


def _unwritable(param: str) -> RequestError:
    message = f"{param}: This model's vocabulary has no tokens with which to write a valid reply."
    return RequestError(message, param, "invalid_constraint")


class GuideSource:
    """Making one reads the tokenizer, so do it off the event loop."""

    def __init__(self, registry: Resolver, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self._registry = registry
        self._checkpoint, self._vocabulary = checkpoint, vocabulary
        self._lexicon = Lexicon(vocabulary, content_encoder(checkpoint.metadata_folder(), checkpoint.trusts_code))
        self._guides: OnceCache[Guides] = OnceCache(MAX_LIVE_CONSTRAINTS)

    async def guide(self, request: GenerationRequest) -> Guide | None:
        """Caught up with the request's tokens so far."""
        if not (constraints := request.constraints):
            return None
        loaded = await asyncio.gather(*(self._guides.get(each, partial(self._load, each)) for each in constraints))
        make = partial(request_guide, request, dict(zip(constraints, loaded, strict=True)), self._lexicon)
        return await asyncio.to_thread(make) if request.output_ids or request.outline else make()

    async def _load(self, constraint: Constraint) -> Guides:
        compiled = await self._registry.get(ConstraintRecipe.of(constraint, self._checkpoint, self._vocabulary))
        return await asyncio.to_thread(Guides, constraint, compiled, self._lexicon)
