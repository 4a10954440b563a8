"""Wraps an engine with what a replica must know of it: its load, its counts, and whether it has hung."""

import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import ExitStack, aclosing, contextmanager
from dataclasses import asdict
from typing import Any, cast

from cachetools import LRUCache

from endstop import metrics, tracing
from endstop.config.model import ModelConfig
from endstop.engines.interface import Engine, Pooler
from endstop.protocol.errors import ModelChangedError, ReplicaLostError, ReplicaUnreadyError
from endstop.protocol.messages import GenerationRequest, PoolingRequest, TokenChunk, Vectors
from endstop.stages.prefill import PrefillClient, PrefillPool, Progress, with_heartbeats
from endstop.stages.prefix_keys import RecentPrefixes


class ServedModel:
    """An engine in service. Preprocess sends it only requests of its own task, to generate or to pool."""

    def __init__(self, config: ModelConfig, engine: Engine | Pooler, prefill_pool: PrefillPool | None = None) -> None:
        self.name, self.model_key = config.name, config.model_key
        self.engine = engine
        self._generator: Engine | PrefillClient = cast(Engine, engine)
        if prefill_pool and config.prefill:
            self._generator = PrefillClient(cast(Engine, engine), prefill_pool, config.prefill.min_prompt_tokens)
        self.is_hung = False
        stats = engine.stats()
        self.prefixes = RecentPrefixes(stats.kv.total * stats.page_size)
        self.adapters: LRUCache[str, None] = LRUCache(config.engine_args.max_loras)  # those in the engine, by digest
        self.step_timeout_s = config.step_timeout_s
        self._progress: tuple[object, float] = None, time.monotonic()
        self._num_open = self._num_prompt_tokens = self._num_cached_tokens = 0
        self._was_asked = False

    @property
    def is_idle(self) -> bool:
        return not self._num_open

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenChunk, None]:
        start, first_time, has_fallen_back = time.monotonic(), None, False
        with self._admitted(request.model_key), ExitStack() as spans:
            queue_span = spans.enter_context(tracing.begin("queue", request.traceparent, _about(request)))
            self._remember(request)
            async with aclosing(self._generator.generate(request)) as chunks:
                async for chunk in chunks:
                    if first_time is None:
                        first_time = time.monotonic()
                        metrics.STAGE_TIME.labels("prefill").observe(first_time - start)
                        if queue_span:
                            spans.enter_context(_trace_first_chunk(queue_span, request, chunk))
                        self._num_prompt_tokens += len(request.prompt_ids)
                        self._num_cached_tokens += min(chunk.num_cached_tokens, len(request.prompt_ids))
                    if chunk.has_fallen_back and not has_fallen_back:
                        has_fallen_back = True
                        metrics.MASK_FALLBACKS.labels(self.name).inc()
                    if chunk.finish_reason:
                        metrics.STAGE_TIME.labels("decode").observe(time.monotonic() - first_time)
                    yield chunk

    async def prefill(self, request: GenerationRequest) -> AsyncGenerator[Progress, None]:
        """Computes a prompt for a decoding replica. It keeps no queue, since that replica could start at once."""
        if self._num_open >= self.engine.max_running:
            yield "busy"
            return
        with self._admitted(request.model_key):
            self._remember(request)
            async with aclosing(with_heartbeats(cast(Engine, self.engine).prefill(request))) as messages:
                async for message in messages:
                    yield message

    async def pool(self, request: PoolingRequest) -> Vectors:
        with (
            self._admitted(request.model_key),
            metrics.STAGE_TIME.labels("pool").time(),
            tracing.begin("pool", request.traceparent),
        ):
            vectors = await cast(Pooler, self.engine).pool(request)
        self._num_prompt_tokens += sum(len(each.token_ids) for each in request.inputs)
        return vectors

    def report(self) -> dict[str, Any]:
        totals = {"prompt_tokens": self._num_prompt_tokens, "cached_tokens": self._num_cached_tokens}
        return (
            asdict(self.engine.stats())
            | totals
            | {"load": round(self._load(), 4), "max_running": self.engine.max_running}
        )

    def demand(self) -> dict[str, float]:
        """Returns the autoscaler's figures. A request that came and went between two calls still counts as one."""
        least, self._was_asked = int(self._was_asked), False
        return {"load": max(self._load(), least / self.engine.max_running), "requests": max(self._num_open, least)}

    def check_health(self) -> None:
        """Raises if the engine has died or hung. Call it often: a hang shows as no progress between calls."""
        self.engine.check_health()
        stats, now = self.engine.stats(), time.monotonic()
        progress = stats.steps, stats.kv.used
        if not stats.running + stats.waiting or progress != self._progress[0]:
            self._progress = progress, now
        self.is_hung |= now - self._progress[1] > self.step_timeout_s
        if self.is_hung:
            raise ReplicaLostError(f"The engine has not ended a step in {self.step_timeout_s:g} s.")

    def _remember(self, request: GenerationRequest) -> None:
        self.prefixes.add(request.prefix_keys)
        if request.adapter:
            self.adapters[request.adapter.digest] = None

    def _load(self) -> float:
        """Returns 1 for a full batch or pool. A waiting sequence is taken to need as many pages as a running one."""
        stats = self.engine.stats()
        if not stats.kv.total:
            return self._num_open / self.engine.max_running
        count = stats.running + stats.waiting
        return max(count / self.engine.max_running, stats.kv.used / stats.kv.total * count / max(1, stats.running))

    @contextmanager
    def _admitted(self, model_key: str) -> Iterator[None]:
        if model_key not in ("", self.model_key):
            raise ModelChangedError
        try:
            self.engine.check_health()
        except ReplicaLostError as failure:
            raise ReplicaUnreadyError(*failure.args) from None
        if self.is_hung:
            raise ReplicaUnreadyError("The engine has hung.")
        self._num_open, self._was_asked = self._num_open + 1, True
        try:
            yield
        finally:
            self._num_open -= 1


def _about(request: GenerationRequest) -> tracing.Attributes:
    return {"endstop.choice": request.request_id, "endstop.resumed_tokens": len(request.output_ids)}


def _trace_first_chunk(queue_span: tracing.Span, request: GenerationRequest, chunk: TokenChunk) -> tracing.Span:
    """Ends the spans that are now known to be over, and returns the one for decoding."""
    queue_span.end(chunk.start_time)
    counts = {"endstop.prompt_tokens": len(request.prompt_ids), "endstop.cached_tokens": chunk.num_cached_tokens}
    tracing.begin("prefill", request.traceparent, {**_about(request), **counts}, chunk.start_time).end()
    return tracing.begin("decode", request.traceparent, _about(request))
