"""How fairly the graph serves tenants, and how closely it holds one to its limit through two ingress replicas.

python -m benchmarks.tenants [--set KEY=VALUE]...
"""

import argparse
import asyncio
import contextlib
import os
import random
import statistics
import tempfile
import time
from collections.abc import AsyncIterator
from pathlib import Path

import aiohttp

from benchmarks.load import free_text, random_prompts
from benchmarks.server import SMALL_MODEL, Server, config_file, endstop_serve

_BATCH = 16
_PROMPT_TOKENS, _MEAN_NEW_TOKENS, _LONE_TOKENS = 16, 48, 32
_TOKENS_PER_MINUTE = 1200
_TENANTS: dict[str, dict[str, object]] = {
    "heavy": {"weight": 3},
    "light": {},
    "limited": {"tokens_per_minute": _TOKENS_PER_MINUTE},
}
_ROOT = "root"
_SETTLING_S = 5
_MOST_IDLE_WAITS = 30


class Clients:
    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self._server, self._session = server, session

    async def ask(self, tenant: str, num_tokens: int, num_prompts: int = 1) -> int:
        """Returns the tokens that the request took, or 0 if it got a 429. Each tenant's key is its name."""
        prompts = random_prompts(num_prompts, _PROMPT_TOKENS)
        body = free_text(SMALL_MODEL, [], num_tokens) | {"prompt": prompts, "temperature": 0.8}
        url, headers = f"{self._server.url}/v1/completions", {"Authorization": f"Bearer {tenant}"}
        async with self._session.post(url, json=body, headers=headers) as response:
            if response.status == 429:
                await asyncio.sleep(0.1)
                return 0
            response.raise_for_status()
            return int((await response.json())["usage"]["total_tokens"])

    @contextlib.asynccontextmanager
    async def loading(self, tenant: str, num_clients: int, num_prompts: int = 1) -> AsyncIterator[None]:
        """Keeps so many requests open during the block."""

        async def keep_asking() -> None:
            while True:
                await self.ask(tenant, random.randint(_MEAN_NEW_TOKENS // 2, _MEAN_NEW_TOKENS * 3 // 2), num_prompts)

        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(keep_asking()) for _ in range(num_clients)]
            await asyncio.sleep(_SETTLING_S)
            yield
            for task in tasks:
                task.cancel()

    async def wait_until_idle(self) -> None:
        """Cancelling a flood takes the graph a while, which must not count against the next load."""
        for _ in range(_MOST_IDLE_WAITS):
            await asyncio.sleep(1)
            replica = await asyncio.to_thread(self._server.replica, SMALL_MODEL)
            if not replica["running"] + replica["waiting"]:
                return
        raise RuntimeError("The model is still busy with requests that were cancelled.")

    async def lone_s(self, tenant: str) -> float:
        times = []
        for _ in range(5):
            start = time.perf_counter()
            await self.ask(tenant, _LONE_TOKENS)
            times.append(time.perf_counter() - start)
        return statistics.median(times)

    async def output_rates(self, seconds: float) -> dict[str, float]:
        """Returns each tenant's output tokens a second, by /stats."""
        before, start = (await asyncio.to_thread(self._server.stats))["tenants"], time.perf_counter()
        await asyncio.sleep(seconds)
        after, seconds = (await asyncio.to_thread(self._server.stats))["tenants"], time.perf_counter() - start
        return {
            name: (counts["output_tokens"] - before.get(name, {}).get("output_tokens", 0)) / seconds
            for name, counts in after.items()
        }


async def one_round(clients: Clients, seconds: float) -> dict[str, float]:
    async with clients.loading("heavy", _BATCH):
        beside_batch = await clients.lone_s("light")
    async with clients.loading("heavy", 10 * _BATCH):
        beside_flood = await clients.lone_s("light")
    await clients.wait_until_idle()
    async with clients.loading(_ROOT, 1, num_prompts=256):
        beside_prompts = await clients.lone_s(_ROOT)
    await clients.wait_until_idle()
    async with clients.loading("heavy", 6 * _BATCH):
        alone = await clients.output_rates(seconds)
    await clients.wait_until_idle()
    async with clients.loading("heavy", 3 * _BATCH), clients.loading("light", 3 * _BATCH):
        shared = await clients.output_rates(seconds)
    await clients.wait_until_idle()
    return {
        "a lone request beside one batch, in seconds": beside_batch,
        "beside another tenant's ten batches, over that": beside_flood / beside_batch,
        "beside its own tenant's request of 256 prompts, over that": beside_prompts / beside_batch,
        "weight 3 over weight 1, in tokens": shared["heavy"] / shared["light"],
        "one tenant alone, in tokens a second": alone["heavy"],
        "the two tenants' tokens over one's alone": sum(shared.values()) / alone["heavy"],
    }


async def limited_share(clients: Clients, seconds: float) -> float:
    """Returns what a tenant that asks for too much gets, over a full bucket and what flows into it meanwhile."""
    totals = [0]

    async def keep_asking(end: float) -> None:
        while time.perf_counter() < end:
            num_tokens = await clients.ask("limited", 8)
            totals[0] += num_tokens

    start = time.perf_counter()
    await asyncio.gather(*(keep_asking(start + seconds) for _ in range(8)))
    return totals[0] / (_TOKENS_PER_MINUTE * (1 + (time.perf_counter() - start) / 60))


async def measure(server: Server, args: argparse.Namespace) -> None:
    connector, timeout = aiohttp.TCPConnector(limit=0, force_close=True), aiohttp.ClientTimeout(total=600)
    async with aiohttp.ClientSession(connector=connector, timeout=timeout) as session:
        clients = Clients(server, session)
        rounds = [await one_round(clients, args.seconds) for _ in range(args.rounds)]
        for name in rounds[0]:
            values = [each[name] for each in rounds]
            print(f"{name}: {statistics.median(values):.2f} ({min(values):.2f} to {max(values):.2f})", flush=True)
        print(f"a limited tenant's tokens over its allowance: {await limited_share(clients, args.seconds):.3f}")


def main(args: argparse.Namespace) -> None:
    os.environ.update({f"{name.upper()}_KEY": name for name in _TENANTS}, ENDSTOP_API_KEY=_ROOT)
    tenants = [{"name": name, "api_key_env": f"{name.upper()}_KEY", **each} for name, each in _TENANTS.items()]
    settings = [f"engine_args.max_num_seqs={_BATCH}", "kv_cache_tokens=8192", *args.set]
    with tempfile.TemporaryDirectory() as scratch:
        config = config_file(Path(scratch), tenants=tenants, autoscaling={"ingress": {"min_replicas": 2}})
        with endstop_serve(
            Path(scratch), SMALL_MODEL, "--config", config, *(f"--set={it}" for it in settings)
        ) as server:
            server.await_replicas("ingress", 2)
            asyncio.run(measure(server, args))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for endstop serve")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=20, help="over which tokens are counted")
    main(parser.parse_args())
