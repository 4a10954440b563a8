"""vLLM's `AsyncLLM` behind the `Pooler` protocol."""

import asyncio

import numpy as np
import vllm

from endstop.engines.fair_queue import FairGate
from endstop.engines.limits import check_inputs
from endstop.engines.vllm.internals.backend import Backend
from endstop.engines.vllm.internals.outputs import token_types
from endstop.engines.vllm.process import VllmProcess
from endstop.models.pooling import Embedder
from endstop.protocol.messages import EncodedInput, PoolingRequest, Vectors

_BATCHES_IN_FLIGHT = 2  # vLLM takes its inputs as they come, so the rest wait here


class VllmPooler(VllmProcess):
    def __init__(self, backend: Backend, vocabulary_size: int, embedder: Embedder | None) -> None:
        super().__init__(backend, vocabulary_size)
        self._embedder = embedder
        self._gate = FairGate(lambda: _BATCHES_IN_FLIGHT * self.max_running)

    async def pool(self, request: PoolingRequest) -> Vectors:
        self.check_health()
        check_inputs(request, self.max_length, self._vocabulary_size)
        tasks = [
            asyncio.create_task(self._pool_one(each, f"{request.request_id}-{index}", request))
            for index, each in enumerate(request.inputs)
        ]
        try:
            return np.stack(await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()

    async def _pool_one(self, given: EncodedInput, request_id: str, request: PoolingRequest) -> Vectors:
        params = vllm.PoolingParams(
            task="embed" if self._embedder else "classify",
            use_activation=bool(self._embedder and self._embedder.is_normalised),
            extra_kwargs=token_types(given.type_ids),
        )
        ticket = await self._gate.enter(request.share, len(given.token_ids))
        try:
            with self._translated_failures():
                prompt = await self._prompt(given.token_ids, given.images, request.cache_salt)
                *_, output = [each async for each in self._backend.llm.encode(prompt, params, request_id)]
                return np.asarray(output.outputs.data.float())
        finally:
            self._gate.leave(ticket)
