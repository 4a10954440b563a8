"""A load generator for any OpenAI-compatible server.

python -m benchmarks.load --url http://127.0.0.1:8000/v1 --concurrency 1 16
"""

import argparse
import asyncio
import json
import os
import random
import statistics
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import aiohttp

Body = dict[str, Any]


@dataclass(frozen=True)
class Timing:
    first_token_s: float
    total_s: float
    num_tokens: int
    text: str
    num_prefilled: int = 0  # prompt tokens that were not cached


@dataclass(frozen=True)
class Run:
    timings: list[Timing]
    wall_s: float

    @property
    def tokens_per_s(self) -> float:
        return sum(timing.num_tokens for timing in self.timings) / self.wall_s

    def first_token_ms(self, percentile: int = 50) -> float:
        return 1000 * percentile_of([timing.first_token_s for timing in self.timings], percentile)


def percentile_of(values: Sequence[float], percentile: int) -> float:
    return statistics.quantiles(values, n=100, method="inclusive")[percentile - 1] if len(values) > 1 else values[0]


def random_prompts(count: int, length: int) -> list[list[int]]:
    """Ordinary ids in any vocabulary, and new each time, so that no prefix cache helps."""
    return [[random.randrange(1000, 20000) for _ in range(length)] for _ in range(count)]


def free_text(model: str, prompt: list[int], num_tokens: int) -> Body:
    return {"model": model, "prompt": prompt, "max_tokens": num_tokens, "temperature": 0, "ignore_eos": True}


async def run_load(url: str, bodies: Iterable[Body], concurrency: int) -> Run:
    """Streams each body once. Any failure ends the run."""
    async with _session() as session:
        return await run_clients(partial(_stream, session, url), bodies, concurrency)


async def run_clients(complete: Callable[[Body], Awaitable[Timing]], bodies: Iterable[Body], concurrency: int) -> Run:
    """Each client takes the next body as soon as it has its reply."""

    async def client() -> list[Timing]:
        return [await complete(body) for body in pending]

    pending, start = iter(bodies), time.perf_counter()
    timings = await asyncio.gather(*(client() for _ in range(concurrency)))
    return Run([timing for each in timings for timing in each], time.perf_counter() - start)


def _session() -> aiohttp.ClientSession:
    key = os.environ.get("BENCHMARK_API_KEY")
    return aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=0),
        timeout=aiohttp.ClientTimeout(total=600),
        headers={"Authorization": f"Bearer {key}"} if key else {},
    )


async def _stream(session: aiohttp.ClientSession, url: str, body: Body) -> Timing:
    route = "chat/completions" if "messages" in body else "completions"
    body = body | {"stream": True, "stream_options": {"include_usage": True}}
    start, first_token_s, usage, text = time.perf_counter(), None, None, ""
    async with session.post(f"{url}/{route}", json=body) as response:
        if response.status != 200:
            raise RuntimeError(f"{response.url} answered {response.status}: {await response.text()}")
        async for line in response.content:
            if not line.startswith(b"data:") or line[5:].strip() == b"[DONE]":
                continue
            event = json.loads(line[5:])
            if "error" in event:
                raise RuntimeError(f"The stream failed: {event['error']}")
            usage = event.get("usage") or usage
            for choice in event["choices"]:
                text += choice.get("text") or choice.get("delta", {}).get("content") or ""
                if first_token_s is None and (text or choice.get("finish_reason")):
                    first_token_s = time.perf_counter() - start
    if usage is None or first_token_s is None:
        raise RuntimeError("The stream ended without a finished choice and its usage.")
    num_prefilled = usage["prompt_tokens"] - (usage.get("prompt_tokens_details") or {}).get("cached_tokens", 0)
    return Timing(first_token_s, time.perf_counter() - start, usage["completion_tokens"], text, num_prefilled)


async def _main(args: argparse.Namespace) -> None:
    url, model = args.url.rstrip("/"), args.model
    if model is None:
        async with _session() as session, session.get(f"{url}/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]

    def bodies(count: int) -> list[Body]:
        return [free_text(model, prompt, args.new_tokens) for prompt in random_prompts(count, args.prompt_tokens)]

    await run_load(url, bodies(1), 1)  # warm-up
    print("concurrency  requests  output tokens/s  first token p50 ms  p99 ms")
    for concurrency in args.concurrency:
        run = await run_load(url, bodies(concurrency * args.rounds), concurrency)
        print(
            f"{concurrency:11}  {len(run.timings):8}  {run.tokens_per_s:15.1f}  "
            f"{run.first_token_ms():18.1f}  {run.first_token_ms(99):6.1f}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Set BENCHMARK_API_KEY if the server needs a key.")
    parser.add_argument("--url", default="http://127.0.0.1:8000/v1", help="the base URL, ending in /v1")
    parser.add_argument("--model", help="default: the first that the server lists")
    parser.add_argument("--concurrency", type=int, nargs="+", default=[1, 16])
    parser.add_argument("--rounds", type=int, default=4, help="requests for each client")
    parser.add_argument("--prompt-tokens", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=64)
    try:
        asyncio.run(_main(parser.parse_args()))
    except (aiohttp.ClientError, RuntimeError) as error:
        raise SystemExit(f"error: {error}") from None
