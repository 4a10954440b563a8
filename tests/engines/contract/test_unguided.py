"""Sampling, caching and limits, which are the same on every engine."""

import asyncio
import random
from dataclasses import replace

import pytest
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from endstop.protocol.errors import RequestError
from tests.engines.contract.conftest import PAGE_SIZE, POOL_TOKENS
from tests.engines.driving import complete, complete_all, idle_stats, request
from tests.tiny import reference_logits

pytestmark = pytest.mark.asyncio(loop_scope="package")


def steps_of(model, size, prompt, result):
    """The reference's logits before each token."""
    return reference_logits(model, [*prompt, *result.token_ids])[len(prompt) - 1 : -1, :size]


async def test_greedy_tokens_are_the_references_in_a_pool_too_small_for_all(engine, model, size):
    rng, before = random.Random(0), engine.stats().preemptions
    stem = rng.choices(range(size), k=20)
    prompts = [stem + rng.choices(range(size), k=count) for count in range(6)]
    results = await complete_all(engine, [request(prompt, 60) for prompt in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        assert (len(result.token_ids), result.finish_reason) == (60, "length")
        assert list(result.token_ids) == steps_of(model, size, prompt, result).argmax(1).tolist()
    stats = await idle_stats(engine)
    assert stats.preemptions > before
    assert (stats.kv.used, stats.kv.free + stats.kv.cached, stats.kv.total) == (0, 6, 6)


async def test_bias_and_penalties_apply_as_documented(engine, model, size):
    prompt, biases = [5, 6, 7], {7: 3.0, 8: 5.0, 9: -100.0}
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    result = await complete(engine, request(prompt, 40, logit_bias=biases, **penalties))
    for index, scores in enumerate(steps_of(model, size, prompt, result)):
        scores[list(biases)] += torch.tensor(list(biases.values()))
        seen = list({*prompt, *result.token_ids[:index]})
        scores[seen] = torch.where(scores[seen] > 0, scores[seen] / 1.3, scores[seen] * 1.3)
        counts = torch.tensor(result.token_ids[:index], dtype=torch.long).bincount(minlength=size)
        assert result.token_ids[index] == (scores - 0.5 * (counts > 0) - 0.25 * counts).argmax()


@pytest.mark.parametrize(
    ("sampling", "warper"),
    [
        ({"top_k": 3}, TopKLogitsWarper(3)),
        ({"top_p": 0.2}, TopPLogitsWarper(0.3)),  # vLLM's total may have the surplus logits in it
        ({"min_p": 0.5}, MinPLogitsWarper(0.5)),
        ({"top_p": 0.0}, TopKLogitsWarper(1)),
        ({"top_k": 2**70, "seed": 2**64 - 1, "repetition_penalty": 1e-300}, TopKLogitsWarper(1000)),
    ],
)
async def test_sampling_keeps_to_the_likeliest_tokens(engine, model, size, sampling, warper):
    result = await complete(engine, request([5], 60, temperature=1.0, **sampling))
    logits = steps_of(model, size, [5], result)
    assert warper(None, logits)[range(60), result.token_ids].isfinite().all()
    assert (list(result.token_ids) == logits.argmax(1).tolist()) == (sampling == {"top_p": 0.0})


async def test_a_seed_fixes_the_reply_whatever_runs_beside_it(engine):
    requests = [request([5, 6], 30, temperature=1.0, seed=seed) for seed in (1, 2, 1)]
    first, other, again = [result.token_ids for result in await complete_all(engine, requests)]
    assert first == again == (await complete(engine, requests[0])).token_ids != other


async def test_logprobs_rank_and_weigh_tokens_as_the_reference_does(engine, model, size):
    prompt = list(range(10, 60))
    for _ in range(2):  # the second time, the prompt is cached
        result = await complete(engine, request(prompt, 12, temperature=1.0, logprobs=3, prompt_logprobs=3))
        entries, token_ids = (*result.prompt_logprobs, *result.logprobs), [*prompt, *result.token_ids]
        assert [entry.token_id for entry in entries] == token_ids[1:]
        for entry, logits in zip(entries, reference_logits(model, token_ids)[:-1, :size], strict=True):
            assert [index for index, _ in entry.top] == logits.topk(3).indices.tolist()[: len(entry.top)]
            for index, logprob in entry.top:
                assert logprob - entry.logprob == pytest.approx(float(logits[index] - logits[entry.token_id]), abs=1e-3)
        assert sum(len(entry.top) for entry in entries) > 2 * len(entries)


async def test_a_budget_of_nothing_scores_the_prompt(engine):
    result = await complete(engine, request([5, 6, 7], 0, prompt_logprobs=0, logprobs=0))
    assert (result.token_ids, result.logprobs, result.finish_reason) == ((), (), "length")
    assert [(entry.token_id, entry.top) for entry in result.prompt_logprobs] == [(6, ()), (7, ())]


async def test_a_shared_prefix_is_computed_once(engine):
    prompt = list(range(100, 170))
    assert [(await complete(engine, request(prompt, 1))).num_cached_tokens for _ in range(2)] == [0, 64]
    assert (await idle_stats(engine)).kv.cached >= 2


async def test_a_prefix_is_shared_only_under_one_salt(engine):
    prompt = [random.randrange(3, 300) for _ in range(PAGE_SIZE + 1)]
    results = [await complete(engine, replace(request(prompt, 1), cache_salt=salt)) for salt in ("a", "b", None, "a")]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, PAGE_SIZE]


async def test_a_resumed_request_goes_on_as_it_would_have(engine):
    sampling = {"temperature": 1.0, "seed": 3, "presence_penalty": 1.0, "min_tokens": 25, "logprobs": 1}
    sampling |= {"stop_token_ids": frozenset({9}), "logit_bias": {9: 100}}
    whole = await complete(engine, request([5, 6, 7], 30, **sampling))
    assert (len(whole.token_ids), whole.token_ids[-1], whole.finish_reason) == (26, 9, "stop")
    for cut in (1, 11, 25, 26):
        rest = await complete(engine, request([5, 6, 7], 30, whole.token_ids[:cut], **sampling))
        assert (rest.token_ids, rest.finish_reason) == (whole.token_ids[cut:], "stop")


async def test_ids_past_the_vocabulary_are_never_sampled_or_reported(engine, size):
    requests = [request([1], 30, temperature=2.0, seed=seed, logprobs=20) for seed in range(4)]
    results = await complete_all(engine, requests)
    seen = {token_id for result in results for entry in result.logprobs for token_id, _ in entry.top}
    assert size - 20 < max(seen.union(*(result.token_ids for result in results))) < size


async def test_closing_a_stream_frees_its_pages(engine):
    before = engine.stats().generated_tokens
    streams = [engine.generate(request([1, 2, 3], 150)) for _ in range(20)]
    firsts = [asyncio.ensure_future(anext(stream)) for stream in streams]
    await asyncio.wait(firsts, return_when=asyncio.FIRST_COMPLETED)
    for first in firsts:
        first.cancel()
    await asyncio.wait(firsts)
    for stream in streams:
        await stream.aclose()
    stats = await idle_stats(engine)
    assert stats.kv.used == 0
    assert stats.generated_tokens - before < 19 * 150


@pytest.mark.parametrize(
    ("bad", "param"),
    [
        (request([1] * (POOL_TOKENS + 1), 1), "prompt"),
        (request([1], POOL_TOKENS), "max_tokens"),
        (request([399], 1), "prompt"),
        (request([], 1), "prompt"),
    ],
)
async def test_what_cannot_run_is_refused_at_once(engine, bad, param):
    with pytest.raises(RequestError) as refusal:
        await complete(engine, bad)
    assert (refusal.value.param, refusal.value.status) == (param, 400)


async def test_a_budget_that_the_client_left_open_shrinks_to_this_replicas_room(engine):
    open_ended = replace(request([1] * (POOL_TOKENS - 5), 500), least_budget=5)
    assert len((await complete(engine, open_ended)).token_ids) == 5
    with pytest.raises(RequestError, match="The longest request"):
        await complete(engine, replace(open_ended, least_budget=6))


async def test_the_longest_request_runs(engine):
    assert len((await complete(engine, request([1] * (POOL_TOKENS - 5), 5))).token_ids) == 5
