"""The native engine: a core on a thread of its own, behind the `Engine` protocol."""

import asyncio
import contextlib
import logging
import threading
from collections.abc import AsyncGenerator, Awaitable, Callable
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING

from endstop.engines.interface import EngineStats
from endstop.engines.limits import check_request, fit_budget
from endstop.engines.native.adapters import LoadedAdapter
from endstop.engines.native.core import EngineCore, is_last
from endstop.engines.native.generation import Generation
from endstop.engines.native.sequence import Sequence
from endstop.engines.native.vision import ImageEncoder, no_images_error
from endstop.engines.output_collector import OutputCollector
from endstop.engines.policy import TokenPolicy
from endstop.logs import log_failure
from endstop.protocol.errors import ModelChangedError, ReplicaLostError, RequestError
from endstop.protocol.messages import Adapter, GenerationRequest, Handover, PlacedImage, TokenChunk

if TYPE_CHECKING:
    from endstop.engines.adapter_cache import AdapterCache

logger = logging.getLogger(__name__)

# Builds the `TokenPolicy` that says which tokens a request may sample. An engine without one serves unguided requests.
NewPolicy = Callable[[GenerationRequest], Awaitable[TokenPolicy]]

# The target rate over all streams. Relaying this many chunks costs the server some 6% of a core, which the model may
# need, so with many streams each one's chunks come less often.
_CHUNKS_PER_S = 64
_FLUSH_TIMEOUT_S = 10.0

# (generation, collector) adds a request, (generation, None) aborts it, and None stops the engine's thread.
_Command = tuple[Generation, OutputCollector | None] | None


class NativeEngine:
    """Runs an `EngineCore`, which only its own thread touches. Other threads send it commands, and read its stats."""

    def __init__(
        self,
        core: EngineCore,
        vocabulary_size: int,
        max_length: int,
        new_policy: NewPolicy | None,
        vision: ImageEncoder | None,
        max_chunk_interval_s: float = 0,
        adapters: "AdapterCache[LoadedAdapter] | None" = None,
    ) -> None:
        self.max_length = max_length
        self.max_running = core.max_running
        self._core = core
        self._new_policy = new_policy
        self._vision = vision
        self._adapters = adapters
        self._max_chunk_interval_s = max_chunk_interval_s
        self._vocabulary_size = vocabulary_size
        self._commands: SimpleQueue[_Command] = SimpleQueue()
        self._collectors: dict[Generation, OutputCollector] = {}
        self._stats = core.stats()
        self._failure: ReplicaLostError | None = None
        self._thread = threading.Thread(target=self._serve, name="engine", daemon=True)
        self._thread.start()

    async def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenChunk, None]:
        self.check_health()
        request = fit_budget(request, self.max_length)
        check_request(request, self.max_length, self._vocabulary_size)
        adapter = await self._load_adapter(request.adapter) if request.adapter else None
        policy = await self._new_policy(request) if self._new_policy else TokenPolicy(request, self._vocabulary_size)
        generation = Generation(request, self._vocabulary_size, policy)
        generation.adapter = adapter
        collector = OutputCollector(request.chunk_interval_s)
        for placed in request.images:
            await self._embed(generation, placed)
        if self._core.store:
            num_known = request.handover and len(generation.token_ids)
            generation.num_stored_tokens = num_known or await self._core.store.count_known_tokens(generation)
        self._commands.put((generation, collector))
        try:
            async for chunk in collector.read():
                yield chunk
        finally:
            self._commands.put((generation, None))

    async def count_known_tokens(self, request: GenerationRequest) -> int:
        return await self._core.store.count_known_tokens(self._marked(request)) if self._core.store else 0

    async def prefill(self, request: GenerationRequest) -> Handover:
        chunks = [chunk async for chunk in self.generate(request)]
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_FLUSH_TIMEOUT_S):
                if self._core.store and await self._core.store.flush(self._marked(request)):
                    return Handover(chunks[0].num_cached_tokens)
        raise RequestError("Its KV store is failing, slow, or too small for a prompt.", code="unavailable", status=503)

    def stats(self) -> EngineStats:
        return replace(self._stats, kv_store=self._core.store.store_counts()) if self._core.store else self._stats

    def check_health(self) -> None:
        if self._failure:
            raise self._failure

    def close(self) -> None:
        self._commands.put(None)
        self._thread.join()
        self._core.close()
        if self._vision:
            self._vision.close()

    def _marked(self, request: GenerationRequest) -> Sequence:
        """Returns a sequence with the ids that the prefix cache goes by, and nothing else."""
        sequence = Sequence(request)
        for placed in request.images:
            if self._vision:
                sequence.mark_image(placed, self._vision.token_id)
        return sequence

    async def _load_adapter(self, adapter: Adapter) -> LoadedAdapter:
        if self._adapters is None:
            raise ModelChangedError  # the model has gained its first adapter, so this replica is being replaced
        return await self._adapters.get(adapter)

    async def _embed(self, generation: Generation, placed: PlacedImage) -> None:
        """Encodes one of the prompt's images, and puts its embeddings in the generation."""
        if self._vision is None:
            raise no_images_error(generation.request.field_names.get("prompt", "prompt"))
        try:
            generation.embed(placed, self._vision.token_id, await self._vision.encode(placed.image))
        except Exception as error:
            log_failure(logger, error, generation.request.request_id)
            raise RequestError(f"The model failed on an image: {error}", status=500) from error

    def _serve(self) -> None:
        try:
            self._step_until_closed()
        except Exception as error:
            logger.exception("The engine has failed.")
            self._fail(f"The engine has failed: {error!r}")
            while command := self._commands.get():  # fail the requests that were queued before the failure showed
                if command[1] and self._failure:
                    command[1].put(self._failure)
        else:
            self._fail("The engine was closed.")

    def _fail(self, reason: str) -> None:
        self._failure = ReplicaLostError(reason)
        for collector in self._collectors.values():
            collector.put(self._failure)

    def _step_until_closed(self) -> None:
        while True:
            while not self._collectors or not self._commands.empty():
                if (command := self._commands.get()) is None:
                    return
                self._apply(*command)
                self._stats = self._core.stats()
            results = self._core.step()
            self._stats = self._core.stats()
            interval_s = min(self._stats.running / _CHUNKS_PER_S, self._max_chunk_interval_s)
            for generation, result in results:
                self._collectors[generation].stretch(interval_s)
                self._collectors[generation].put(result)
                if is_last(result):
                    del self._collectors[generation]

    def _apply(self, generation: Generation, collector: OutputCollector | None) -> None:
        if collector:
            self._collectors[generation] = collector
            self._core.add(generation)
        elif self._collectors.pop(generation, None):
            self._core.remove(generation)
