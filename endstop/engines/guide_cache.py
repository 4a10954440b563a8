"""Keeps a model's compiled constraints ready for use, in the process where its tokens are sampled."""

import asyncio
import math
from collections.abc import Awaitable, Callable, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from threading import Lock

from cachetools import LRUCache

from endstop.engines.pace import Pace
from endstop.engines.policy import TokenPolicy
from endstop.engines.throttle import Throttle
from endstop.formats.guide import ReplyGuide
from endstop.formats.phase_graph import PhaseGraph
from endstop.guidance.compiled import CompiledConstraint
from endstop.guidance.compiler import CompilerOutput
from endstop.guidance.guide import Guide
from endstop.guidance.source_text import SourceText
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import RequestError
from endstop.protocol.messages import GenerationRequest

FetchCompiled = Callable[[Constraint], Awaitable[CompilerOutput]]  # from the registry

MAX_CONSTRAINTS = 512
_LOADING_THREADS = 4


class GuideCacheMissError(Exception):
    """The cache lacks a constraint, and the request did not bring it. Send the request again with it."""


def for_request(
    request: GenerationRequest, compiled: Mapping[Constraint, CompiledConstraint]
) -> dict[Constraint, CompiledConstraint]:
    """Fits each of a request's shared constraints to its own text and prefill.

    A tool that finds nothing to quote is left out, and cannot be called. That is an error only if no reply is left.
    """
    source, sampling = SourceText(request.source_texts), request.sampling
    ends_run_ons = not sampling.ignore_eos and not sampling.min_tokens
    needs_call = request.reply_format and request.reply_format.calls and request.reply_format.calls.is_required
    fitted: dict[Constraint, CompiledConstraint] = {}
    for each in request.constraints:
        is_content = each == request.constraint
        try:
            fitted[each] = compiled[each].for_request(source, request.prefill if is_content else "", ends_run_ons)
        except RequestError:
            is_last_hope = needs_call and not fitted and each == request.constraints[-1]
            if is_content or is_last_hope:
                raise
    return fitted


class GuideCache:
    """Makes each request's `TokenPolicy`. Slow work runs on threads of its own, so no caller ever waits.

    vLLM's engine process cannot reach the registry, so there the requests bring what the cache may lack.
    """

    def __init__(self, info: TokenizerInfo) -> None:
        self.info = info
        _ = info.llguidance, info.llguidance_for_json  # built now, so that no request waits for them
        self._pace = Pace()
        self._throttle = Throttle()
        self._lock = Lock()
        self._loadings: LRUCache[Constraint, Future[CompiledConstraint]] = LRUCache(MAX_CONSTRAINTS)
        self._threads = ThreadPoolExecutor(_LOADING_THREADS, "guides")

    async def fetch_policy(self, fetch: FetchCompiled, request: GenerationRequest) -> TokenPolicy:
        """Like `new_policy`, for a process that can reach the registry."""
        outputs = {each: await fetch(each) for each in request.constraints}
        return await asyncio.wrap_future(self.new_policy(request, outputs))

    def new_policy(
        self, request: GenerationRequest, outputs: Mapping[Constraint, CompilerOutput]
    ) -> Future[TokenPolicy]:
        """Starts to make a policy. It fails with `GuideCacheMissError` if a constraint is neither cached nor given."""
        loadings = {each: self._load(each, outputs.get(each)) for each in request.constraints}

        def make() -> TokenPolicy:
            compiled = for_request(request, {each: loading.result() for each, loading in loadings.items()})
            for each in compiled.values():
                each.warm_up()
            guide = self._new_guide(request, compiled)
            return TokenPolicy(request, self.info.vocab_size, guide, self._pace, self._throttle)

        # Replaying tokens, pricing tools and searching a text to quote take time. Any other new guide is only a copy.
        is_replayed = request.prefill or (request.output_ids and (loadings or request.reply_format))
        is_slow = is_replayed or request.tools or any(each.may_quote for each in loadings)
        if is_slow or not all(loading.done() for loading in loadings.values()):
            return self._threads.submit(make)  # behind its loadings in the queue, so it never waits in their way
        policy: Future[TokenPolicy] = Future()
        try:
            policy.set_result(make())
        except Exception as error:
            policy.set_exception(error)
        return policy

    def _new_guide(self, request: GenerationRequest, compiled: Mapping[Constraint, CompiledConstraint]) -> Guide | None:
        budget = request.sampling.max_tokens if request.closes_within_budget else math.inf
        if request.reply_format:
            graph = PhaseGraph(request.reply_format, request.constraint, compiled, self.info)
            return ReplyGuide(self.info, budget, graph)
        return compiled[request.constraint].new_guide(budget) if request.constraint else None

    def _load(self, constraint: Constraint, output: CompilerOutput | None) -> Future[CompiledConstraint]:
        with self._lock:
            loading = self._loadings.get(constraint)
            if loading and not (loading.done() and loading.exception()):
                return loading
            if output is None:
                loading = Future()
                loading.set_exception(GuideCacheMissError())
            else:
                loading = self._loadings[constraint] = self._threads.submit(self._warmed_up, constraint, output)
            return loading

    def _warmed_up(self, constraint: Constraint, output: CompilerOutput) -> CompiledConstraint:
        compiled = CompiledConstraint(constraint, output, self.info)
        compiled.warm_up()
        return compiled
