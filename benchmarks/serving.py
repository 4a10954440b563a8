"""Endstop through HTTP beside transformers' `generate` and beside its own engine, with its start-up time and memory.

python -m benchmarks.serving
"""

import argparse
import asyncio
import os
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any, cast

import psutil
import torch
from transformers import AutoModelForCausalLM

from benchmarks.load import Run, free_text, random_prompts, run_load
from benchmarks.server import SMALL_MODEL, Server, endstop_serve
from endstop.config import ModelConfig
from endstop.engines.protocol import Engine
from endstop.messages import GenerationRequest, SamplingParams
from endstop.registry.store import RegistryStore
from endstop.stages.model import Allotment, start_engine

_TOKENS = 64  # in the prompt, and again in the reply
_POOL_TOKENS = 16384


def _transformers_tokens_per_s(model: Any, batch_size: int) -> float:
    prompts = torch.tensor(random_prompts(batch_size, _TOKENS))
    start = time.perf_counter()
    model.generate(
        prompts,
        attention_mask=torch.ones_like(prompts),
        do_sample=False,
        min_new_tokens=_TOKENS,
        max_new_tokens=_TOKENS,
    )
    return batch_size * _TOKENS / (time.perf_counter() - start)


async def _http(server: Server, model: str, count: int, concurrency: int, new_tokens: int = _TOKENS) -> Run:
    bodies = [free_text(model, prompt, new_tokens) for prompt in random_prompts(count, _TOKENS)]
    return await run_load(f"{server.url}/v1", bodies, concurrency)


async def _engine_first_token_ms(engine: Engine) -> float:
    sampling = SamplingParams(max_tokens=4, temperature=0)
    start = time.perf_counter()
    request = GenerationRequest("benchmark", tuple(random_prompts(1, _TOKENS)[0]), sampling)
    arrivals = [time.perf_counter() async for _ in engine.generate(request)]
    return 1000 * (arrivals[0] - start)


async def _throughput(server: Server, model: str, repeats: int) -> None:
    baselines = {dtype: AutoModelForCausalLM.from_pretrained(model, dtype=dtype) for dtype in ("float32", "bfloat16")}
    for baseline in baselines.values():
        _transformers_tokens_per_s(baseline, 1)  # warm-up
    for concurrency in (1, 16):
        rates: dict[str, list[float]] = {name: [] for name in ("endstop", *baselines)}
        for _ in range(repeats):  # in turns, so that a slow minute hits every side
            rates["endstop"].append((await _http(server, model, 3 * concurrency, concurrency)).tokens_per_s)
            for dtype, baseline in baselines.items():
                rates[dtype].append(_transformers_tokens_per_s(baseline, concurrency))
        ours = statistics.median(rates.pop("endstop"))
        print(f"concurrency {concurrency}: Endstop through HTTP {ours:.1f} tokens/s")
        for dtype, theirs in rates.items():
            median = statistics.median(theirs)
            print(f"  transformers generate, {dtype}: {median:.1f} tokens/s, ratio {ours / median:.2f}x")


async def _first_token(server: Server, model: str, folder: Path) -> None:
    allotment = Allotment(cores=psutil.cpu_count(logical=False) or 1, memory_bytes=4 << 30, gpus=0)
    engine = await start_engine(ModelConfig(id=model), RegistryStore(folder / "cache").client, allotment)
    pairs = [
        ((await _http(server, model, 1, 1, 4)).first_token_ms(), await _engine_first_token_ms(cast(Engine, engine)))
        for _ in range(40)
    ]
    engine.close()
    graph, alone = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(
        f"first token: {graph:.1f} ms through HTTP, {alone:.1f} ms from the engine alone, {graph - alone:.1f} ms added"
    )


async def _main(model: str, repeats: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["NUMBA_CACHE_DIR"] = str(folder / "kernels")  # empty, so that start-up includes compiling them
        with endstop_serve(folder, model, "--set", f"kv_cache_tokens={_POOL_TOKENS}") as server:
            print(f"start-up with nothing cached but the model: {server.startup_s:.1f} s")
            await _http(server, model, _POOL_TOKENS // _TOKENS + 16, 16, new_tokens=2)  # fills the pool
            pss, rss = server.memory_gib("pss"), server.memory_gib("rss")
            print(f"memory with a full pool: {pss:.2f} GiB PSS, {rss:.2f} GiB RSS")
            await _throughput(server, model, repeats)
            await _first_token(server, model, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    asyncio.run(_main(args.model, args.repeats))
