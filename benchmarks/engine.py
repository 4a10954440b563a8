"""Endstop's native engine in this process, with no graph around it."""

import tempfile
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing
from typing import Any, cast

from benchmarks.load import Body, Timing
from endstop.config.model import ModelConfig
from endstop.config.server import ServerConfig
from endstop.engines.interface import Engine
from endstop.protocol.messages import GenerationRequest, SamplingParams
from endstop.stages.engine_loader import local_resources, start_engine
from endstop.stages.registry import open_registry


@asynccontextmanager
async def engine_for(model: str, **settings: Any) -> AsyncIterator[Engine]:
    config = ModelConfig(id=model, device="cpu", **settings)
    with tempfile.TemporaryDirectory() as folder:
        server = ServerConfig(models=[config], cache_dir=folder)
        with closing(open_registry(server)) as store:
            engine = cast(Engine, await start_engine(config, store.client, local_resources(config, server)))
            with closing(engine):
                yield engine


async def complete(engine: Engine, body: Body) -> Timing:
    """A body from `free_text`. The engine wakes its reader only for the first token and the last."""
    sampling = SamplingParams(body["max_tokens"], temperature=0)
    request = GenerationRequest("benchmark", tuple(body["prompt"]), sampling, chunk_interval_s=3600)
    start = time.perf_counter()
    arrivals = [(time.perf_counter() - start, len(chunk.token_ids)) async for chunk in engine.generate(request)]
    return Timing(arrivals[0][0], arrivals[-1][0], sum(count for _, count in arrivals), "")
