"""Guided throughput offline, against unguided at equal lengths, and against the same requests online.

python -m benchmarks.offline
"""

import argparse
import asyncio
import json
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import endstop
from benchmarks.load import Body, run_load
from benchmarks.server import SMALL_MODEL, endstop_serve

_NUM_TOKENS = 24
_SCHEMA = {
    "type": "object",
    "properties": {"criteria": {"type": "array", "items": {"type": "string"}}, "response": {"type": "string"}},
    "required": ["criteria", "response"],
}
_FREE: Body = {"temperature": 0, "ignore_eos": True}
_GUIDED = _FREE | {"max_tokens": _NUM_TOKENS, "guided_json": _SCHEMA}


def _prompts(count: int) -> list[str]:
    return [f"Review {random.randrange(10**9)}: list what makes a good film, and then say why." for _ in range(count)]


def _batch(folder: Path, url: str, prompts: list[str], fields: Body) -> int:
    """The whole command, its own start included."""
    lines = ({"custom_id": it, "url": "/v1/completions", "body": fields | {"prompt": it}} for it in prompts)
    (folder / "in").write_text("\n".join(map(json.dumps, lines)))
    (folder / "out").unlink(missing_ok=True)
    command = [sys.executable, "-m", "endstop_cli", "batch", "in", "-o", "out", "--url", url]
    subprocess.run(command, cwd=folder, check=True, capture_output=True)
    rows = map(json.loads, (folder / "out").read_text().splitlines())
    return sum(row["response"]["body"]["usage"]["completion_tokens"] for row in rows)


def _online(url: str, prompts: list[str]) -> int:
    run = asyncio.run(run_load(f"{url}/v1", [_GUIDED | {"prompt": prompt} for prompt in prompts], 16))
    return sum(timing.num_tokens for timing in run.timings)


def _in_process(llm: Any, prompts: list[str], fields: Body) -> int:
    return sum(len(result.token_ids) for result in llm.generate(prompts, raw=True, **fields))


def main(folder: Path, args: argparse.Namespace) -> None:
    with endstop_serve(folder, SMALL_MODEL) as server, endstop.LLM(SMALL_MODEL, folder / "cache") as llm:
        # A document may end before its budget does, and free text is to be no longer than it.
        free = _FREE | {"max_tokens": round(_in_process(llm, _prompts(16), _GUIDED) / 16)}
        ways: dict[str, Callable[[list[str]], int]] = {
            "online at 16, guided": lambda prompts: _online(server.url, prompts),
            "batch, guided": lambda prompts: _batch(folder, server.url, prompts, _GUIDED),
            "batch, unguided": lambda prompts: _batch(folder, server.url, prompts, free),
            "LLM, guided": lambda prompts: _in_process(llm, prompts, _GUIDED),
            "LLM, unguided": lambda prompts: _in_process(llm, prompts, free),
        }
        rates: dict[str, list[float]] = {name: [] for name in ways}
        for way in ways.values():
            way(_prompts(2))
        for _ in range(args.rounds):
            for name, way in ways.items():
                start, count = time.perf_counter(), way(_prompts(args.prompts))
                rates[name].append(count / (time.perf_counter() - start))
                print(f"{name}: {count} tokens, {rates[name][-1]:.0f} a second", flush=True)
        for kind in ("batch", "LLM"):
            for other in (f"{kind}, unguided", "online at 16, guided"):
                ratios = (ours / theirs for ours, theirs in zip(rates[f"{kind}, guided"], rates[other], strict=True))
                print(f"{kind}, guided, against {other}: {statistics.median(ratios):.2f}x")
        print("grammars in LLM:", llm.stats()["registry"]["grammar"])
        print("grammars in the server, which came second:", server.stats()["registry"]["grammar"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--prompts", type=int, default=200)
    parser.add_argument("--rounds", type=int, default=3)
    with tempfile.TemporaryDirectory() as path:
        main(Path(path), parser.parse_args())
