"""Both sides of a prefill pool: a decoding replica asks it to compute a long prompt, and takes over the pages."""

import asyncio
import logging
import time
from collections.abc import AsyncGenerator, Awaitable
from contextlib import aclosing
from dataclasses import replace
from typing import Literal, Protocol
from weakref import WeakValueDictionary

from endstop import metrics, tracing
from endstop.engines.interface import Engine
from endstop.protocol.errors import ReplicaLostError, RequestError
from endstop.protocol.messages import GenerationRequest, Handover, SamplingParams, TokenChunk

logger = logging.getLogger(__name__)

Progress = Handover | Literal["working", "busy"]  # what a prefill replica sends

_HEARTBEAT_S = 0.5
_SILENCE_S = 2.0  # after which the pool counts as empty, or its replica as lost
_REST_S = 30.0  # for a pool whose pages do not arrive


class PrefillPool(Protocol):
    """The way to a model's prefill replicas. Either call waits for as long as there are none."""

    def prefill(self, request: GenerationRequest) -> AsyncGenerator[Progress, None]: ...

    async def wake(self) -> None:
        """Returns once a replica answers. A pool that is scaled to zero starts one for it."""


async def with_heartbeats(work: Awaitable[Handover]) -> AsyncGenerator[Progress, None]:
    """Runs the prefill replica's side. The signs of life let its caller give up on it long before Ray would."""
    task = asyncio.ensure_future(work)
    try:
        while not task.done():
            yield "working"
            await asyncio.wait([task], timeout=_HEARTBEAT_S)
        yield task.result()
    finally:
        task.cancel()


class PrefillClient:
    """Runs the decoding replica's side. Whatever becomes of the pool, the engine then computes what it lacks."""

    def __init__(self, engine: Engine, pool: PrefillPool, min_prompt_tokens: int) -> None:
        self._engine = engine
        self._pool = pool
        self._min_prompt_tokens = min_prompt_tokens
        self._turns: WeakValueDictionary[int, asyncio.Lock] = WeakValueDictionary()  # by prompt
        self._waking: asyncio.Future[None] | None = None
        self._resting_until = 0.0

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenChunk, None]:
        # A reply's choices share their prompt. One of them fetches its pages, and the others then find them cached.
        turn = self._turns.setdefault(hash((request.cache_salt, request.prompt_ids)), asyncio.Lock())
        async with turn:
            first, chunks = await self._begin(request)
        async with aclosing(chunks):
            if first:
                yield first
            async for chunk in chunks:
                yield replace(chunk, num_cached_tokens=first.num_cached_tokens) if first else chunk

    async def _begin(self, request: GenerationRequest) -> tuple[TokenChunk | None, AsyncGenerator[TokenChunk, None]]:
        """Returns the engine's chunks. If the pool has computed the prompt, the first is awaited and given apart."""
        num_known = await self._known_tokens_if_long(request)
        if num_known is None or (handover := await self._hand_over(request)) is None:
            return None, self._engine.generate(request)
        chunks = self._engine.generate(replace(request, handover=handover))
        first = await anext(chunks)
        self._check_arrival(first, num_known, request)
        # What the pool has computed for this very request was not cached.
        num_cached = min(first.num_cached_tokens, max(num_known, handover.num_cached_tokens))
        return replace(first, num_cached_tokens=num_cached), chunks

    async def _known_tokens_if_long(self, request: GenerationRequest) -> int | None:
        """Returns how many tokens are cached, or None if the request is not for the pool."""
        num_tokens = len(request.prompt_ids) + len(request.output_ids)
        # A prompt's logprobs need all of it to be run here. A deadline is kept by this engine's own pace.
        if num_tokens < self._min_prompt_tokens or request.sampling.prompt_logprobs is not None or request.deadline:
            return None
        num_known = await self._engine.count_known_tokens(request)
        return num_known if num_tokens - num_known >= self._min_prompt_tokens else None

    async def _hand_over(self, request: GenerationRequest) -> Handover | None:
        with tracing.begin("prefill pool", request.traceparent, {"endstop.choice": request.request_id}):
            outcome = await self._ask(request)
        metrics.PREFILLS.labels("handed_over" if isinstance(outcome, Handover) else outcome).inc()
        return outcome if isinstance(outcome, Handover) else None

    async def _ask(self, request: GenerationRequest) -> Handover | Literal["busy", "empty", "failed"]:
        if time.monotonic() < self._resting_until:
            return "failed"
        if self._waking and not self._waking.done():
            return "empty"
        has_answered = False
        try:
            async with aclosing(self._pool.prefill(_bare(request))) as messages:
                while True:
                    async with asyncio.timeout(_SILENCE_S):
                        message = await anext(messages, None)
                    if message is None:
                        break
                    if message != "working":
                        return message
                    has_answered = True
        except TimeoutError:
            if not has_answered:
                self._waking = asyncio.ensure_future(self._pool.wake())
                return "empty"
        except ReplicaLostError:
            pass
        except RequestError as error:
            if error.code == "unavailable":
                self._rest(error.message)
        return "failed"

    def _check_arrival(self, chunk: TokenChunk, num_known: int, request: GenerationRequest) -> None:
        has_page_to_gain = len(request.prompt_ids) - num_known > 2 * self._engine.stats().page_size
        if has_page_to_gain and chunk.num_cached_tokens <= num_known:
            self._rest("Its pages did not arrive. On the native engine, both pools must see the same kv_store.dir.")

    def _rest(self, cause: str) -> None:
        logger.warning("The prefill pool is left out for %g s. %s", _REST_S, cause)
        self._resting_until = time.monotonic() + _REST_S


def _bare(request: GenerationRequest) -> GenerationRequest:
    """Returns a request for the same pages, with no guide and no reply to speak of."""
    return GenerationRequest(
        request.request_id,
        request.prompt_ids,
        SamplingParams(max_tokens=len(request.output_ids) + 1, temperature=0),
        request.output_ids,
        images=request.images,
        cache_salt=request.cache_salt,
        prefix_keys=request.prefix_keys,
        model_key=request.model_key,
        share=request.share,
        adapter=request.adapter,
    )
