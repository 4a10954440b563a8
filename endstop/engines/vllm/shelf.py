"""The guides inside vLLM's engine process, which cannot reach the registry: requests bring what it lacks."""

from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass

from cachetools import LRUCache

from endstop.engines.vllm.gate import Gate
from endstop.guidance.compiled import MAX_LIVE_CONSTRAINTS, Compiled, Guides
from endstop.guidance.lexicon import Lexicon
from endstop.guidance.requests import request_guide
from endstop.messages import Constraint, GenerationRequest

_LOADING_THREADS = 4


@dataclass(frozen=True, slots=True)
class Ticket:
    """Our part of a vLLM request."""

    request: GenerationRequest  # without its prompt
    compiled: Mapping[Constraint, bytes]  # the registry's entries; large ones are sent only when missed


class NotOnShelfError(Exception):
    """Send the request again with its compiled constraints."""


class Shelf:
    """Loads on threads of its own, so the scheduler's thread, which alone calls it, never waits."""

    def __init__(self, lexicon: Lexicon) -> None:
        self._lexicon = lexicon
        self._guides: LRUCache[Constraint, Future[Guides]] = LRUCache(MAX_LIVE_CONSTRAINTS)
        self._threads = ThreadPoolExecutor(_LOADING_THREADS, "guides")

    def equip(self, gate: Gate, ticket: Ticket) -> Future[Gate]:
        """Done once the gate has its guide, or has failed for want of one."""
        request, ready = ticket.request, Future[Gate]()
        loadings = {each: self._load(each, ticket.compiled.get(each)) for each in request.constraints}

        def hand_over() -> None:
            try:
                guides = {constraint: loading.result() for constraint, loading in loadings.items()}
                gate.follow(request_guide(request, guides, self._lexicon))
            except Exception as error:
                gate.fail(error)
            ready.set_result(gate)

        # Catching up with a resumed request takes time. A new one's guide is only a copy.
        if request.output_ids or not all(loading.done() for loading in loadings.values()):
            self._threads.submit(hand_over)  # the loadings were submitted before it, so it never waits in their way
        else:
            hand_over()
        return ready

    def _load(self, constraint: Constraint, data: bytes | None) -> Future[Guides]:
        loading = self._guides.get(constraint)
        if loading and not (loading.done() and loading.exception()):
            return loading
        if data is None:
            missing = Future[Guides]()
            missing.set_exception(NotOnShelfError())
            return missing
        loading = self._threads.submit(lambda: Guides(constraint, Compiled.load(data), self._lexicon))
        self._guides[constraint] = loading
        return loading
