"""What ten times the input costs, and how soon input past each documented limit is refused.

python -m benchmarks.limits
"""

import json
import random
import statistics
import string
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import httpx

from benchmarks.load import Body, random_prompts
from benchmarks.server import SMALL_MODEL, config_file, endstop_serve

_EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
_ONE: Body = {"prompt": "Hello", "max_tokens": 1}
_MESSAGE = {"role": "user", "content": "a"}


def _words(count: int) -> list[str]:
    return ["".join(random.choices(string.ascii_lowercase, k=8)) for _ in range(count)]


def _record(count: int) -> Any:
    return {"type": "object", "properties": {name: {"type": "string"} for name in _words(count)}}


_SCALED: dict[str, tuple[str, int, Callable[[int], Body]]] = {  # the route, the usual size, and a new body of a size
    "prompt tokens": ("completions", 100, lambda size: _ONE | {"prompt": random_prompts(1, size)[0]}),
    "schema properties": ("completions", 20, lambda size: _ONE | {"max_tokens": 4, "guided_json": _record(size)}),
    "stop strings": (
        "completions",
        25,
        lambda size: _ONE | {"max_tokens": 16, "ignore_eos": True, "stop": _words(size)},
    ),
    "prompts in a batch": ("completions", 8, lambda size: _ONE | {"prompt": random_prompts(size, 8)}),
    "texts to embed": ("embeddings", 32, lambda size: {"input": _words(size)}),
}
_TOO_MUCH: dict[str, tuple[str, Body]] = {
    "body of 9 MiB": ("completions", _ONE | {"prompt": "a" * (9 << 20)}),
    "prompt of 10 contexts": ("completions", _ONE | {"prompt": "word " * 81920}),
    "prompt of 650 kB of noise": ("completions", _ONE | {"prompt": " ".join(_words(72000))}),
    "prompt of 7 MiB": ("completions", _ONE | {"prompt": "word " * 1_400_000}),
    "1,000,000 token ids": ("completions", _ONE | {"prompt": [1000] * 1_000_000}),
    "the last of 200 long prompts": ("completions", _ONE | {"prompt": ["word " * 8000] * 199 + ["word " * 9000]}),
    "2,560 prompts": ("completions", _ONE | {"prompt": ["a"] * 2560}),
    "2,560 stop strings": ("completions", _ONE | {"stop": _words(2560)}),
    "stop string of 10,240": ("completions", _ONE | {"stop": "a" * 10240}),
    "logit_bias for 256 choices": ("completions", _ONE | {"n": 256, "logit_bias": dict.fromkeys(range(40000), 1)}),
    "16,384 messages, past the context": ("chat/completions", {"messages": [_MESSAGE] * 16384}),
    "163,840 messages": ("chat/completions", {"messages": [_MESSAGE] * 163840}),
    "20,480 texts": ("embeddings", {"input": _words(20480)}),
    "the last of 2,048 long texts": (
        "embeddings",
        {"input": [" ".join(_words(40)) for _ in range(2047)] + ["a " * 999]},
    ),
}


def _timed(client: httpx.Client, route: str, body: Body) -> tuple[float, int]:
    content, start = json.dumps(body), time.perf_counter()
    status = client.post(f"/v1/{route}", content=content).status_code
    return time.perf_counter() - start, status


def main(client: httpx.Client) -> None:
    for name, (route, usual, make) in _SCALED.items():
        runs = [[_timed(client, route, make(size)) for size in (usual, 10 * usual)] for _ in range(5)]
        assert {status for pair in runs for _, status in pair} == {200}
        small, large = (statistics.median(seconds for seconds, _ in column) for column in zip(*runs, strict=True))
        print(f"{usual} and {10 * usual} {name}: {1000 * small:.0f} and {1000 * large:.0f} ms ({large / small:.1f}x)")
    for name, (route, body) in _TOO_MUCH.items():
        seconds, status = _timed(client, route, body)
        print(f"{name}: {status} in {1000 * seconds:.0f} ms")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as path:
        config = config_file(Path(path), models=[{"id": SMALL_MODEL}, {"id": _EMBEDDER}])
        with endstop_serve(Path(path), "--config", config) as server:
            main(httpx.Client(base_url=server.url, timeout=120, trust_env=False))
