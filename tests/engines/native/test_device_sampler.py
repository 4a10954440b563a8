"""The device sampler, with the host's as its judge. test_sampler.py holds that one to transformers."""

import asyncio
import random
from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from endstop.engines.native import loader
from endstop.engines.native.device_sampler import NO_TOKEN, DeviceLogits, DeviceSampler, Draw
from endstop.engines.native.sampler import Sampler
from endstop.engines.policy import TokenPolicy
from endstop.protocol.bitmask import pack
from endstop.protocol.errors import RequestError
from endstop.protocol.messages import SamplingParams
from tests.engines.driving import complete, complete_all, open_engine, request

pytestmark = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])

SIZE = 700  # not a whole number of blocks, words or bytes
CHOICES = {
    "temperature": [0, 1e-300, 2e-5, 0.7, 1, 2],
    "top_k": [0, 0, -1, 1, 5, 50, 10**30],
    "top_p": [1, 1, 0.9, 0.3, 0],
    "min_p": [0, 0, 0.05, 1],
    "repetition_penalty": [1, 1, 1.3, 0.5, 1e39, 1e-320],
    "presence_penalty": [0, 0, 1.5],
    "frequency_penalty": [0, 0, -0.5],
    "logit_bias": [{}, {}, {0: 9.0, SIZE - 1: 8.0, 5: -100.0}],
}


def draw_for(sampler, mask=None):
    return Draw(sampler, sampler.adjustments(SIZE), None if mask is None else pack(mask))


def mixed_batch(count):
    """Returns samplers with every kind of setting and some history, and a mask or None for each."""
    rng, samplers, masks = random.Random(0), [], []
    for seed in range(count):
        params = SamplingParams(99, seed=seed - 5, **{name: rng.choice(values) for name, values in CHOICES.items()})
        samplers.append(Sampler(params, tuple(rng.choices(range(SIZE), k=100))))
        for token_id in rng.choices(range(0, SIZE, 9), k=rng.choice([0, 60])):
            samplers[-1].record(token_id)
        masks.append(rng.choice([None, np.random.default_rng(seed).random(SIZE) < rng.choice([0.03, 0.9])]))
    return samplers, masks


def random_logits(count, device, dtype=torch.float32):
    """The ids past the vocabulary have the best logits."""
    logits = 3 * torch.randn(count, SIZE + 20, generator=torch.Generator().manual_seed(0))
    logits[:, SIZE:] = 99
    return logits.to(device, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])  # the second has many ties
def test_every_row_of_a_mixed_batch_gets_the_hosts_token(device, dtype):
    (samplers, masks), logits = mixed_batch(1000), random_logits(1200, device, dtype)
    rows, before = random.Random(0).sample(range(1200), 1000), logits.clone()
    expected = []
    for row, sampler, mask in zip(rows, samplers, masks, strict=True):
        scores = sampler.adjust(logits[row, :SIZE].float().cpu().numpy())
        expected.append(sampler.choose(scores if mask is None else np.where(mask, scores, -np.inf)))
    assert DeviceSampler(SIZE).sample(logits, rows, list(map(draw_for, samplers, masks))) == expected
    assert torch.equal(logits, before)


def test_a_row_gets_the_same_token_alone(device):
    draws, logits = list(map(draw_for, *mixed_batch(100))), random_logits(100, device)
    alone = [DeviceSampler(SIZE).sample(logits, [row], [draw])[0] for row, draw in enumerate(draws)]
    assert DeviceSampler(SIZE).sample(logits, list(range(100)), draws) == alone


def test_draws_follow_transformers_distribution(device):
    logits, count = random_logits(1, device), 3000
    warpers = [transformers.TemperatureLogitsWarper(2.0), transformers.TopKLogitsWarper(40)]
    warpers.append(transformers.TopPLogitsWarper(0.8))
    expected = count * transformers.LogitsProcessorList(warpers)(None, logits[:, :SIZE].cpu())[0].softmax(-1).numpy()
    params = [SamplingParams(9, seed=seed, temperature=2.0, top_k=40, top_p=0.8) for seed in range(count)]
    counts = Counter(DeviceSampler(SIZE).sample(logits, [0] * count, [draw_for(Sampler(each, ())) for each in params]))
    observed = np.array([counts[token_id] for token_id in range(SIZE)])
    assert not observed[expected == 0].any()
    assert (np.abs(observed - expected) <= 4.5 * np.sqrt(expected) + 2).all()


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_row_with_no_finite_best_gets_no_token_and_spares_the_others(device, temperature):
    logits, sampler = random_logits(4, device), Sampler(SamplingParams(9, temperature=temperature, top_p=0.5), ())
    logits[0, 3], logits[1, 3] = torch.nan, torch.inf
    draws = [draw_for(sampler, mask) for mask in (None, None, np.zeros(SIZE, bool), None)]
    expected = [NO_TOKEN] * 3 + [sampler.choose(logits[3, :SIZE].cpu().numpy())]
    assert DeviceSampler(SIZE).sample(logits, [0, 1, 2, 3], draws) == expected


