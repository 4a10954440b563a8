"""LoRA adapters through the routes, on both native paths and on vLLM, beside PEFT's merged models."""

import asyncio
import json
import random
from dataclasses import replace

import numpy as np
import pytest
import torch

from endstop import metrics
from endstop.api.completions.request import CompletionRequest
from endstop.config.server import IngressConfig
from endstop.protocol.errors import ConfigError
from tests.adapters import save_adapter
from tests.engines.driving import VLLM_ARGS
from tests.local import client_for, serving
from tests.tiny import reference_greedy, reference_logits, save_checkpoint, tiny_model

ADAPTERS = {
    "wide": {"r": 16, "use_rslora": True},
    "narrow": {"r": 3, "target_modules": ["q_proj", "v_proj"]},
    "late": {"layers_to_transform": [1], "target_modules": ["down_proj", "up_proj"]},
}
ENGINES = [
    pytest.param({}, id="fused"),
    pytest.param({"engine_args": {"fused": False}}, id="general"),
    pytest.param({"device": "cuda"}, id="cuda", marks=pytest.mark.gpu),
    pytest.param(
        {"engine": "vllm", "dtype": "float32", "engine_args": VLLM_ARGS | {"max_loras": 2}},
        id="vllm",
        marks=pytest.mark.vllm,
    ),
]
PROMPT = list(range(5, 75))


def save_all(folder, model, adapters):
    """Returns the merged models by name, and the settings that serve them."""
    save_checkpoint(folder / "base", model)
    merged = {name: save_adapter(folder / name, model, len(name), **each) for name, each in adapters.items()}
    entries = [{"name": name, "id": str(folder / name)} for name in adapters]
    return merged | {"model": model}, {"adapters": entries, "kv_cache_tokens": 1024, "page_size": 32}


async def check_one_batch(local, merged):
    """Sends two prompts to every adapter and to the base at once."""

    async def check(name, prompt):
        body = {"prompt": prompt, "max_tokens": 12, "temperature": 0, "ignore_eos": True, "logprobs": 0}
        reply = await local.post("completions", model=name, return_token_ids=True, **body)
        (choice,), expected = reply["choices"], reference_greedy(merged[name], prompt, 12)
        logprobs = reference_logits(merged[name], prompt + expected)[len(prompt) - 1 : -1, :size].log_softmax(-1)
        assert (reply["model"], choice["token_ids"]) == (name, expected)
        np.testing.assert_allclose(choice["logprobs"]["token_logprobs"], logprobs[range(12), expected], atol=1e-3)

    rng, size = random.Random(0), local.vocabulary.size
    prompts = [rng.choices(range(3, size), k=length) for length in (3, 41)]
    assert len({str(reference_greedy(model, prompts[1], 12)) for model in merged.values()}) == len(merged)
    await asyncio.gather(*(check(name, prompt) for prompt in prompts for name in merged))


async def check_that_none_starves(local):
    """On vLLM, the two busy adapters fill the batch's places for adapters."""

    async def keep_asking(name, count):
        while not lone.done():
            await local.post("completions", model=name, prompt=[5], max_tokens=count, ignore_eos=True)

    async def ask_later():
        await asyncio.sleep(0.2)
        return await local.post("completions", model="late", prompt=[5], max_tokens=1)

    lone = asyncio.create_task(asyncio.wait_for(ask_later(), 120))
    await asyncio.gather(lone, *(keep_asking(name, count) for name in ("wide", "narrow") for count in (11, 13, 17)))


def num_loads():
    return metrics.ADAPTER_LOADS.collect()[0].samples[0].value


@pytest.mark.parametrize("engine", ENGINES)
async def test_adapters_share_a_batch_but_no_prefix_and_are_guided_and_resumed(
    engine, tiny_vocabulary, tmp_path, shared_cache
):
    model = tiny_model("llama", head_dim=32, hidden_size=64, intermediate_size=96, vocab_size=tiny_vocabulary.size)
    merged, settings = save_all(tmp_path, model, ADAPTERS | {"gone": {}})
    async with serving(tmp_path / "base", shared_cache, **settings, **engine) as local:
        del merged["gone"]
        (tmp_path / "gone" / "adapter_model.safetensors").write_bytes(b"another")
        failure = await local.http.post("/v1/completions", json={"model": "gone", "prompt": "one"})
        assert (failure.status_code, "adapter gone cannot be loaded" in failure.text) == (503, True)
        await check_one_batch(local, merged)
        await check_that_none_starves(local)

        names = ["wide", "model", "narrow", "wide"]
        replies = [await local.post("completions", model=name, prompt=PROMPT, max_tokens=1) for name in names]
        assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 0, 64]

        schema = {"type": "array", "items": {"type": "string"}, "minItems": 2}
        body = CompletionRequest(model="wide", prompt=[5, 6], max_tokens=30, seed=1, temperature=0, guided_json=schema)
        (choice,) = await local.graph.preprocessor.prepare(body.lower(), "id")

        async def run(choice):
            chunks = [chunk async for chunk in local.graph.stream(choice)]
            return "".join(chunk.text for chunk in chunks), [each for chunk in chunks for each in chunk.token_ids]

        text, token_ids = await run(choice)
        assert len(json.loads(text)) >= 2
        assert (await run(choice.resumed(token_ids[:5])))[1] == token_ids[5:]
        assert (await run(replace(choice, generation=replace(choice.generation, adapter=None, cache_salt=None))))[
            0
        ] != text


