"""Shorthand for giving an engine work."""

import asyncio
import contextlib

from endstop.engines.native.loader import NativeOptions, load_engine
from endstop.models.architecture import resolve_architecture
from endstop.protocol.messages import GenerationRequest, SamplingParams, TokenChunk

# No compiling, and no profiling runs.
VLLM_ARGS = {"enforce_eager": True, "kv_cache_memory_bytes": 1 << 28, "skip_mm_profiling": True}


def open_engine(folder, vocabulary_size=330, **options):
    options = NativeOptions(**{"device": "cpu", "threads": 2, "kv_cache_tokens": 512} | options)
    return contextlib.closing(load_engine(folder, resolve_architecture(folder), vocabulary_size, options))


def request(prompt_ids, max_tokens, output_ids=(), **sampling):
    params = SamplingParams(max_tokens, **{"temperature": 0} | sampling)
    return GenerationRequest("test", tuple(prompt_ids), params, tuple(output_ids))


async def complete(engine, generation):
    return TokenChunk.join([chunk async for chunk in engine.generate(generation)])


async def complete_all(engine, generations):
    return await asyncio.gather(*(complete(engine, generation) for generation in generations))


async def idle_stats(engine):
    for _ in range(1000):
        if (stats := engine.stats()).running + stats.waiting == 0:
            return stats
        await asyncio.sleep(0.01)
    raise AssertionError(f"The engine is still busy: {stats}")
