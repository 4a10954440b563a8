"""What the graph itself costs: its start-up, its memory, its idle CPU, and its delay of the first token.

python -m benchmarks.serving
"""

import argparse
import asyncio
import os
import statistics
import tempfile
from pathlib import Path

from benchmarks.engine import complete, engine_for
from benchmarks.load import Body, free_text, random_prompts, run_load
from benchmarks.server import SMALL_MODEL, Server, endstop_serve

_PROMPT_TOKENS = 64
_POOL_TOKENS = 16384
_IDLE_S = 20


def _bodies(model: str, count: int) -> list[Body]:
    return [free_text(model, prompt, 2) for prompt in random_prompts(count, _PROMPT_TOKENS)]


async def _first_token(server: Server, model: str) -> None:
    pairs = []
    async with engine_for(model) as engine:
        for body in _bodies(model, 40):
            (through_http,) = (await run_load(f"{server.url}/v1", [body], 1)).timings
            pairs.append((through_http.first_token_s, (await complete(engine, body)).first_token_s))
    graph, alone = (1000 * statistics.median(side) for side in zip(*pairs, strict=True))
    print(f"first token: {graph:.1f} ms through HTTP, {alone:.1f} ms from the engine, {graph - alone:.1f} ms added")


async def _main(model: str) -> None:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        os.environ["NUMBA_CACHE_DIR"] = str(folder / "kernels")  # empty, so that start-up includes compiling them
        with endstop_serve(folder, model, "--set", f"kv_cache_tokens={_POOL_TOKENS}") as server:
            print(f"start-up with nothing cached but the model: {server.startup_s:.1f} s")
            await run_load(f"{server.url}/v1", _bodies(model, _POOL_TOKENS // _PROMPT_TOKENS + 16), 16)
            pss, rss = server.memory_gib("pss"), server.memory_gib("rss")
            print(f"memory with a full pool: {pss:.2f} GiB PSS, {rss:.2f} GiB RSS")
            before = server.cpu_s()
            await asyncio.sleep(_IDLE_S)
            print(f"idle: {(server.cpu_s() - before) / _IDLE_S:.0%} of a core")
            await _first_token(server, model)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=SMALL_MODEL)
    asyncio.run(_main(parser.parse_args().model))
