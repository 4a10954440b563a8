"""Mixed load on two model replicas, while a replica of some role is killed every 30 s. Exits 1 on any bad reply.

python -m benchmarks.soak
"""

import argparse
import asyncio
import itertools
import json
import random
import tempfile
import time
from collections import Counter
from pathlib import Path
from typing import Any

import aiohttp
import jsonschema
import psutil

from benchmarks.load import Body
from benchmarks.server import SMALL_MODEL, Server, config_file, endstop_serve

_ROLES = ("m", "preprocess", "postprocess", "registry")
_PROMPTS = ("Dear diary,", "The best thing about winter is", "A recipe for soup:", "Once upon a time")


def _schema(length: int) -> Any:
    return {"type": "array", "items": {"type": "string", "maxLength": length}, "minItems": 3}


def _repeatable_bodies() -> list[Body]:
    kinds: list[Body] = [
        {"temperature": 0, "ignore_eos": True},
        {"seed": 1, "n": 2, "ignore_eos": True},
        {"seed": 2, "guided_json": _schema(60)},
    ]
    return [{"prompt": prompt, "max_tokens": 48} | kind for prompt in _PROMPTS for kind in kinds]


async def _texts(session: aiohttp.ClientSession, body: Body, abandons: bool = False) -> list[str]:
    """Raises `ValueError` unless each choice is finished exactly once, with as many tokens as the usage says."""
    texts, finishes, num_tokens, usage = [""] * body.get("n", 1), Counter[int](), 0, None
    extras = {"return_token_ids": True} | ({"stream_options": {"include_usage": True}} if body.get("stream") else {})
    async with session.post("/v1/completions", json=body | extras) as response:
        async for line in response.content:
            if (data := line.removeprefix(b"data:").strip()).startswith(b"{"):
                if "error" in (event := json.loads(data)):
                    raise ValueError(event["error"]["message"])
                usage = event.get("usage") or usage
                for choice in event["choices"]:
                    texts[choice["index"]] += choice["text"]
                    finishes[choice["index"]] += choice["finish_reason"] is not None
                    num_tokens += len(choice["token_ids"])
                if abandons:
                    response.close()
                    return texts
    if list(finishes.values()) != [1] * len(texts) or not usage or usage["completion_tokens"] != num_tokens:
        raise ValueError(f"The reply has the finishes {finishes}, {num_tokens} tokens, and the usage {usage}.")
    return texts


async def _client(session: aiohttp.ClientSession, known: list[tuple[Body, list[str]]], end: float) -> Counter[str]:
    tally: Counter[str] = Counter()
    while time.monotonic() < end:
        (body, expected), draw = random.choice(known), random.random()
        body = body | {"stream": random.random() < 0.7}
        try:
            if draw < 0.2:
                await _texts(session, {"prompt": body["prompt"], "ignore_eos": True, "stream": True}, abandons=True)
                outcome = "abandoned"
            elif draw < 0.4:  # a schema that is probably new, for which the registry is needed
                schema = _schema(random.randrange(10, 5000))
                (text,) = await _texts(session, {"prompt": body["prompt"], "max_tokens": 32, "guided_json": schema})
                jsonschema.validate(json.loads(text), schema)
                outcome = "valid"
            else:
                outcome = "unchanged" if await _texts(session, body) == expected else "BAD: changed"
        except (TimeoutError, ValueError, aiohttp.ClientError, jsonschema.ValidationError) as error:
            outcome = f"BAD: {error!r:.200}"
        tally[outcome] += 1
    return tally


def _kill_in_turn(server: Server, end: float, period_s: float) -> None:
    for role in itertools.cycle(_ROLES):
        time.sleep(period_s)
        if time.monotonic() > end:
            return
        replicas = server.stats()["replicas"]
        (ingress,) = (psutil.Process(each["pid"]) for each in replicas if each["role"] == "ingress")
        memory = f"all {server.memory_gib('pss'):.2f} GiB, ingress {ingress.memory_info().rss >> 20} MiB"
        if victims := [each for each in replicas if each.get("model", each["role"]) == role]:
            psutil.Process(max(victims, key=lambda each: each["uptime_s"])["pid"]).kill()
            print(
                f"{end - time.monotonic():4.0f} s left, {len(replicas)} replicas, {memory}: killed {role}", flush=True
            )


async def _soak(server: Server, args: argparse.Namespace) -> Counter[str]:
    async with aiohttp.ClientSession(server.url, timeout=aiohttp.ClientTimeout(total=300)) as session:
        bodies = _repeatable_bodies()
        known = list(zip(bodies, await asyncio.gather(*(_texts(session, body) for body in bodies)), strict=True))
        for body, texts in known:
            if "guided_json" in body:
                jsonschema.validate(json.loads(texts[0]), body["guided_json"])
        end = time.monotonic() + 60 * args.minutes
        kills = asyncio.create_task(asyncio.to_thread(_kill_in_turn, server, end, args.kill_every))
        tallies = await asyncio.gather(*(_client(session, known, end) for _ in range(args.clients)))
        await kills
    return sum(tallies, Counter[str]())


def main(args: argparse.Namespace) -> None:
    model = {"id": SMALL_MODEL, "name": "m", "kv_cache_tokens": 2048, "threads": 1}
    model["autoscaling"] = {"min_replicas": 2, "max_replicas": 2}
    with (
        tempfile.TemporaryDirectory() as path,
        endstop_serve(Path(path), "--config", config_file(Path(path), models=[model])) as server,
    ):
        server.await_replicas("m", 2)
        tally = asyncio.run(_soak(server, args))
        server.await_replicas("m", 2)
        num_used = sum(each["kv"]["used"] for each in server.replicas("m"))
        print(dict(tally), f"resumes: {server.metric('endstop_resumes_total'):.0f}, pages in use: {num_used}")
    raise SystemExit(bool(num_used or any(outcome.startswith("BAD") for outcome in tally)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--kill-every", type=float, default=30, help="seconds")
    parser.add_argument("--clients", type=int, default=8)
    main(parser.parse_args())
