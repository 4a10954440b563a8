import asyncio
import random
import subprocess
import sys

import pytest

from endstop.engines.native.runners.fused import FusedRunner
from endstop.errors import ReplicaLostError, RequestError
from tests.engines.driving import complete, complete_all, idle_stats, open_engine, request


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


async def test_a_resumed_request_goes_on_as_it_would_have(engine):
    sampling = {"temperature": 1.0, "seed": 3, "presence_penalty": 1.0, "min_tokens": 25, "logprobs": 1}
    sampling |= {"stop_token_ids": frozenset({9}), "logit_bias": {9: 100}}
    whole = await complete(engine, request([5, 6, 7], 30, **sampling))
    assert (len(whole.token_ids), whole.finish_reason) == (26, "stop")
    for cut in (1, 11, 25, 26):
        rest = await complete(engine, request([5, 6, 7], 30, whole.token_ids[:cut], **sampling))
        assert (rest.token_ids, rest.finish_reason) == (whole.token_ids[cut:], "stop")


async def test_prompt_logprobs_are_whole_though_the_prompt_is_cached(engine):
    prompt = list(range(50))
    first, second = [await complete(engine, request(prompt, 0, prompt_logprobs=2)) for _ in range(2)]
    assert [entry.token_id for entry in second.prompt_logprobs] == prompt[1:]
    assert (second.prompt_logprobs, second.token_ids) == (first.prompt_logprobs, ())
    assert (await complete(engine, request(prompt, 1))).num_cached_tokens == 48


async def test_ids_past_the_vocabulary_are_never_sampled_or_reported(engine):
    results = await complete_all(
        engine, [request([1], 100, temperature=2.0, seed=seed, logprobs=20) for seed in range(4)]
    )
    seen = {token_id for result in results for entry in result.logprobs for token_id, _ in entry.top}
    assert 300 < max(seen.union(*(result.token_ids for result in results))) < 330


async def test_closing_a_stream_frees_its_pages(tiny_folder):
    with open_engine(tiny_folder, max_num_seqs=1) as engine:
        streams = [engine.generate(request([1, 2, 3], 250)) for _ in range(40)]
        firsts = [asyncio.ensure_future(anext(stream)) for stream in streams]
        await firsts[0]
        for first in firsts[1:]:
            first.cancel()
        await asyncio.wait(firsts)
        for stream in streams:
            await stream.aclose()
        stats = await idle_stats(engine)
    assert stats.kv.used == 0
    assert stats.generated_tokens < 39 * 250


@pytest.mark.parametrize(
    ("bad", "param"),
    [(request([1] * 65, 1), "prompt"), (request([1], 64), "max_tokens"), (request([330], 1), "prompt")],
)
async def test_what_cannot_run_is_refused_at_once(bad, param, tiny_folder):
    with open_engine(tiny_folder, kv_cache_tokens=64) as engine:
        with pytest.raises(RequestError) as refusal:
            await complete(engine, bad)
        assert refusal.value.param == param
        assert len((await complete(engine, request([1], 63))).token_ids) == 63


async def test_one_sequences_fault_spares_the_others(engine):
    doomed = request([1], 5, min_tokens=5, stop_token_ids=frozenset(range(330)))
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
    modules = "endstop.engines.native.loader, endstop.engines.native.runners.fused"
    code = f"import sys; sys.modules.update(dict.fromkeys({absent})); import {modules}"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
