"""Embeddings through HTTP beside sentence-transformers in this process.

python -m benchmarks.pooling
"""

import argparse
import asyncio
import random
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import aiohttp
from sentence_transformers import SentenceTransformer

from benchmarks.extraction import people
from benchmarks.server import endstop_serve

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_WORDS = [word for *_, text in people() for word in text.split()]


def mixed_texts(count: int, rng: random.Random) -> list[str]:
    """From 4 to 150 words, evenly on a log scale: queries, sentences and passages."""
    spans = ((rng.randrange(len(_WORDS) - 150), round(4 * 37.5 ** rng.random())) for _ in range(count))
    return [" ".join(_WORDS[start : start + length]) for start, length in spans]


async def _through_http(url: str, requests: list[list[str]], num_clients: int) -> None:
    queue = iter(requests)

    async def client(session: aiohttp.ClientSession) -> None:
        for texts in queue:
            body = {"input": texts, "encoding_format": "base64"}  # as the OpenAI SDK asks
            async with session.post(f"{url}/v1/embeddings", json=body, raise_for_status=True) as response:
                assert len((await response.json())["data"]) == len(texts)

    async with aiohttp.ClientSession() as session:
        await asyncio.gather(*(client(session) for _ in range(num_clients)))


def _rate(count: int, work: Callable[[], Any]) -> float:
    start = time.perf_counter()
    work()
    return count / (time.perf_counter() - start)


def _rates(url: str, reference: Any, texts: list[str], num_clients: int, size: int) -> dict[str, float]:
    requests = [texts[start : start + size] for start in range(0, len(texts), size)]
    sides: dict[str, Callable[[], Any]] = {
        "Endstop": lambda: asyncio.run(_through_http(url, requests, num_clients)),
        "encode, a call for each request": lambda: [reference.encode(request) for request in requests],
    }
    if size > 1:
        sides["encode, every text in one call"] = lambda: reference.encode(texts)
    return {name: _rate(len(texts), work) for name, work in sides.items()}


def _main(model: str, repeats: int) -> None:
    reference, rng = SentenceTransformer(model, device="cpu"), random.Random(0)
    with tempfile.TemporaryDirectory() as folder, endstop_serve(Path(folder), model) as server:
        _rates(server.url, reference, mixed_texts(64, rng), 2, 32)  # warm-up
        for num_clients, size, count in ((16, 32, 1024), (32, 1, 512)):
            runs = [_rates(server.url, reference, mixed_texts(count, rng), num_clients, size) for _ in range(repeats)]
            ours = statistics.median(run["Endstop"] for run in runs)
            print(f"{num_clients} clients, {size} text(s) a request: {ours:.0f} texts/s")
            for name in list(runs[0])[1:]:
                theirs = statistics.median(run[name] for run in runs)
                print(f"  {name}: {theirs:.0f} texts/s, ratio {ours / theirs:.2f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=_MODEL)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    _main(args.model, args.repeats)
