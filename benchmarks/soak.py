"""Mixed load on two models. A replica of some role is killed every 30 s, and the config changes every minute.

One model has a KV store and a prefill pool. Exits 1 on any bad reply, or if
a change restarts a replica of the model that no change touches.

python -m benchmarks.soak
"""

import argparse
import asyncio
import itertools
import json
import os
import random
import re
import shutil
import signal
import tempfile
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import aiohttp
import jsonschema
import psutil

from benchmarks.load import Body
from benchmarks.server import SMALL_MODEL, Server, config_file, endstop_serve, name_of
from endstop.engines.page_folder import OUTCOMES

_ROLES = ("m", "prefill", "preprocess", "postprocess", "registry")
_PROMPTS = ("Dear diary,", "The best thing about winter is", "A recipe for soup:", "Once upon a time")


def _schema(length: int) -> Any:
    return {"type": "array", "items": {"type": "string", "maxLength": length}, "minItems": 3}


def _repeatable_bodies() -> list[Body]:
    kinds: list[Body] = [
        {"temperature": 0, "ignore_eos": True},
        {"seed": 1, "n": 2, "ignore_eos": True},
        {"seed": 2, "guided_json": _schema(60)},
    ]
    prompts = [*_PROMPTS, *(f"Chapter {number}. " + "It was a dark night. " * 20 for number in range(4))]
    return [{"model": "m", "prompt": prompt, "max_tokens": 48} | kind for prompt in prompts for kind in kinds]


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
        body = body | {"model": random.choice(["m", "changing"]), "stream": random.random() < 0.7}
        plain = {"model": body["model"], "prompt": body["prompt"]}
        try:
            if draw < 0.2:
                await _texts(session, plain | {"ignore_eos": True, "stream": True}, abandons=True)
                outcome = "abandoned"
            elif draw < 0.4:  # a schema that is probably new, for which the registry is needed
                schema = _schema(random.randrange(10, 5000))
                (text,) = await _texts(session, plain | {"max_tokens": 32, "guided_json": schema})
                jsonschema.validate(json.loads(text), schema)
                outcome = "valid"
            else:
                body |= {"cache_salt": str(random.randrange(8))}  # more prefixes than the pools and the store hold
                outcome = "unchanged" if await _texts(session, body) == expected else "BAD: changed"
        except (TimeoutError, ValueError, aiohttp.ClientError, jsonschema.ValidationError) as error:
            outcome = f"BAD: {error!r:.200}"
        tally[outcome] += 1
    return tally


def _kill_in_turn(server: Server, end: float, period_s: float) -> set[int]:
    """Returns the pids that it killed."""
    killed: set[int] = set()
    for role in itertools.cycle(_ROLES):
        if time.monotonic() + period_s > end:
            break
        time.sleep(period_s)
        replicas = server.stats()["replicas"]
        (ingress,) = (psutil.Process(each["pid"]) for each in replicas if each["role"] == "ingress")
        memory = f"all {server.memory_gib('pss'):.2f} GiB, ingress {ingress.memory_info().rss >> 20} MiB"
        if victims := [each for each in replicas if name_of(each) == role]:
            killed.add(pid := max(victims, key=lambda each: each["uptime_s"])["pid"])
            psutil.Process(pid).kill()
            print(
                f"{end - time.monotonic():4.0f} s left, {len(replicas)} replicas, {memory}: killed {role}", flush=True
            )
    return killed


def _changes(args: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any]]]:
    """Yields config after config, each with the words for how it differs from the last good one."""
    untouched, changing = args["models"]
    for turn in itertools.count(1):
        changing = changing | {"engine_args": {"max_num_seqs": 16 + turn}}
        yield "a model's engine", args | {"models": [untouched, changing]}
        tenants = [{"name": f"team-{turn}", "api_key_env": "SOAK_TEAM_KEY", "tokens_per_minute": 1000 * turn}]
        args = args | {"tenants": tenants, "max_queued_requests": 500 + turn}
        yield "a tenant, a limit and a new model", args | {"models": [untouched, changing, changing | {"name": "new"}]}
        yield "a bad model", args | {"models": [untouched, changing | {"task": "rerank"}]}
        changing = changing | {"revision": None if changing.get("revision") else "main"}
        yield "a model's revision, and one model less", args | {"models": [untouched, changing]}


