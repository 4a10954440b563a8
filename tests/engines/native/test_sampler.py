from collections import Counter

import numpy as np
import pytest
import torch
import transformers

from endstop.engines.native.sampler import Sampler, token_logprob
from endstop.protocol.messages import SamplingParams

SIZE = 700  # over two blocks, and not a whole number of them
LOGITS = (np.random.default_rng(0).normal(size=SIZE) * 3).astype(np.float32)


def sampler(prompt=(), output=(), **params):
    result = Sampler(SamplingParams(max_tokens=99, **params), prompt)
    for token_id in output:
        result.record(token_id)
    return result


@pytest.mark.parametrize(
    ("params", "warpers"),
    [
        ({}, []),
        ({"temperature": 2.0}, [transformers.TemperatureLogitsWarper(2.0)]),
        ({"top_k": 5}, [transformers.TopKLogitsWarper(5)]),
        ({"top_p": 0.7}, [transformers.TopPLogitsWarper(0.7)]),
        ({"top_p": 0.0}, [transformers.TopKLogitsWarper(1)]),
        ({"min_p": 0.05}, [transformers.MinPLogitsWarper(0.05)]),
        (
            {"temperature": 1.5, "top_k": 20, "top_p": 0.8},
            [
                transformers.TemperatureLogitsWarper(1.5),
                transformers.TopKLogitsWarper(20),
                transformers.TopPLogitsWarper(0.8),
            ],
        ),
    ],
)
def test_draws_follow_transformers_distribution(params, warpers):
    expected = transformers.LogitsProcessorList(warpers)(None, torch.tensor(LOGITS)[None])[0].softmax(-1).numpy()
    draws = 5000
    counts = Counter(sampler(seed=seed, **params).choose(LOGITS) for seed in range(draws))
    observed = np.array([counts[token_id] for token_id in range(SIZE)])
    assert not observed[expected == 0].any()
    assert (np.abs(observed - draws * expected) <= 4.5 * np.sqrt(draws * expected) + 2).all()


def test_a_draw_depends_on_the_seed_and_the_position_and_not_on_rounding():
    flat = LOGITS / 10
    jittered = flat + np.random.default_rng(1).normal(size=SIZE).astype(np.float32) * 1e-6

    def draws(seed, logits):
        return [sampler(output=[0] * position, seed=seed).choose(logits) for position in range(100)]

    assert draws(-5, flat) == draws(-5, jittered) != draws(6, flat)
    assert len(set(draws(-5, flat))) > 50


def test_repetition_penalty_matches_transformers():
    prompt, output = (1, 2, 3, 3), [4, 5, 1]
    processor = transformers.RepetitionPenaltyLogitsProcessor(1.3)
    expected = processor(torch.tensor([[*prompt, *output]]), torch.tensor(LOGITS)[None])[0]
    np.testing.assert_allclose(sampler(prompt, output, repetition_penalty=1.3).adjust(LOGITS), expected, rtol=1e-6)


def test_presence_and_frequency_penalties_count_the_output_alone():
    scores = sampler((9,), [4, 4, 4, 5], presence_penalty=0.5, frequency_penalty=0.25, logit_bias={6: 2}).adjust(LOGITS)
    expected = np.zeros(SIZE)
    expected[[4, 5, 6]] = [-1.25, -0.75, 2]
    np.testing.assert_allclose(scores - LOGITS, expected, atol=1e-5)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    "params", [{"temperature": 1e-300}, {"temperature": 2e-5}, {"repetition_penalty": 1e-320}, {"top_k": 10**30}]
)
def test_extreme_values_still_give_a_token(params):
    extreme = sampler(tuple(range(SIZE)), **params)
    assert LOGITS[extreme.choose(extreme.adjust(LOGITS))] > 0


def test_logprobs_match_torch():
    expected = torch.tensor(LOGITS).log_softmax(-1)
    entry = token_logprob(LOGITS, 7, 3)
    assert entry.logprob == pytest.approx(expected[7].item(), abs=1e-5)
    assert [token_id for token_id, _ in entry.top] == expected.topk(3).indices.tolist()


@pytest.mark.parametrize("params", [{"top_k": 7}, {"min_p": 0.1}, {"top_k": 7, "min_p": 0.01}, {"top_k": 500}])
def test_a_large_vocabulary_is_cut_to_the_same_tokens_as_transformers_keeps(params):
    logits = (np.random.default_rng(1).normal(size=9000) * 3).astype(np.float32)
    logits[300:304] = logits.max() - 0.5  # several of the best in one block
    warpers = [transformers.TopKLogitsWarper(params.get("top_k", 9000))]
    warpers.append(transformers.MinPLogitsWarper(params.get("min_p", 0.0)))
    kept = transformers.LogitsProcessorList(warpers)(None, torch.tensor(logits)[None])[0].numpy()
    for seed in range(200):
        assert sampler(seed=seed, **params).choose(logits) == sampler(seed=seed).choose(kept)
