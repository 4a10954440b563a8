"""`endstop serve --in-process` beside the graph and the bare engine: start-up, memory and tokens a second.

python -m benchmarks.in_process
"""

import argparse
import asyncio
import statistics
import tempfile
from functools import partial
from pathlib import Path

from benchmarks.engine import complete, engine_for
from benchmarks.load import Body, free_text, random_prompts, run_clients, run_load
from benchmarks.server import SMALL_MODEL, endstop_serve

_TOKENS = 64  # in each prompt, and in each reply
_POOL_TOKENS = 4096
_REQUESTS = {1: 3, 16: 16}  # in a round, by the number of clients
_MODES = {"graph": [], "in process": ["--in-process"]}
# Without it, a round's rate would depend on how repetitive its replies happen to be.
_NO_LOOKUP = ["--set", "engine_args.prompt_lookup=false"]


def _bodies(model: str, count: int, num_tokens: int = _TOKENS) -> list[Body]:
    return [free_text(model, prompt, num_tokens) for prompt in random_prompts(count, _TOKENS)]


async def _start_and_fill(folder: Path, model: str, mode: str) -> tuple[float, float]:
    """Returns the seconds until a server is healthy, and its GiB of PSS once its KV pool is full."""
    with endstop_serve(folder, model, *_MODES[mode], "--set", f"kv_cache_tokens={_POOL_TOKENS}") as server:
        await run_load(f"{server.url}/v1", _bodies(model, _POOL_TOKENS // _TOKENS + 16, 2), 16)
        return server.startup_s, server.memory_gib("pss")


async def _compare_footprints(folder: Path, model: str) -> None:
    for registry in ("empty", "filled"):
        figures = {mode: await _start_and_fill(folder / mode, model, mode) for mode in _MODES}
        (graph_s, graph_gib), (own_s, own_gib) = figures.values()
        print(f"start-up, registry {registry}: {own_s:.1f} s against {graph_s:.1f} s, {own_s / graph_s:.2f}x")
        print(f"PSS, registry {registry}: {own_gib:.2f} GiB against {graph_gib:.2f} GiB, {own_gib / graph_gib:.2f}x")


async def _compare_rates(folder: Path, model: str, rounds: int) -> None:
    arguments = [model, "--in-process", "--set", f"kv_cache_tokens={_POOL_TOKENS}", *_NO_LOOKUP]
    async with engine_for(model, kv_cache_tokens=_POOL_TOKENS, engine_args={"prompt_lookup": False}) as engine:
        with endstop_serve(folder, *arguments) as server:
            for clients, count in _REQUESTS.items():
                pairs = []
                for _ in range(1 + rounds):
                    served = await run_load(f"{server.url}/v1", _bodies(model, count), clients)
                    bare = await run_clients(partial(complete, engine), _bodies(model, count), clients)
                    pairs.append((served.tokens_per_s, bare.tokens_per_s))
                del pairs[0]  # the warm-up
                ratios = [served_rate / bare_rate for served_rate, bare_rate in pairs]
                served_rate, bare_rate = map(statistics.median, zip(*pairs, strict=True))
                print(
                    f"{clients} at once: {served_rate:.0f} tokens/s against the engine's {bare_rate:.0f}, "
                    f"{statistics.median(ratios):.2f}x ({min(ratios):.2f} to {max(ratios):.2f})"
                )


async def _main(model: str, rounds: int) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        await _compare_rates(folder, model, rounds)  # first, so that both start-ups find the kernels compiled
        for mode in _MODES:
            (folder / mode).mkdir()
        await _compare_footprints(folder, model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--rounds", type=int, default=7)
    args = parser.parse_args()
    asyncio.run(_main(args.model, args.rounds))
