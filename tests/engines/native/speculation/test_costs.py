import itertools
import random

import pytest

from endstop.engines.native.speculation.acceptance import ANY_MODEL_TOKEN, AcceptanceRates, Kind
from endstop.engines.native.speculation.costs import StepCosts, StepPlanner


def step_s(num_rows):
    return 0.03 + 0.006 * max(0, num_rows - 4)


def timed(sizes):
    costs = StepCosts()
    for num_rows in [*sizes] * 3:
        costs.record(num_rows, step_s(num_rows))
    return costs


def test_one_slow_step_changes_no_estimate():
    costs = timed([1, 16])
    before = costs.estimates(range(1, 17))
    costs.record(16, 9)
    costs.record(5, 9)
    assert costs.estimates(range(1, 17)) == pytest.approx(before)


def test_a_size_that_was_slow_long_ago_is_tried_again():
    costs = timed([1])
    for _ in range(5):
        costs.record(2, 9)
    assert StepPlanner(costs, 1, 1, 15).plan([[0.9]]).lengths == [0]
    for _ in range(128):
        costs.record(1, step_s(1))
    assert StepPlanner(costs, 1, 1, 15).plan([[0.9]]).lengths == [1]


@pytest.mark.parametrize("seed", range(10))
def test_no_other_lengths_are_faster_than_the_plans(seed):
    rng, num_sequences = random.Random(seed), 4
    drafts = [sorted((rng.random() for _ in range(rng.randrange(5))), reverse=True) for _ in range(num_sequences)]

    def speed(lengths):
        num_tokens = num_sequences + sum(sum(draft[:length]) for draft, length in zip(drafts, lengths, strict=True))
        return num_tokens / (step_s(num_sequences + sum(lengths)) + 0.01)

    plan = StepPlanner(timed(range(1, 12)), num_sequences, num_sequences, 6).plan(drafts, drafting_s=0.01)
    options = [each for each in itertools.product(*(range(len(draft) + 1) for draft in drafts)) if sum(each) <= 6]
    assert tuple(plan.lengths) in options
    assert plan.tokens_per_s == pytest.approx(speed(plan.lengths)) == max(map(speed, options))


def test_rows_that_noise_makes_look_free_are_not_given_to_unlikely_tokens():
    costs = timed([16])
    costs.record(17, 0.9 * step_s(16))
    assert StepPlanner(costs, 16, 16, 9).plan([[0.2]]).lengths == [0]


def test_a_sequence_starts_from_the_engines_rates_and_comes_to_its_own():
    engine, kind = AcceptanceRates(), Kind("lookup", 1)
    copying, inventing = AcceptanceRates(engine), AcceptanceRates(engine)
    for _ in range(100):
        copying.record(kind, True)
    assert inventing.rate(kind) > 0.9
    for _ in range(30):
        inventing.record(kind, False)
    assert inventing.rate(kind) < 0.15 < 0.9 < copying.rate(kind)
    assert engine.rate(Kind("lookup", 2)) == AcceptanceRates().rate(Kind("lookup", 2))


def test_a_few_misses_do_not_write_off_a_draft_model_but_many_do():
    rates = AcceptanceRates(AcceptanceRates())
    for _ in range(4):
        rates.record(ANY_MODEL_TOKEN, False)
    assert rates.rate(ANY_MODEL_TOKEN) > 0.45
    for _ in range(40):
        rates.record(ANY_MODEL_TOKEN, False)
    assert rates.rate(ANY_MODEL_TOKEN) < 0.15
