"""vLLM's `AsyncLLM` behind the `Pooler` protocol."""

import asyncio

import numpy as np
import vllm

from endstop.engines.limits import check_inputs
from endstop.engines.vllm import internals
from endstop.engines.vllm.process import VllmProcess
from endstop.models.pooling import Embedder
from endstop.protocol.messages import EncodedInput, PoolingRequest, Vectors

_MAX_IN_FLIGHT = 256  # of one request's inputs, so that it leaves room in vLLM's queue for other requests'


class VllmPooler(VllmProcess):
    def __init__(self, backend: internals.Backend, vocabulary_size: int, embedder: Embedder | None) -> None:
        super().__init__(backend, vocabulary_size)
        self._embedder = embedder

    async def pool(self, request: PoolingRequest) -> Vectors:
        self.check_health()
        check_inputs(request, self.max_length, self._vocabulary_size)
        turns = asyncio.Semaphore(_MAX_IN_FLIGHT)
        tasks = [
            asyncio.create_task(self._pool_one(each, f"{request.request_id}-{index}", request.cache_salt, turns))
            for index, each in enumerate(request.inputs)
        ]
        try:
            return np.stack(await asyncio.gather(*tasks))
        finally:
            for task in tasks:
                task.cancel()

    async def _pool_one(
        self, given: EncodedInput, request_id: str, salt: str | None, turns: asyncio.Semaphore
    ) -> Vectors:
        params = vllm.PoolingParams(
            task="embed" if self._embedder else "classify",
            use_activation=bool(self._embedder and self._embedder.is_normalised),
            extra_kwargs=internals.token_types(given.type_ids),
        )
        async with turns:
            with self._translated_failures():
                prompt = await self._prompt(given.token_ids, given.images, salt)
                *_, output = [each async for each in self._backend.llm.encode(prompt, params, request_id)]
                return np.asarray(output.outputs.data.float())
