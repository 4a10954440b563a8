"""A constraint's way from the registry to a request: admitted by preprocess, and made a guide by a model replica."""

import asyncio

from endstop.errors import BudgetError, RequestError
from endstop.guidance.compiled import MAX_LIVE_CONSTRAINTS, Guides
from endstop.guidance.guide import Guide
from endstop.guidance.lexicon import Lexicon
from endstop.guidance.recipes import ConstraintRecipe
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

    async def check(self, request: GenerationRequest, param: str, budget_param: str | None) -> None:
        """`param` held the constraint, and `budget_param` the budget, unless that is what the context leaves."""
        if (constraint := request.constraint) is None:
            return
        try:
            compiled = await self._registry.get(ConstraintRecipe.of(constraint, self._checkpoint, self._vocabulary))
        except RequestError as error:
            raise RequestError(f"{param}: {error.message}", param, error.code, error.status) from None
        if constraint.kind == "grammar":
            return
        required, budget = compiled.required_tokens(self._speller), request.sampling.max_tokens
        if required is None:
            message = f"{param}: This model's vocabulary has no tokens with which to write a valid reply."
            raise RequestError(message, param, "invalid_constraint")
        if request.closes_within_budget and budget < required:
            limit = f"{budget_param} is {budget}" if budget_param else f"The prompt leaves room for {budget} tokens"
            remedy = f"Raise {budget_param}" if budget_param else "Shorten the prompt"
            message = (
                f"{limit}, but a reply for this {constraint.kind} needs {required}. "
                f'{remedy}, or set on_budget to "truncate".'
            )
            raise BudgetError(message, budget_param or "max_tokens", required)


class GuideSource:
    """Making one reads the tokenizer, so do it off the event loop."""

    def __init__(self, registry: Resolver, checkpoint: Checkpoint, vocabulary: Vocabulary) -> None:
        self._registry = registry
        self._checkpoint, self._vocabulary = checkpoint, vocabulary
        self._lexicon = Lexicon(vocabulary, content_encoder(checkpoint.metadata_folder(), checkpoint.trusts_code))
        self._guides: OnceCache[Guides] = OnceCache(MAX_LIVE_CONSTRAINTS)

    async def guide(self, request: GenerationRequest) -> Guide | None:
        """Caught up with the request's tokens so far."""
        if (constraint := request.constraint) is None:
            return None
        guides = await self._guides.get(constraint, lambda: self._load(constraint))
        return (
            await asyncio.to_thread(guides.for_request, request) if request.output_ids else guides.for_request(request)
        )

    async def _load(self, constraint: Constraint) -> Guides:
        compiled = await self._registry.get(ConstraintRecipe.of(constraint, self._checkpoint, self._vocabulary))
        return await asyncio.to_thread(Guides, constraint, compiled, self._lexicon)
