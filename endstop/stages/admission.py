"""Refuses, before anything is generated, a guided request whose reply could not be guaranteed."""

import asyncio
import math
from collections.abc import Iterator

from cachetools import LRUCache

from endstop import tracing
from endstop.engines.guide_cache import MAX_CONSTRAINTS, for_request
from endstop.formats.phase_graph import PhaseGraph
from endstop.guidance.compiled import CompiledConstraint
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.models.recipes import ModelInfo
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import BudgetError, RequestError
from endstop.protocol.inputs import GenerationInput
from endstop.protocol.messages import GenerationRequest
from endstop.registry.client import RegistryClient
from endstop.stages.registry import ConstraintRecipe

_COMPILES_AT_ONCE = 2  # for one request, so that its tools leave the registry's other workers to other requests


class Admission:
    """Has one model's constraints compiled, and checks that a request's budget holds a valid reply."""

    def __init__(self, registry: RegistryClient, model: ModelInfo) -> None:
        self._registry = registry
        self._model = model
        self._info = TokenizerInfo(model.vocabulary)
        self._compiled: LRUCache[Constraint, CompiledConstraint] = LRUCache(MAX_CONSTRAINTS)

    async def check(self, request: GenerationRequest, given: GenerationInput) -> int:
        """Returns the budget that the reply needs.

        Raises `RequestError` for a bad constraint or a short budget, naming the fields of `given`.
        """
        params = {tool.arguments: tool.param for tool in request.tools}
        if request.constraint:
            params[request.constraint] = given.field_name("constraint")
        if not params:
            return 0
        compiled = await self._compile_all(params, given.traceparent)
        if request.prefill or any(each.may_quote for each in params):
            try:
                compiled = await asyncio.to_thread(for_request, request, compiled)
            except RequestError as error:
                param = given.field_name("prompt")
                raise RequestError(f"{param}: {error.message}", param, error.code) from None

        required: float = 0
        if request.reply_format:
            required = PhaseGraph(request.reply_format, request.constraint, compiled, self._info).start.needs
        elif request.constraint and compiled[request.constraint].is_guaranteed:
            required = compiled[request.constraint].required_tokens or 0
        if math.isinf(required):
            param = "tools" if request.tools else given.field_name("constraint")
            message = f"{param}: This model's vocabulary has no tokens with which to write a valid reply."
            raise RequestError(message, param, "invalid_constraint")
        if request.closes_within_budget and request.sampling.max_tokens < required:
            raise _budget_error(request, given, int(required))
        return int(required) if request.closes_within_budget else 0

    async def _compile_all(
        self, params: dict[Constraint, str], traceparent: str
    ) -> dict[Constraint, CompiledConstraint]:
        """The first refusal cancels the other compiles, and so does the end of the request."""
        compiled = {each: self._compiled[each] for each in params if each in self._compiled}
        missing = [each for each in params if each not in compiled]

        async def work_through(pending: Iterator[Constraint]) -> None:
            for constraint in pending:
                with tracing.begin("compile", traceparent, {"endstop.constraint": constraint.kind}):
                    compiled[constraint] = await self._compile(constraint, params[constraint])
                self._compiled[constraint] = compiled[constraint]

        pending = iter(missing)
        tasks = [asyncio.create_task(work_through(pending)) for _ in missing[:_COMPILES_AT_ONCE]]
        try:
            await asyncio.gather(*tasks)
        finally:
            for task in tasks:
                task.cancel()
        return compiled

    async def _compile(self, constraint: Constraint, param: str) -> CompiledConstraint:
        try:
            output = await self._registry.get(ConstraintRecipe.of(constraint, self._model))
            return CompiledConstraint(constraint, output, self._info)
        except RequestError as error:
            raise RequestError(f"{param}: {error.message}", param, error.code, error.status) from None


def _budget_error(request: GenerationRequest, given: GenerationInput, required: int) -> BudgetError:
    param, budget = given.field_name("max_tokens"), request.sampling.max_tokens
    if given.max_tokens != budget:
        limit, remedy = f"The prompt leaves room for {budget} tokens", "Shorten the prompt"
    else:
        limit, remedy = f"{param} is {budget}", f"Raise {param}"
    subject = f"a reply for this {request.constraint.kind}" if request.constraint else "a tool call"
    message = f'{limit}, but {subject} needs {required}. {remedy}, or set on_budget to "truncate".'
    return BudgetError(message, param, required)
