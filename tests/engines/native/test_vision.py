"""Tiny vision-language models: tiles, several images, chunked prefill and a cramped pool, beside transformers."""

import asyncio

import pytest

from tests.local import serving
from tests.pictures import chat_body, disc
from tests.real import VisionReference
from tests.tiny_vision import save_granite_llava_checkpoint, save_idefics_checkpoint, save_llava_checkpoint


@pytest.mark.parametrize("path", ["fused", "general"])
@pytest.mark.parametrize("save", [save_idefics_checkpoint, save_llava_checkpoint, save_granite_llava_checkpoint])
async def test_greedy_tokens_are_transformers(save, path, tmp_path):
    save(tmp_path)
    red, blue, tall = disc("red"), disc("blue"), disc("red").rotate(90, expand=True)
    prompts = [["one", red, "two"], ["one", blue, "two"], [red, blue], [blue, red], [tall, "three"], ["hello"]]
    options = {"kv_cache_tokens": 240, "page_size": 4, "engine_args": {"fused": path == "fused"}}
    options["engine_args"]["max_num_batched_tokens"] = 7
    async with serving(tmp_path, tmp_path / "cache", **options) as model:
        bodies = [chat_body(parts, 40, ignore_eos=True) for parts in prompts]
        replies = await asyncio.gather(*(model.post("chat/completions", **body) for body in bodies * 2))
        assert model.engine.stats().path == path
    reference = VisionReference(tmp_path, {})
    expected = [reference.greedy(parts, 40) for parts in prompts]
    assert [reply["choices"][0]["token_ids"] for reply in replies] == expected * 2
    assert expected[0] != expected[1] != expected[2] != expected[3]  # so a cache that mixed images up would show