def _change_in_turn(server: Server, folder: Path, args: dict[str, Any], end: float, period_s: float) -> set[int]:
    """Returns the pids that the untouched model's replicas had at any time."""
    pids: set[int] = set()
    for change, changed_args in _changes(args):
        next_time = time.monotonic() + period_s
        while time.monotonic() < min(next_time, end):
            pids |= {each["pid"] for each in server.replicas("m")}
            time.sleep(2)
        if time.monotonic() > end:
            break
        config_file(folder, **changed_args)
        server.process.send_signal(signal.SIGHUP)
        print(f"{end - time.monotonic():4.0f} s left: changed {change}", flush=True)
    return pids


async def _soak(server: Server, folder: Path, config: dict[str, Any], args: argparse.Namespace) -> Counter[str]:
    timeout = aiohttp.ClientTimeout(total=300)
    async with aiohttp.ClientSession(server.url, headers=server.headers, timeout=timeout) as session:
        bodies = _repeatable_bodies()
        known = list(zip(bodies, await asyncio.gather(*(_texts(session, body) for body in bodies)), strict=True))
        for body, texts in known:
            if "guided_json" in body:
                jsonschema.validate(json.loads(texts[0]), body["guided_json"])
        end = time.monotonic() + 60 * args.minutes
        killed, pids, tallies = await asyncio.gather(
            asyncio.to_thread(_kill_in_turn, server, end, args.kill_every),
            asyncio.to_thread(_change_in_turn, server, folder, config, end, args.change_every),
            asyncio.gather(*(_client(session, known, end) for _ in range(args.clients))),
        )
    restarted = Counter("BAD: restarted" for pid in pids - killed if not psutil.pid_exists(pid))
    return sum(tallies, restarted)


def main(args: argparse.Namespace, folder: Path) -> None:
    os.environ.update(ENDSTOP_API_KEY="soak", SOAK_TEAM_KEY="team")
    model: dict[str, Any] = {"id": SMALL_MODEL, "kv_cache_tokens": 2048, "threads": 1}
    untouched = model | {"name": "m", "autoscaling": {"min_replicas": 2, "max_replicas": 2}}
    untouched |= {"kv_store": {"dir": str(folder), "max_bytes": 100 << 20}, "prefill": {"min_prompt_tokens": 64}}
    config = {"models": [untouched, model | {"name": "changing"}]}
    with endstop_serve(folder, "--config", config_file(folder, **config)) as server:
        server.await_replicas("m", 2)
        tally = asyncio.run(_soak(server, folder, config, args))
        time.sleep(5)  # for the abandoned streams to end
        server.await_replicas("m", 2)
        num_used = sum(each["kv"]["used"] for each in server.stats()["replicas"] if "kv" in each)
        print(dict(tally), f"resumes: {server.metric('endstop_resumes_total'):.0f}, pages in use: {num_used}")
        print("configs:", dict(Counter(re.findall(r"The new config is (\w+)", server.log.read_text()))))
        print("pages:", {each: server.metric("endstop_kv_store_pages_total", outcome=each) for each in OUTCOMES})
        outcomes = ("handed_over", "busy", "empty", "failed")
        print("prefills:", {each: server.metric("endstop_prefills_total", outcome=each) for each in outcomes})
        if args.log:
            shutil.copy(server.log, args.log)
    raise SystemExit(bool(num_used or any(outcome.startswith("BAD") for outcome in tally)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--minutes", type=float, default=10)
    parser.add_argument("--kill-every", type=float, default=30, help="seconds")
    parser.add_argument("--change-every", type=float, default=60, help="seconds")
    parser.add_argument("--log", type=Path, help="where to keep the server's log")
    parser.add_argument("--clients", type=int, default=8)
    with tempfile.TemporaryDirectory() as path:
        main(parser.parse_args(), Path(path))
