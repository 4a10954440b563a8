"""The engine's synchronous core, with no threads and no event loop."""

import logging
from typing import cast

from endstop.engines.interface import EngineStats
from endstop.engines.native.batch import Batch
from endstop.engines.native.generation import Generation
from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.kv.chunk import ChunkCache
from endstop.engines.native.kv.radix import RadixCache
from endstop.engines.native.runners.interface import Runner
from endstop.engines.native.scheduler import Scheduler
from endstop.logs import log_failure
from endstop.protocol.errors import RequestError
from endstop.protocol.messages import TokenChunk

logger = logging.getLogger(__name__)


class EngineCore:
    """Holds the scheduler, the KV cache and the runner. Each `step` schedules a batch, runs it and samples."""

    def __init__(
        self,
        runner: Runner,
        pool: PageAllocator,
        prefix_cache: bool,
        max_step_tokens: int,
        max_running: int,
        prompt_lookup: bool = False,
    ) -> None:
        self.max_running = max_running
        self._runner = runner
        self._pool = pool
        self._cache = RadixCache(pool) if prefix_cache else ChunkCache(pool)
        self._scheduler = Scheduler(self._cache, max_step_tokens, max_running, prompt_lookup)
        self._num_generated_tokens = 0
        self._num_steps = 0

    def add(self, generation: Generation) -> None:
        self._scheduler.add(generation)

    def abort(self, generation: Generation) -> None:
        self._scheduler.remove(generation)

    def step(self) -> list[tuple[Generation, TokenChunk | RequestError]]:
        """Runs the model once, and returns each generation's new chunk or error.

        A generation whose result is an error or has a finish reason has been removed from the engine.
        """
        spans = self._scheduler.schedule()
        logits = self._runner.run(Batch.pack(spans, self._pool.page_size), self._pool)
        self._num_steps += 1
        results = []
        for span in spans:
            generation, num_rows = cast(Generation, span.sequence), len(span.logit_positions)
            rows, logits = logits[:num_rows], logits[num_rows:]
            result: TokenChunk | RequestError | None
            try:
                result = generation.advance(span, rows)
            except RequestError as refusal:
                result = refusal
            except Exception as error:  # the fault is this sequence's own, and the others go on
                log_failure(logger, error, generation.request.request_id)
                result = RequestError(f"Generation failed: {error}", status=500)
            self._scheduler.complete(span)
            if result is None:
                continue
            results.append((generation, result))
            if isinstance(result, TokenChunk):
                self._num_generated_tokens += len(result.token_ids)
            if is_last(result):
                self._scheduler.remove(generation)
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


def is_last(result: TokenChunk | Exception) -> bool:
    """Returns whether this result ends its request."""
    return isinstance(result, Exception) or result.finish_reason is not None
