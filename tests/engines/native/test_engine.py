import asyncio
import random
import subprocess
import sys

import pytest

from endstop.engines.native.runners.fused.runner import FusedRunner
from endstop.protocol.errors import ReplicaLostError
from tests.engines.driving import complete, complete_all, open_engine, request


@pytest.fixture
def engine(tiny_folder):
    with open_engine(tiny_folder) as engine:
        yield engine


@pytest.mark.parametrize("page_size", [1, 16])
@pytest.mark.parametrize("prefix_cache", [True, False])
async def test_preempted_sequences_match_their_solo_run(prefix_cache, page_size, tiny_folder):
    rng = random.Random(0)
    stem = rng.choices(range(330), k=20)
    sampling = {"temperature": 1.0, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    requests = [request(stem + rng.choices(range(330), k=seed), 60, seed=seed, **sampling) for seed in range(6)]
    options = {"prefix_cache": prefix_cache, "page_size": page_size, "max_num_batched_tokens": 13}
    with open_engine(tiny_folder, kv_cache_tokens=128, **options) as engine:
        solo = [await complete(engine, each) for each in requests]
        assert engine.stats().preemptions == 0
        together = await complete_all(engine, requests)
        stats = engine.stats()
    assert [each.token_ids for each in together] == [each.token_ids for each in solo]
    assert stats.preemptions > 0
    assert (stats.kv.used, stats.kv.free + stats.kv.cached) == (0, stats.kv.total)


async def test_one_sequences_fault_spares_the_others(engine):
    doomed = request([1], 5, logit_bias={5: float("nan")})
    results = await asyncio.gather(complete(engine, doomed), complete(engine, request([1], 5)), return_exceptions=True)
    assert results[0].status == 500
    assert len(results[1].token_ids) == 5
    assert engine.stats().kv.used == 0


async def test_a_failed_step_ends_every_stream_and_the_health_check(engine, monkeypatch):
    monkeypatch.setattr(FusedRunner, "run", lambda *args: 1 / 0)
    for _ in range(2):
        with pytest.raises(ReplicaLostError, match="ZeroDivisionError"):
            await complete(engine, request([1], 5))
    with pytest.raises(ReplicaLostError):
        engine.check_health()


def test_the_engine_needs_none_of_the_servers_libraries():
    absent = [
        "ray",
        "fastapi",
        "msgpack",
        "cachetools",
        "llguidance",
        "outlines_core",
        "jsonschema",
        "pydantic",
        "psutil",
        "jsonschema_rs",
    ]
    modules = "endstop.engines.native.loader, endstop.engines.native.runners.fused.loading"
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
