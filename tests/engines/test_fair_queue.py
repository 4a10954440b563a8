import asyncio
import random
from collections import Counter

import pytest

from endstop.engines.fair_queue import FairGate, FairQueue
from endstop.protocol.messages import Share


def queue_of(**shares):
    queue = FairQueue()
    for name, share in shares.items():
        queue.add(name, share)
    return queue


def start(queue, count):
    return [queue.start(item := queue.peek()) or item for _ in range(count)]


def test_within_a_tenant_the_lowest_priority_goes_first_and_groups_take_turns():
    many, late, urgent = Share(group="many"), Share(priority=1, group="late"), Share(priority=-1, group="urgent")
    queue = queue_of(a1=many, late=late, a2=many, a3=many, b=Share(group="b"), c=Share(group="c"), urgent=urgent)
    assert start(queue, 7) == ["urgent", "a1", "b", "c", "a2", "a3", "late"]


def test_a_priority_gains_nothing_over_another_tenant():
    queue = queue_of(a1=Share("a", priority=-9), a2=Share("a", priority=-9), b=Share("b", priority=9))
    assert start(queue, 3) == ["a1", "b", "a2"]


def test_what_is_put_back_is_next():
    queue = queue_of(a=Share(group="a"), b=Share(group="b"), c=Share(group="c"))
    start(queue, 2)
    queue.put_back("b")
    assert start(queue, 2) == ["b", "c"]


def simulate(queue, tenants, num_steps, num_places=16):
    """Keeps each tenant saturating, and returns their tokens. A tenant is (weight, prompt tokens, output tokens)."""
    rng, running, served = random.Random(0), {}, Counter()
    for _ in range(num_steps):
        for name, (weight, _, _) in tenants.items():
            for _ in range(num_places - sum(item[0] == name for item in queue)):
                queue.add((name, object()), Share(name, weight))
        while len(running) < num_places:
            (item,) = start(queue, 1)
            _, num_prompt, num_output = tenants[item[0]]
            running[item] = rng.randint(1, 2 * num_output)
            queue.charge(item, num_prompt)
            served[item[0]] += num_prompt
        for item in list(running):
            queue.charge(item, 1)
            served[item[0]] += 1
            running[item] -= 1
            if not running[item]:
                queue.remove(item)
                del running[item]
    for item in [*running, *queue]:
        queue.remove(item)
    return served


@pytest.mark.parametrize(("heavy", "light"), [((20, 50), (20, 50)), ((500, 2), (5, 100)), ((5, 100), (500, 2))])
def test_saturating_tenants_get_tokens_by_weight_whatever_their_requests_are_like(heavy, light):
    served = simulate(FairQueue(), {"heavy": (3, *heavy), "light": (1, *light)}, 3000)
    assert served["heavy"] / served["light"] == pytest.approx(3, rel=0.05)


def test_a_tenant_earns_nothing_by_being_away_and_owes_nothing_for_having_been_alone():
    queue, shape = FairQueue(), (1, 20, 20)
    simulate(queue, {"early": shape, "late": shape}, 50)
    simulate(queue, {"early": shape}, 2000)
    served = simulate(queue, {"early": shape, "late": shape}, 500)
    assert served["early"] / served["late"] == pytest.approx(1, rel=0.1)


def test_tokens_that_nobody_else_waited_for_are_no_debt():
    queue = queue_of(long=Share("b"))
    start(queue, 1)
    queue.charge("long", 30_000)
    queue.remove("long")
    for index in range(8):
        queue.add(index, Share("a", 3, group=str(index)))
    start(queue, 4)
    queue.add("lone", Share("b"))
    assert (queue.peek(), queue.make_way()) == ("lone", 3)


def test_way_is_made_for_each_new_request_while_a_large_one_still_has_choices_waiting():
    queue = queue_of(**{f"many {index}": Share(group="many") for index in range(16)})
    start(queue, 6)
    for name, victim in (("first", "many 5"), ("second", "many 4")):
        queue.add(name, Share(group=name))
        assert queue.make_way() == victim
        queue.put_back(victim)
        assert start(queue, 1) == [name]


@pytest.mark.parametrize(
    ("running", "newcomer", "victim"),
    [
        ([Share("a", group="1"), Share("a", group="2")], Share("b"), 1),
        ([Share("a", priority=5, group="1"), Share("a", group="2")], Share("b"), 0),
        ([Share("a"), Share("c")], Share("b"), None),  # nobody has more than one
        ([Share("a", 9)] * 3 + [Share("c")] * 2, Share("b"), 4),  # the most for its weight
        ([Share(group="many")] * 2 + [Share(group="one")], Share(group="new"), 1),
        ([Share(group="two")] * 2 + [Share(group="other")] * 2, Share(group="new"), None),
        ([Share(group="many")] * 3, Share(priority=1, group="new"), None),
        ([Share(group="many")] * 3, Share(group="many"), None),
    ],
)
def test_who_makes_way(running, newcomer, victim):
    queue = FairQueue()
    for index, share in enumerate(running):
        queue.add(index, share)
        queue.start(index)
    queue.add("newcomer", newcomer)
    assert queue.make_way() == victim
    if victim is not None:
        queue.put_back(victim)
        assert start(queue, 2) == ["newcomer", victim]


async def test_a_gate_holds_a_flood_lets_a_stranger_by_and_loses_no_place_to_a_cancellation():
    capacity = 2
    gate = FairGate(lambda: capacity)
    flood = [asyncio.create_task(gate.enter(Share("flood", group=str(index)))) for index in range(6)]
    await asyncio.sleep(0.01)
    gate.leave(await gate.enter(Share("lone")))
    assert [task.done() for task in flood] == [True] * 2 + [False] * 4
    gate.leave(flood[0].result())  # which gives its place to a task that is cancelled before it wakes
    flood[2].cancel()
    flood[3].cancel()
    await asyncio.sleep(0.01)
    assert [task.done() for task in flood[4:]] == [True, False]
    capacity = 3
    gate.admit()
    await flood[5]
