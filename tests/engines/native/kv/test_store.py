"""The native engine's `kv_store`. The judge is the same engine with no store, or transformers."""

import asyncio
import random
import shutil
import threading
import time
from dataclasses import replace

import pytest
import torch

from endstop.engines.interface import KVStoreOptions
from endstop.engines.native import loader
from endstop.engines.native.kv import reader
from endstop.engines.native.kv.allocator import KVLayout, LayerShape, PageAllocator
from endstop.engines.native.kv.copier import PageCopier
from endstop.engines.page_folder import PageFolder
from tests.adapters import save_adapter
from tests.engines.driving import complete, complete_all, idle_stats, open_engine, request
from tests.local import serving
from tests.pictures import chat_body, disc
from tests.tiny import reference_greedy, save_checkpoint, tiny_model
from tests.tiny_vision import save_llava_checkpoint

MODEL = tiny_model("llama")
PROMPT = [random.Random(index).randrange(3, 300) for index in range(100)]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("stored"), MODEL)


@pytest.fixture
def slow_model(monkeypatch):
    """A tiny model computes a page sooner than any disk could bring it."""
    monkeypatch.setattr(reader.PageReader, "_computing_s", lambda _: 60)
    monkeypatch.setattr(reader, "GRACE_S", 60)


@pytest.fixture
def stored(folder, tmp_path):
    def stored(max_bytes=1 << 30, memory_bytes=0, **options):
        return open_engine(folder, kv_store=KVStoreOptions(tmp_path, max_bytes, memory_bytes, "test"), **options)

    return stored


def pages_in(parent):
    return sorted(parent.glob("endstop-kv/*/*"))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_page_is_copied_whole_and_alone_whatever_the_layers_shapes(device):
    layout = KVLayout((LayerShape(2, 8, 8), LayerShape(1, 8, 4), LayerShape(3, 16, 16)), torch.bfloat16)
    pool = PageAllocator(layout, 5, 4, torch.device(device))
    before = [part.clone() for part in (pool.storage.normal_(), *pool.keys, *pool.values)][1:]
    copier = PageCopier(pool)
    copier.to_host(1, buffer := copier.new_buffer(), copier.fence())
    copier.to_pool(3, buffer, copier.fence())
    for old, new in zip(before, (*pool.keys, *pool.values), strict=True):
        old[:, 12:16] = old[:, 4:8]
        assert torch.equal(old, new)


@pytest.mark.parametrize("fused", [True, False])
async def test_after_a_restart_a_prompt_and_its_reply_are_read_and_not_computed(stored, slow_model, fused):
    expected = reference_greedy(MODEL, PROMPT, 60)
    with stored(fused=fused) as engine:
        assert (await complete(engine, request(PROMPT, 40))).num_cached_tokens == 0
    with stored(fused=fused) as engine:
        resumed = await complete(engine, request(PROMPT, 60, expected[:40]))
        assert (list(resumed.token_ids), resumed.num_cached_tokens) == (expected[40:], 100)
        assert engine.stats().kv_store["read"] == 139 // 16


async def test_one_computation_mends_all_of_a_prompts_damaged_files(stored, slow_model, tmp_path):
    counts = []
    for turn in range(3):
        with stored(page_size=4) as engine:
            counts.append((await complete(engine, request(PROMPT, 1))).num_cached_tokens)
        for path in pages_in(tmp_path) if turn == 0 else ():
            path.write_bytes(bytes(path.stat().st_size))
    assert counts == [0, 0, 96]


async def test_a_prompts_logprobs_are_computed_though_its_pages_are_stored(stored, slow_model):
    results = []
    for _ in range(2):
        with stored() as engine:
            results.append(await complete(engine, request(PROMPT, 1, prompt_logprobs=0)))
    assert (len(results[0].prompt_logprobs), results[0]) == (99, results[1])


async def test_evicted_pages_come_back_from_host_memory_with_no_disk(stored, slow_model, tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "_HOST_TIER_DEVICES", ("cpu",))
    (tmp_path / "endstop-kv").touch()
    with stored(memory_bytes=1 << 22, kv_cache_tokens=128) as engine:
        for prompt in (PROMPT, PROMPT[::-1]):
            await complete(engine, request(prompt, 4))
            await asyncio.sleep(0.5)
        again = await complete(engine, request(PROMPT, 4))
    assert (list(again.token_ids), again.num_cached_tokens) == (reference_greedy(MODEL, PROMPT, 4), 96)


@pytest.mark.parametrize("method", ["has", "read", "write"])
async def test_a_disk_that_hangs_holds_up_no_request_and_its_late_pages_harm_none(stored, monkeypatch, method):
    with stored() as engine:
        await complete(engine, request(PROMPT, 1))
    real, wakes = getattr(PageFolder, method), threading.Event()
    monkeypatch.setattr(PageFolder, method, lambda *args: wakes.wait() and real(*args))
    with stored(kv_cache_tokens=128) as engine:
        for prompt in (PROMPT, PROMPT[::-1]):
            assert list((await complete(engine, request(prompt, 9))).token_ids) == reference_greedy(MODEL, prompt, 9)
        wakes.set()
        await asyncio.sleep(0.2)
        assert list((await complete(engine, request(prompt, 9))).token_ids) == reference_greedy(MODEL, prompt, 9)
        assert (await idle_stats(engine)).kv.used == 0