@pytest.mark.parametrize(
    ("model_type", "sizes", "path"),
    [
        ("phi3", {}, "fused"),  # whose projections are stacked in the checkpoint
        ("granite", {"residual_multiplier": 0.3, "attention_bias": True, "head_dim": 40}, "fused"),
        ("gpt2", {}, "general"),  # whose weights are transposed
    ],
)
async def test_other_layouts_match_peft_too(model_type, sizes, path, tiny_vocabulary, tmp_path, shared_cache):
    model = tiny_model(model_type, vocab_size=tiny_vocabulary.size, **sizes)
    merged, settings = save_all(tmp_path, model, {"tuned": {"lora_alpha": 32}})
    async with serving(tmp_path / "base", shared_cache, **settings) as local:
        await check_one_batch(local, merged)
        assert local.engine.stats().path == path


async def test_over_16_bit_weights_it_is_far_nearer_exact_than_a_merged_model_is(
    tiny_vocabulary, tmp_path, shared_cache
):
    def rounded(model):
        for parameter in model.parameters():
            parameter.data = parameter.data.bfloat16().float()
        return model

    def logprobs(model):
        return reference_logits(model, PROMPT).log_softmax(-1)[range(len(PROMPT) - 1), PROMPT[1:]].numpy()

    model = rounded(tiny_model("llama", vocab_size=tiny_vocabulary.size))
    merged, settings = save_all(tmp_path, model, ADAPTERS)
    async with serving(tmp_path / "base", shared_cache, dtype="bfloat16", **settings) as local:
        for name in ADAPTERS:
            reply = await local.post("completions", model=name, prompt=PROMPT, max_tokens=0, echo=True, logprobs=0)
            ours, exact = reply["choices"][0]["logprobs"]["token_logprobs"][1:], logprobs(merged[name])
            assert np.linalg.norm(ours - exact) < np.linalg.norm(logprobs(rounded(merged[name])) - exact) / 3


async def test_adapters_are_listed_load_on_demand_and_are_dropped_by_age(tmp_path, shared_cache, monkeypatch):
    async def loads_for(*names):
        before = num_loads()
        await asyncio.gather(*(local.post("completions", model=name, prompt="one", max_tokens=2) for name in names))
        return num_loads() - before

    _, settings = save_all(tmp_path, tiny_model("llama", torch.float32), ADAPTERS)
    async with serving(tmp_path / "base", shared_cache, engine_args={"max_loras": 2}, **settings) as local:
        cards = (await local.http.get("/v1/models")).json()["data"]
        assert {card["id"]: card.get("parent") for card in cards} == {"model": None} | dict.fromkeys(ADAPTERS, "model")
        assert (await local.post("completions", prompt="one", max_tokens=1))["model"] == "model"
        turns = [["wide"] * 3, ["narrow"], ["wide"], ["late"], ["wide"], ["narrow"]]
        assert [await loads_for(*names) for names in turns] == [1, 1, 0, 1, 0, 1]

        monkeypatch.setenv("KEY", "key")
        tenants = IngressConfig(tenants=[{"name": "team", "api_key_env": "KEY", "models": ["wide"]}]).tenants
        http = client_for(local.graph, tenants=tenants)
        http.headers["x-api-key"] = "key"
        assert [(it["id"], "parent" in it) for it in (await http.get("/v1/models")).json()["data"]] == [("wide", False)]
        bodies = [{"model": name, "prompt": "one", "max_tokens": 1} for name in (None, "wide", "narrow", "model")]
        assert [(await http.post("/v1/completions", json=it)).status_code for it in bodies] == [200, 200, 404, 404]


async def test_a_bad_adapter_stops_the_start_with_its_cause(tmp_path, shared_cache):
    _, settings = save_all(tmp_path, tiny_model("llama"), {"dora": {"use_dora": True}})
    for others, cause in [({}, "use_dora is true"), ({"task": "embed", "pooling": "last"}, "generate from text alone")]:
        with pytest.raises(ConfigError, match=cause):
            await serving(tmp_path / "base", shared_cache, **settings, **others).__aenter__()
