"""The engine's synchronous core, with no threads and no event loop."""

import logging
import time
from typing import TYPE_CHECKING, cast

from torch import Tensor

from endstop.engines.interface import EngineStats
from endstop.engines.native.batch import Batch, Span
from endstop.engines.native.device_sampler import DeviceLogits, DeviceSampler, Draw
from endstop.engines.native.generation import Generation, Logits
from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.kv.chunk import ChunkCache
from endstop.engines.native.kv.radix import RadixCache
from endstop.engines.native.lazy_logits import LazyLogits
from endstop.engines.native.runners.interface import DeviceRunner, LazyRunner, Runner
from endstop.engines.native.scheduler import Scheduler
from endstop.engines.native.speculation.speculator import Speculator
from endstop.logs import log_failure
from endstop.protocol.errors import RequestError
from endstop.protocol.messages import TokenChunk

if TYPE_CHECKING:
    from endstop.engines.native.kv.tiered import TieredCache

logger = logging.getLogger(__name__)

_Drawn = dict[Generation, int | RequestError]  # a token from the device sampler, or why none could be asked for


class EngineCore:
    """Holds the scheduler, the KV cache and the runner. Each `step` schedules a batch, runs it and samples."""

    def __init__(
        self,
        runner: Runner,
        pool: PageAllocator,
        prefix_cache: bool,
        max_step_tokens: int,
        max_running: int,
        speculator: Speculator | None = None,
        device_sampler: DeviceSampler | None = None,
        store: "TieredCache | None" = None,
    ) -> None:
        """With a `device_sampler`, the runner must be a `DeviceRunner`. Without one, rows are sampled on the host.

        A `store` takes the place of the plain prefix cache.
        """
        self.max_running = max_running
        self._runner = runner
        self._lazy_runner = runner if isinstance(runner, LazyRunner) else None
        self._device_sampler = device_sampler
        self._pool = pool
        self.store = store
        self._cache = store or (RadixCache(pool) if prefix_cache else ChunkCache(pool))
        self._scheduler = Scheduler(self._cache, max_step_tokens, max_running)
        self._max_step_tokens = max_step_tokens
        self._speculator = speculator
        self._num_generated_tokens = 0
        self._num_steps = 0

    def add(self, generation: Generation) -> None:
        self._scheduler.add(generation)

    def remove(self, generation: Generation) -> None:
        self._scheduler.remove(generation)
        if self._speculator:
            self._speculator.forget(generation)

    def step(self) -> list[tuple[Generation, TokenChunk | RequestError]]:
        """Runs the model once, and returns each generation's new chunk or error.

        A generation whose result is an error or has a finish reason has been removed from the engine.
        """
        spans = self._scheduler.schedule()
        if self.store and not spans:
            self.store.wait_for_load()
            return []
        if self._speculator:
            drafts = self._speculator.draft(spans, self._max_step_tokens)
            spans = [self._scheduler.with_draft(span, draft) for span, draft in zip(spans, drafts, strict=True)]
        start = time.perf_counter()
        logits, drawn = self._run(spans)
        model_s = time.perf_counter() - start
        self._num_steps += 1
        has_waited = self._pool.device.type == "cpu" or bool(drawn)  # a GPU is waited for only to sample
        if self.store and has_waited and any(span.end - span.start >= self._pool.page_size for span in spans):
            self.store.record_prefill(sum(span.end - span.start for span in spans), model_s)
        results = []
        for span in spans:
            generation, num_rows = cast(Generation, span.sequence), len(span.logit_positions)
            rows, logits = logits[:num_rows], logits[num_rows:]
            result: TokenChunk | RequestError | None
            outcome = drawn.get(generation)
            try:
                result = outcome if isinstance(outcome, RequestError) else generation.advance(span, rows, outcome)
            except Exception as error:
                result = _own_fault(generation, error)
            self._scheduler.complete(span)
            if result is None:
                continue
            results.append((generation, result))
            if isinstance(result, TokenChunk):
                self._num_generated_tokens += len(result.token_ids)
            if is_last(result):
                self.remove(generation)
        if self._speculator:
            model_s += logits.seconds if isinstance(logits, LazyLogits) else 0
            self._speculator.record_step(sum(span.end - span.start for span in spans), model_s)
        return results

    def stats(self) -> EngineStats:
        return EngineStats(
            engine="native",
            device=str(self._cache.device),
            path=self._runner.path,
            running=len(self._scheduler.running),
            waiting=len(self._scheduler.waiting),
            kv=self._cache.stats(),
            page_size=self._pool.page_size,
            preemptions=self._scheduler.num_preemptions,
            generated_tokens=self._num_generated_tokens,
            steps=self._num_steps,
        )

    def close(self) -> None:
        self._runner.close()
        if self.store:
            self.store.close()
        if self._speculator:
            self._speculator.close()

    def _run(self, spans: list[Span]) -> tuple[Logits, _Drawn]:
        """Runs the model, and returns its logits and whatever the device sampler drew from them."""
        batch = Batch.pack(spans, self._pool.page_size)
        generations = (cast(Generation, span.sequence) for span in spans if span.logit_positions)
        if self._lazy_runner and all(generation.needs_only_allowed_logits for generation in generations):
            return self._lazy_runner.run_lazily(batch, self._pool), {}
        if self._device_sampler is None:
            return self._runner.run(batch, self._pool), {}
        logits = cast(DeviceRunner, self._runner).run_on_device(batch, self._pool)
        return DeviceLogits(logits, range(len(logits))), _draw(self._device_sampler, spans, logits)


def _draw(sampler: DeviceSampler, spans: list[Span], logits: Tensor) -> _Drawn:
    """Draws each generation's next token. The masks are made first, while the device may still be running the model."""
    drawn: _Drawn = {}
    draws: dict[Generation, Draw] = {}
    rows, end_row = [], 0
    for span in spans:
        generation = cast(Generation, span.sequence)
        end_row += len(span.logit_positions)
        try:
            if draw := generation.begin_draw(span):
                draws[generation] = draw
                rows.append(end_row - 1 - len(span.draft))
        except Exception as error:
            drawn[generation] = _own_fault(generation, error)
    drawn.update(zip(draws, sampler.sample(logits, rows, list(draws.values())), strict=True))
    return drawn


def _own_fault(generation: Generation, error: Exception) -> RequestError:
    """Returns the error that ends this generation alone. The others go on."""
    if isinstance(error, RequestError):
        return error
    log_failure(logger, error, generation.request.request_id)
    return RequestError(f"Generation failed: {error}", status=500)


def is_last(result: TokenChunk | Exception) -> bool:
    """Returns whether this result ends its request."""
    return isinstance(result, Exception) or result.finish_reason is not None