async def test_a_disk_that_is_slower_than_computing_is_left_alone(stored, monkeypatch):
    prompts = [[first, *PROMPT, *PROMPT] for first in (5, 6)]
    with stored() as engine:
        await complete_all(engine, [request(prompt, 1) for prompt in prompts])
    real = PageFolder.read
    monkeypatch.setattr(PageFolder, "read", lambda *args: time.sleep(0.2) or real(*args))
    with stored() as engine:
        first, second = [await complete(engine, request(prompt, 1)) for prompt in prompts]
    assert (first.num_cached_tokens < 192, second.num_cached_tokens) == (True, 0)


@pytest.mark.parametrize("seed", range(8))
async def test_evictions_aborts_restarts_and_damage_change_no_token_and_leak_no_page(
    folder, stored, slow_model, tmp_path, monkeypatch, seed
):
    draw = random.Random(seed)
    stems = [[draw.randrange(3, 300) for _ in range(90)] for _ in range(5)]
    rounds = [
        [
            replace(
                request(draw.choice(stems)[: draw.randrange(1, 90)], draw.randrange(1, 40), temperature=1, seed=index),
                cache_salt=draw.choice([None, None, "salt"]),
            )
            for index in range(12)
        ]
        for _ in range(4)
    ]
    options = {"kv_cache_tokens": 160, "page_size": draw.choice([4, 16]), "max_num_batched_tokens": 48}
    with open_engine(folder, **options) as engine:
        expected = [[each.token_ids for each in await complete_all(engine, requests)] for requests in rounds]

    real = PageFolder.read
    monkeypatch.setattr(PageFolder, "read", lambda *args: time.sleep(random.random() / 500) or real(*args))
    monkeypatch.setattr(loader, "_HOST_TIER_DEVICES", ("cpu",))
    num_read = 0
    for requests, token_ids in zip(rounds, expected, strict=True):
        with stored(draw.choice([400_000, 1 << 30]), draw.choice([0, 100_000]), **options) as engine:
            abandoned = [asyncio.create_task(complete(engine, each)) for each in draw.sample(requests, 4)]
            for task in abandoned:
                asyncio.get_running_loop().call_later(draw.random() / 30, task.cancel)
            assert [each.token_ids for each in await complete_all(engine, requests)] == token_ids
            await asyncio.wait(abandoned)
            stats = await idle_stats(engine)
            assert (stats.kv.used, stats.kv.free + stats.kv.cached) == (0, stats.kv.total)
            num_read += stats.kv_store["read"]
        paths = pages_in(tmp_path)
        for path in draw.sample(paths, len(paths) // 6):
            data = path.read_bytes()
            half_written = data[: len(data) // 2].ljust(len(data), b"\0")
            path.write_bytes(draw.choice([data[:-9], half_written, draw.choice(paths).read_bytes()]))
    assert num_read > 0


async def test_no_page_is_read_under_other_weights_settings_adapters_or_salts(
    folder, slow_model, tmp_path, shared_cache
):
    async def cached(model_folder=folder, bodies=({},), **settings):
        store = {"dir": str(tmp_path)}
        async with serving(model_folder, shared_cache, kv_store=store, **settings) as local:
            replies = [await local.post("completions", prompt=PROMPT, max_tokens=1, **body) for body in bodies]
        return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]

    save_adapter(tmp_path / "lora", MODEL)
    adapters = [{"name": "lora", "id": str(tmp_path / "lora")}]
    bodies = [{}, {"cache_salt": "a"}, {"model": "lora"}]
    assert await cached() == [0]
    assert await cached(bodies=bodies, adapters=adapters) == [96, 0, 0]
    assert await cached(shutil.copytree(folder, tmp_path / "copy"), bodies, adapters=adapters, threads=2) == [96] * 3
    for settings in ({"dtype": "bfloat16"}, {"kv_dtype": "float16"}, {"engine_args": {"fused": False}}):
        assert await cached(**settings) == [0]
    retrained = tiny_model("llama")
    retrained.model.layers[0].self_attn.k_proj.weight.data[0, 0] += 1
    assert await cached(save_checkpoint(tmp_path / "copy", retrained)) == [0]
    assert await cached(save_checkpoint(tmp_path / "rope", tiny_model("llama", rope_theta=500.0))) == [0]


async def test_pages_of_one_image_are_not_read_for_another(slow_model, tmp_path, shared_cache):
    save_llava_checkpoint(tmp_path / "llava")
    results = []
    for colour in ("red", "blue", "red"):
        async with serving(tmp_path / "llava", shared_cache, kv_store={"dir": str(tmp_path)}) as local:
            body = chat_body([disc(colour), "one two " * 20], logprobs=True)
            results.append(await local.post("chat/completions", **body))
    assert [each["usage"]["prompt_tokens_details"]["cached_tokens"] > 16 for each in results] == [False, False, True]
    assert results[0]["choices"] == results[2]["choices"] != results[1]["choices"]
