"""Pages that another engine has computed: through a `kv_store`, and from a prefill pool."""

import asyncio
import contextlib
import json
import random
import time
from dataclasses import replace
from pathlib import Path

import jsonschema
import psutil
import pytest
import pytest_asyncio

from endstop.config.model import ModelConfig
from endstop.engines.native.kv import reader
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import ReplicaLostError
from endstop.stages import prefill
from endstop.stages.engine_loader import start_engine
from endstop.stages.served_model import ServedModel
from tests.engines.contract.conftest import ENGINES, PAGE_SIZE, POOL_TOKENS, engine_param, starting
from tests.engines.driving import complete, complete_all, idle_stats, request
from tests.local import new_store
from tests.tiny import reference_greedy

pytestmark = pytest.mark.asyncio(loop_scope="module")

NUM_WHOLE = 3 * PAGE_SIZE  # of a prompt's tokens, those that fill pages


def new_prompt():
    return [random.randrange(3, 300) for _ in range(NUM_WHOLE + 10)]


class Pool:
    """A prefill replica in this process. `fault` stands for what may become of it."""

    def __init__(self, served):
        self.served, self.fault, self.num_asked = served, None, 0

    async def prefill(self, request):
        self.num_asked += 1
        if self.fault == "empty":
            await asyncio.Event().wait()
        async with contextlib.aclosing(self.served.prefill(request)) as messages:
            async for message in messages:
                yield message
                if self.fault == "dies":
                    raise ReplicaLostError
                if self.fault == "freezes":
                    await asyncio.Event().wait()

    async def wake(self):
        while self.fault == "empty":  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest_asyncio.fixture(
    scope="module",
    loop_scope="module",
    params=[engine_param(name) for name in ("native", "vllm-async", "native-cuda", "vllm-async-cuda")],
)
async def pools(request, folder, shared_cache, tmp_path_factory):
    """A decoding replica, its prefill pool, and the folder of their store."""
    store = tmp_path_factory.mktemp("store")
    settings = {"id": str(folder), "device": "cpu", "dtype": "float32", "page_size": PAGE_SIZE} | ENGINES[request.param]
    settings |= {"kv_cache_tokens": POOL_TOKENS, "kv_store": {"dir": str(store), "memory_bytes": 64 << 20}}
    config = ModelConfig(**settings, prefill={"min_prompt_tokens": 64, "max_open_requests": 1})
    with contextlib.ExitStack() as stack:
        patch = stack.enter_context(pytest.MonkeyPatch.context())
        patch.setattr(reader.PageReader, "_computing_s", lambda _: 60)  # this model is faster than any disk
        patch.setattr(reader, "GRACE_S", 60)
        patch.setattr(prefill, "_SILENCE_S", 60)
        engines = []
        for each in (config, config.prefill_pool):
            with starting(request.param) as resources:
                engines.append(await start_engine(each, new_store(shared_cache).client, resources))
            stack.callback(engines[-1].close)
        pool = Pool(ServedModel(config.prefill_pool, engines[1]))
        yield ServedModel(config, engines[0], pool), pool, store


@pytest.fixture
def greedy(model, size):
    return lambda prompt, count: tuple(reference_greedy(model, prompt, count, suppress_tokens=list(range(size, 400))))


async def stored_by(engine, generation, store):
    """Has an engine serve a request by itself, and returns the files that it writes for the prompt."""
    before, deadline = set(store.glob("*/*/" + "?" * 64)), time.monotonic() + 60
    await complete(engine, generation)
    while len(written := set(store.glob("*/*/" + "?" * 64)) - before) < 3 and time.monotonic() < deadline:  # noqa: ASYNC110
        await asyncio.sleep(0.05)
    return written


async def test_another_engines_pages_are_read_from_the_store_also_for_a_resume(pools, greedy):
    decoder, pool, store = pools
    for num_delivered in (0, 5):
        await stored_by(pool.served.engine, request(prompt := new_prompt(), 1), store)
        num_read, expected = decoder.engine.stats().kv_store.get("read", 0), greedy(prompt, 12)
        result = await complete(decoder.engine, request(prompt, 12, expected[:num_delivered]))
        assert (result.token_ids, result.num_cached_tokens) == (expected[num_delivered:], NUM_WHOLE)
        assert decoder.engine.stats().kv_store["read"] == num_read + 3