@pytest.fixture
def open_batched(device, tiny_folder, monkeypatch):
    """Opens an engine that samples on its device. Any opened before the call samples on the host."""

    def open_batched(**options):
        monkeypatch.setattr(loader, "_BATCH_SAMPLING_DEVICES", (device,))
        return open_engine(tiny_folder, device=device, fused=False, **options)

    return open_batched


@pytest.mark.parametrize("prompt_lookup", [False, True])
async def test_an_engine_writes_what_the_hosts_does_through_refusals_and_resumes(
    open_batched, tiny_folder, prompt_lookup, monkeypatch
):
    accept, refusals = TokenPolicy.accept, []

    def refuse_some(policy, token_id):
        """Stands for a guide: at every third position it refuses the first token that it is offered."""
        if policy.num_tokens % 3 == 0 and (policy, policy.num_tokens) not in refusals:
            refusals.append((policy, policy.num_tokens))
            return False
        return accept(policy, token_id)

    monkeypatch.setattr(TokenPolicy, "accept", refuse_some)
    sampling = {"top_p": 0.9, "frequency_penalty": 0.1, "min_tokens": 30, "stop_token_ids": frozenset({2})}
    prompt = [5, 6, 7] * 6
    settings = [sampling | {"seed": seed, "temperature": seed / 4, "logit_bias": {5: 4, 6: 4}} for seed in range(5)]
    with open_engine(tiny_folder, fused=False) as engine:
        expected = [(await complete(engine, request(prompt, 30, **each))).token_ids for each in settings]
    with open_batched(prompt_lookup=prompt_lookup, kv_cache_tokens=128, max_num_batched_tokens=13) as engine:
        whole = await complete_all(engine, [request(prompt, 30, **each) for each in settings])
        resumed = [request(prompt, 30, ids[:11], **each) for ids, each in zip(expected, settings, strict=True)]
        rests = await complete_all(engine, resumed)
        assert engine.stats().preemptions > 0
    assert [each.token_ids for each in whole] == expected
    assert [each.token_ids for each in rests] == [each[11:] for each in expected]


async def test_only_a_request_for_logprobs_copies_logits_to_the_host(open_batched, monkeypatch):
    read, copied = DeviceLogits.__getitem__, []

    def count(logits, index):
        if isinstance(index, int):
            copied.append(index)
        return read(logits, index)

    monkeypatch.setattr(DeviceLogits, "__getitem__", count)
    plain = request([5, 6], 9, temperature=1.0, top_p=0.9, presence_penalty=1.0, min_tokens=4)
    with open_batched() as engine:
        await complete_all(engine, [plain, request([7], 9), request([8], 4, logprobs=1)])
    assert len(copied) == 4


async def test_each_step_of_a_policy_begins_once_and_ends_once(open_batched, monkeypatch):
    calls = []
    monkeypatch.setattr(TokenPolicy, "begin_step", lambda *args: calls.append("begin"))
    monkeypatch.setattr(TokenPolicy, "end_step", lambda *args: calls.append("end"))
    with open_batched(max_num_batched_tokens=4) as engine:
        await complete(engine, request(range(5, 15), 3))
    assert calls == ["begin", "end"] * 3


@pytest.mark.parametrize("logit_bias", [{5: float("nan")}, {330: 1.0}])
async def test_one_sequences_fault_spares_the_others(open_batched, logit_bias):
    with open_batched() as engine:
        requests = [request([1], 5, logit_bias=logit_bias), request([1], 5)]
        doomed, spared = await asyncio.gather(*(complete(engine, each) for each in requests), return_exceptions=True)
        assert isinstance(doomed, RequestError)
        assert spared.token_ids == (await complete(engine, requests[1])).token_ids
