"""Slow guides, with the time that they take put in by hand."""

import time
from dataclasses import replace

import pytest

from endstop.engines.guide_cache import GuideCache
from endstop.engines.native.kv.radix import RadixCache
from endstop.engines.native.sequence import Sequence
from endstop.engines.throttle import ALLOWANCE_S, LIMIT_S, GuideClock, Throttle
from endstop.guidance import TokenizerInfo
from endstop.guidance.compiler import run_compiler
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import RequestError
from tests.engines.driving import request
from tests.engines.native.test_scheduler import Simulation


@pytest.fixture(autouse=True)
def _frozen_time(monkeypatch):
    monkeypatch.setattr("endstop.engines.throttle.time", type("Time", (), vars(time) | {"monotonic": lambda: 100.0}))


def step(clock, seconds, num_tokens=1):
    clock.spent_s = seconds
    return clock.end_step(num_tokens)


def test_a_guide_within_its_allowance_never_rests_even_after_a_burst():
    clock = GuideClock(Throttle())
    assert not any(step(clock, seconds) for seconds in [0.015, *[ALLOWANCE_S] * 500])


def test_slow_guides_rest_for_longer_the_more_of_them_there_are():
    throttle = Throttle()
    clocks = [GuideClock(throttle) for _ in range(3)]
    assert all(step(clock, 0.1205) for clock in clocks)
    assert [clock.rests_until - 100 for clock in clocks] == pytest.approx([1.2, 2.4, 3.6])


def test_a_step_during_a_rest_never_shortens_it_and_rests_do_not_pile_up():
    step(clock := GuideClock(Throttle()), 0.1205)
    step(clock, 0.001)
    assert clock.rests_until == pytest.approx(101.2)
    for _ in range(50):
        step(clock, 0.1005)
    assert clock.rests_until == pytest.approx(102.4)


def test_a_stall_of_the_machine_is_not_held_against_a_quick_guide():
    clock = GuideClock(Throttle())
    for _ in range(20):
        step(clock, 0)
    assert not step(clock, 5 * LIMIT_S)
    assert clock.read is time.thread_time
    with pytest.raises(RequestError, match=r"took 5\.0 s to guide one token, and the limit is 1 s") as caught:
        step(clock, 5 * LIMIT_S)
    assert (caught.value.code, caught.value.status) == ("constraint_too_slow", 400)


def test_a_guide_that_turns_slow_is_ended_at_once_if_the_thread_did_have_the_time(monkeypatch):
    clock = GuideClock(throttle := Throttle())
    for _ in range(20):
        step(clock, 0)
    monkeypatch.setattr(throttle, "recent_cpu_s", lambda: 5 * LIMIT_S)
    with pytest.raises(RequestError, match="Simplify it"):
        step(clock, 5 * LIMIT_S)


def test_the_limit_is_for_each_token_of_a_jump():
    assert step(GuideClock(Throttle()), 5 * LIMIT_S, num_tokens=10)


def test_the_policy_counts_its_guides_time_once(tiny_folder):
    guides, constraint = GuideCache(TokenizerInfo.from_pretrained(tiny_folder)), Constraint("regex", "a+")
    guided = replace(request([1], 9, min_tokens=5), constraint=constraint)
    policy = guides.new_policy(guided, {constraint: run_compiler(constraint, guides.info.vocabulary)}).result()
    policy.clock.read = iter(range(100)).__next__
    policy.write_mask(guides.info.all_bits.copy())  # which calls `mask`, so the clock is read four times
    assert policy.clock.spent_s == 3
    with pytest.raises(RequestError, match="Simplify it"):
        policy.end_step()


def test_the_native_scheduler_runs_a_resting_sequence_only_when_it_has_no_other():
    class Resting(Sequence):
        rests_until = float("inf")

    simulation = Simulation(RadixCache, page_size=4, num_pages=20, max_step_tokens=32)
    simulation.add([1, 2], 5, Resting)
    simulation.add([2, 1], 5)
    slow, plain = simulation.live
    assert [span.sequence for span in simulation.scheduler.schedule()] == [plain]
    simulation.remove(plain)
    assert [span.sequence for span in simulation.scheduler.schedule()] == [slow]