async def test_damaged_pages_are_computed_again(pools, greedy):
    decoder, pool, store = pools
    for path in await stored_by(pool.served.engine, request(prompt := new_prompt(), 1), store):
        data = path.read_bytes()
        path.write_bytes(data[:100] + bytes(len(data) - 100))
    result = await complete(decoder.engine, request(prompt, 12))
    assert (result.token_ids, result.num_cached_tokens) == (greedy(prompt, 12), 0)
    assert decoder.engine.stats().kv_store["damaged"] > 0


@pytest.mark.parametrize("num_delivered", [0, 40])
async def test_a_long_prompt_is_computed_by_the_pool_and_then_counts_as_cached(
    pools, greedy, monkeypatch, num_delivered
):
    decoder, pool, _ = pools
    real, raw = decoder.engine.generate, []

    async def generate(generation):
        async for chunk in real(generation):
            raw.append(chunk.num_cached_tokens)
            yield chunk

    monkeypatch.setattr(decoder.engine, "generate", generate)
    prompt, num_asked = new_prompt(), pool.num_asked
    expected = greedy(prompt, 50)
    result = await complete(decoder, request(prompt, 50, expected[:num_delivered]))
    assert (result.token_ids, result.num_cached_tokens) == (expected[num_delivered:], 0)
    assert raw[0] >= NUM_WHOLE, "the decoding engine must not have computed them"

    assert (await complete(decoder, request(prompt, 1))).num_cached_tokens == NUM_WHOLE
    await complete(decoder, request(new_prompt()[:63], 1))
    assert pool.num_asked == num_asked + 1, "a cached or a short prompt skips the pool"


async def test_a_replys_choices_ask_the_pool_once(pools, greedy):
    decoder, pool, _ = pools
    prompt, num_asked = new_prompt(), pool.num_asked
    results = await complete_all(decoder, [request(prompt, 4)] * 3)
    assert ([each.token_ids for each in results], pool.num_asked) == ([greedy(prompt, 4)] * 3, num_asked + 1)
    assert [each.num_cached_tokens for each in results] == [0, NUM_WHOLE, NUM_WHOLE]


async def test_a_guide_and_a_seed_give_the_same_reply_through_the_pool(pools, text_of):
    decoder, pool, _ = pools
    schema = {"type": "array", "items": {"type": "integer"}, "minItems": 3}
    guided = replace(
        request(new_prompt(), 30, temperature=1, seed=3), constraint=Constraint.of("schema", schema, "schema")
    )
    num_asked = pool.num_asked
    handed_over = await complete(decoder, guided)
    alone = await complete(decoder.engine, replace(guided, cache_salt="other"))
    assert (handed_over.token_ids, pool.num_asked) == (alone.token_ids, num_asked + 1)
    jsonschema.validate(json.loads(text_of(handed_over)), schema)


@pytest.mark.parametrize("fault", ["dies", "freezes", "empty", "busy"])
async def test_the_decoding_replica_does_the_work_if_the_pool_does_not(pools, greedy, monkeypatch, fault):
    decoder, pool, _ = pools
    monkeypatch.setattr(prefill, "_SILENCE_S", 0.2)
    monkeypatch.setattr(pool, "fault", fault)
    monkeypatch.setattr(pool.served, "_num_open", int(fault == "busy"))
    num_asked = pool.num_asked
    for prompt in (new_prompt(), new_prompt()):
        assert (await complete(decoder, request(prompt, 8))).token_ids == greedy(prompt, 8)
    assert pool.num_asked == num_asked + (1 if fault == "empty" else 2), "an empty pool is not waited for twice"
    assert (await idle_stats(decoder.engine)).kv.used == 0
    pool.fault = None
    await asyncio.sleep(0.1)  # for the call that wakes the pool to end


async def test_no_file_in_shared_memory_would_outlive_a_killed_engine(pools):
    mapped = [each.path for child in psutil.Process().children() for each in child.memory_maps()]
    assert [path for path in mapped if "vllm_offload" in path and Path(path).exists()] == []  # noqa: ASYNC240
