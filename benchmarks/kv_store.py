"""What a `kv_store` and a prefill pool gain, each beside the same model without it, in one graph.

python -m benchmarks.kv_store [store] [resume] [prefill]
"""

import argparse
import asyncio
import contextlib
import json
import os
import random
import tempfile
import time
from collections.abc import AsyncIterator, Iterator
from itertools import pairwise
from pathlib import Path
from statistics import median
from typing import Any

import aiohttp
import numpy as np
import psutil

from benchmarks.server import MODELS, Server, config_file, endstop_serve

_POOL_TOKENS = 2048
_NUM_PREFIXES, _PREFIX_TOKENS = 16, 512  # four times the pool
_NUM_STREAMS, _LONG_TOKENS = 4, 1024


def _tokens(count: int) -> list[int]:
    return random.choices(range(1000, 20000), k=count)


async def _stream(session: aiohttp.ClientSession, model: str, prompt: list[int], count: int) -> AsyncIterator[int]:
    body = {"model": model, "prompt": prompt, "max_tokens": count, "temperature": 0, "ignore_eos": True}
    async with session.post("/v1/completions", json=body | {"stream": True, "return_token_ids": True}) as response:
        response.raise_for_status()
        async for line in response.content:
            if line.startswith(b"data: {"):
                for token_id in json.loads(line[6:])["choices"][0]["token_ids"]:
                    yield token_id


async def _timed(session: aiohttp.ClientSession, model: str, prompt: list[int], count: int) -> tuple[float, list[int]]:
    """Returns the time to the first token, and the tokens."""
    start = time.perf_counter()
    arrivals = [(time.perf_counter() - start, each) async for each in _stream(session, model, prompt, count)]
    return arrivals[0][0], [token_id for _, token_id in arrivals]


def _replace(server: Server, victim: Any) -> None:
    count = len(server.replicas(victim["model"]))
    psutil.Process(victim["pid"]).kill()
    time.sleep(5)
    server.await_replicas(victim["model"], count)


def _drop_from_page_cache(folder: Path) -> None:
    os.sync()
    for path in folder.glob("endstop-kv/*/*"):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


async def _restart(session: aiohttp.ClientSession, server: Server, folder: Path, rounds: int) -> None:
    for _ in range(rounds):
        prompt = _tokens(2000)
        await _timed(session, "stored", _tokens(8), 2)
        cold_s, cold = await _timed(session, "stored", prompt, 16)
        _replace(server, server.replica("stored"))
        _drop_from_page_cache(folder)
        known_s, known = await _timed(session, "stored", prompt, 16)
        print(
            f"restart: cold {cold_s:.2f} s, known {known_s:.2f} s, {cold_s / known_s:.1f}x, same text: {cold == known}"
        )


async def _requests_per_s(session: aiohttp.ClientSession, model: str, prompts: list[list[int]]) -> float:
    async def client(left: Iterator[list[int]]) -> None:
        for prompt in left:
            await _timed(session, model, prompt, 8)

    start, left = time.perf_counter(), iter(prompts)
    await asyncio.gather(client(left), client(left))
    return len(prompts) / (time.perf_counter() - start)


async def _throughput(session: aiohttp.ClientSession, rounds: int) -> None:
    prefixes = [_tokens(_PREFIX_TOKENS) for _ in range(_NUM_PREFIXES)]
    for model in ("plain", "stored"):
        await _requests_per_s(session, model, prefixes)
    workloads = {  # a few percent show only over many short turns
        "shared prefixes": (lambda: [random.choice(prefixes) + _tokens(16) for _ in range(16)], 2 * rounds),
        "no reuse": (lambda: [_tokens(_PREFIX_TOKENS + 16) for _ in range(2)], 12 * rounds),
    }
    for name, (new_prompts, num_turns) in workloads.items():
        ratios = []
        for turn in range(num_turns):
            prompts, order = new_prompts(), ("plain", "stored") if turn % 2 else ("stored", "plain")
            rates = {}
            for model in order:
                rates[model] = await _requests_per_s(session, model, prompts)
                os.sync()  # so that one's writes are not paid for in the other's turn
            ratios.append(rates["stored"] / rates["plain"])
        summary = f"{median(ratios):.3f}x ({min(ratios):.3f} to {max(ratios):.3f})"
        print(f"{name}: {summary}; in the last round {rates['stored']:.2f} requests/s, against {rates['plain']:.2f}")


