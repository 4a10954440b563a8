"""The prefix hit rate of Endstop's router and of Ray's default one, on prefixes that one replica cannot all hold.

python -m benchmarks.routing
"""

import argparse
import asyncio
import random
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.load import free_text, random_prompts, run_load
from benchmarks.server import SMALL_MODEL, config_file, endstop_serve

_NUM_PREFIXES, _PREFIX_TOKENS, _OWN_TOKENS, _NEW_TOKENS = 8, 512, 8, 4
_RAYS_ROUTER = {"request_router_class": "ray.serve._private.request_router:PowerOfTwoChoicesRequestRouter"}


def measure(overrides: list[Any], args: argparse.Namespace) -> dict[int, tuple[float, float]]:
    """For each concurrency, the share of prompt tokens cached, cold misses included, and requests a second."""
    model = {"id": SMALL_MODEL, "name": "m", "kv_cache_tokens": args.pool, "threads": 1}
    model["autoscaling"] = {"min_replicas": 2, "max_replicas": 2}
    results = {}
    with tempfile.TemporaryDirectory() as path:
        config = config_file(Path(path), overrides, models=[model])
        with endstop_serve(Path(path), "--config", config) as server:
            server.await_replicas("m", 2)
            for concurrency in args.concurrency:
                prefixes, order = random_prompts(_NUM_PREFIXES, _PREFIX_TOKENS), random.Random(concurrency)
                prompts = [order.choice(prefixes) + own for own in random_prompts(args.requests, _OWN_TOKENS)]
                before = server.metric("endstop_prefix_hit_tokens_total")
                bodies = [free_text("m", prompt, _NEW_TOKENS) for prompt in prompts]
                run = asyncio.run(run_load(f"{server.url}/v1", bodies, concurrency))
                hits = server.metric("endstop_prefix_hit_tokens_total") - before
                results[concurrency] = hits / sum(map(len, prompts)), len(prompts) / run.wall_s
    return results


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--pool", type=int, default=2304, help="tokens for each replica: four prefixes and some room")
    parser.add_argument("--requests", type=int, default=120)
    parser.add_argument("--concurrency", type=int, nargs="+", default=[4])
    arguments = parser.parse_args()
    ours = measure([], arguments)
    rays = measure([{"name": "model-m", "request_router_config": _RAYS_ROUTER}], arguments)
    for clients, (hit_rate, speed) in ours.items():
        their_rate, their_speed = rays[clients]
        print(
            f"{clients} clients: hits {hit_rate:.0%} against {their_rate:.0%} ({hit_rate / their_rate:.2f}x), "
            f"requests/s {speed:.2f} against {their_speed:.2f} ({speed / their_speed:.2f}x)"
        )
