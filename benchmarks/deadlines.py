"""Whether guided replies keep their `deadline_ms` on a busy server.

python -m benchmarks.deadlines

Eight clients ask for free text without a pause. Four more send the guided requests, whose replies would run for far
longer than their deadlines of 2 to 5 s.
"""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
import time
from pathlib import Path

import httpx
import jsonschema

from benchmarks.extraction import SCHEMA, people
from benchmarks.load import free_text, percentile_of, random_prompts, run_load
from benchmarks.server import SMALL_MODEL, endstop_serve

_FREE_CLIENTS, _GUIDED_CLIENTS = 8, 4
_TASK = "Reply in JSON with a very long and detailed summary of the text, then the person's name, then their age."


async def _ask(http: httpx.AsyncClient, text: str, deadline_ms: int) -> tuple[float, bool] | None:
    """Returns the reply's time over its deadline and whether it was closed early, or None if it was refused."""
    messages = [{"role": "user", "content": f"{text}\n\n{_TASK}"}]
    body = {
        "messages": messages,
        "guided_json": SCHEMA,
        "max_tokens": 500,
        "temperature": 0,
        "deadline_ms": deadline_ms,
    }
    start = time.perf_counter()
    response = await http.post("/chat/completions", json=body)
    ratio = 1000 * (time.perf_counter() - start) / deadline_ms
    if response.status_code == 400 and response.json()["error"]["code"] == "deadline_too_short":
        return None
    choice = response.raise_for_status().json()["choices"][0]
    jsonschema.validate(json.loads(choice["message"]["content"]), SCHEMA)
    return ratio, choice["closed_early"]


async def _main(url: str, model: str, count: int) -> None:
    rng = random.Random(0)
    pending = iter([(rng.choice(people())[2], rng.randrange(2000, 5000)) for _ in range(count)])
    endless = (free_text(model, random_prompts(1, 32)[0], rng.randrange(32, 96)) for _ in itertools.count())
    background = asyncio.create_task(run_load(url, endless, _FREE_CLIENTS))
    await asyncio.sleep(5)
    async with httpx.AsyncClient(base_url=url, timeout=120, trust_env=False) as http:

        async def client() -> list[tuple[float, bool] | None]:
            return [await _ask(http, *each) for each in pending]

        outcomes = [each for some in await asyncio.gather(*(client() for _ in range(_GUIDED_CLIENTS))) for each in some]
    background.cancel()
    ratios, closings = zip(*filter(None, outcomes), strict=True)
    print(f"{len(ratios)} of {count} answered, all valid, and {sum(closings)} closed early; the rest were refused")
    print(
        f"within 1.2x of the deadline: {sum(ratio <= 1.2 for ratio in ratios)}; by it: {sum(it <= 1 for it in ratios)}"
    )
    print("time over deadline:", ", ".join(f"p{each} {percentile_of(ratios, each):.2f}" for each in (50, 95, 99)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--requests", type=int, default=100)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, endstop_serve(Path(folder), args.model) as server:
        asyncio.run(_main(f"{server.url}/v1", args.model, args.requests))