async def _resume(session: aiohttp.ClientSession, server: Server) -> None:
    prompt, pauses, replies = _tokens(3900), {}, []
    for model in ("plain", "stored"):
        times, token_ids = [], []
        async for token_id in _stream(session, model, prompt, 160):
            times.append(time.perf_counter())
            token_ids.append(token_id)
            if len(token_ids) == 100:
                psutil.Process(max(server.replicas(model), key=lambda each: each["running"])["pid"]).kill()
        pauses[model] = max(later - earlier for earlier, later in pairwise(times))
        replies.append(token_ids)
        time.sleep(5)  # noqa: ASYNC251
        server.await_replicas(model, 2)
    pause = f"{pauses['stored']:.2f} s against {pauses['plain']:.2f} s, {pauses['stored'] / pauses['plain']:.3f}x"
    print(f"resume: a pause of {pause}, same text: {replies[0] == replies[1]}")


async def _beside_long_prompts(session: aiohttp.ClientSession, model: str, seconds: float) -> float:
    """Prints what some endless streams and one client of long prompts get, and returns the streams' p99 gap."""
    gaps: list[float] = []

    async def reader() -> None:
        while True:
            last = None
            async for _ in _stream(session, model, _tokens(8), 128):
                now = time.perf_counter()
                gaps.extend([now - last] if last else [])
                last = now

    readers = [asyncio.create_task(reader()) for _ in range(_NUM_STREAMS)]
    await asyncio.sleep(3)
    gaps.clear()
    start, waits = time.perf_counter(), []
    while time.perf_counter() - start < seconds:
        waits.append((await _timed(session, model, _tokens(_LONG_TOKENS), 4))[0])
    elapsed_s, p99 = time.perf_counter() - start, float(np.percentile(gaps, 99))
    for task in readers:
        task.cancel()
    print(
        f"{model}: p99 gap {1000 * p99:.0f} ms, longest {1000 * max(gaps):.0f} ms, {len(gaps) / elapsed_s:.1f} "
        f"streamed tokens/s, {len(waits) * _LONG_TOKENS / elapsed_s:.0f} prompt tokens/s, "
        f"first token in {median(waits):.2f} s"
    )
    return p99


async def _prefill(session: aiohttp.ClientSession, server: Server, seconds: float) -> None:
    cores = sorted(os.sched_getaffinity(0))
    for replicas in (server.replicas("plain"), server.replicas("split") + server.replicas("prefill")):
        for core, replica in zip(cores, replicas, strict=False):
            for thread in psutil.Process(replica["pid"]).threads():
                os.sched_setaffinity(thread.id, {core})
    plain, split = [await _beside_long_prompts(session, model, seconds) for model in ("plain", "split")]
    print(f"prefill: {split / plain:.3f}x the p99 gap")


@contextlib.asynccontextmanager
async def _serving(folder: Path, shared: Any, models: dict[str, Any]) -> AsyncIterator[tuple[Any, Server]]:
    entries = [shared | keys | {"name": name} for name, keys in models.items()]
    with endstop_serve(folder, "--config", config_file(folder, models=entries)) as server:
        while "Endstop is serving" not in server.log.read_text():  # noqa: ASYNC110
            await asyncio.sleep(0.5)
        # A connection that has been idle while a replica restarted may have been closed.
        connector = aiohttp.TCPConnector(force_close=True)
        async with aiohttp.ClientSession(server.url, connector=connector) as session:
            yield session, server


async def main(args: argparse.Namespace, folder: Path) -> None:
    parts = args.parts or ["store", "resume", "prefill"]
    shared: Any = {"id": args.model, "engine_args": {"prompt_lookup": False}}
    store: Any = {"kv_store": {"dir": str(folder)}}
    if "store" in parts:
        models = {"plain": {}, "stored": store}
        async with _serving(folder, shared | {"kv_cache_tokens": _POOL_TOKENS}, models) as (session, server):
            await _restart(session, server, folder, args.rounds)
            await _throughput(session, args.rounds)
    two = {"autoscaling": {"min_replicas": 2}}
    models = {"plain": two} | ({"stored": two | store} if "resume" in parts else {})
    models |= {"split": store | {"prefill": {}}} if "prefill" in parts else {}
    if len(models) > 1:
        async with _serving(folder, shared | {"kv_cache_tokens": 4608, "threads": 1}, models) as (session, server):
            if "resume" in parts:
                await _resume(session, server)
            if "prefill" in parts:
                await _prefill(session, server, args.seconds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("parts", nargs="*", metavar="PART", help="store, resume or prefill; by default all")
    parser.add_argument("--model", default=MODELS[1])
    parser.add_argument("--rounds", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=40, help="for each side of the prefill part")
    with tempfile.TemporaryDirectory() as path:
        asyncio.run(main(parser.parse_args(), Path(path)))
