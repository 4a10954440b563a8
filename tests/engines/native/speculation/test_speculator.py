"""Drafts from a prediction, and backing off, on an engine whose step times are modelled."""

from dataclasses import replace

import pytest

from tests.engines.driving import complete, complete_all, open_engine, request

WANTED = request([5, 6, 7], 129, temperature=2.0, seed=1)  # the reply hardly repeats itself


@pytest.fixture
async def reply(plain):
    return (await complete(plain, WANTED)).token_ids


async def test_a_right_prediction_fills_every_step_from_the_first(tiny_folder, reply, machine):
    with open_engine(tiny_folder) as engine:
        assert (await complete(engine, replace(WANTED, prediction_ids=reply))).token_ids == reply
    assert machine.steps == [16] * 8 + [3]


@pytest.mark.parametrize("num_delivered", [0, 50])
async def test_an_edited_prediction_saves_most_steps_also_after_a_resume(tiny_folder, reply, machine, num_delivered):
    edited = (*reply[3:30], 9, 9, 9, 9, 9, *reply[30:70], *reply[74:100], 9, *reply[101:])
    with open_engine(tiny_folder) as engine:
        rest = await complete(engine, replace(WANTED, prediction_ids=edited, output_ids=reply[:num_delivered]))
        assert engine.stats().kv.used == 0
    assert rest.token_ids == reply[num_delivered:]
    assert len(machine.steps) < len(rest.token_ids) / 5


async def test_a_wrong_prediction_soon_costs_nothing(tiny_folder, reply, machine):
    machine.free_rows = 1
    with open_engine(tiny_folder) as engine:
        assert (await complete(engine, replace(WANTED, prediction_ids=reply[::-1]))).token_ids == reply
    assert machine.steps[-100:] == [1] * 100


async def test_a_prediction_is_not_used_where_drafts_are_off(plain, reply):
    before = plain.stats().steps
    assert (await complete(plain, replace(WANTED, prediction_ids=reply))).token_ids == reply
    assert plain.stats().steps - before == len(reply)


async def test_lookup_drafts_where_rows_are_free_and_backs_off_where_they_are_not(tiny_folder, machine):
    bias = dict.fromkeys((5, 6, 7), 50.0)  # long matches, which go on only by chance
    requests = [request([5, 6, 7], 200, temperature=2.0, seed=seed, logit_bias=bias) for seed in range(4)]
    texts, gains = [], []
    for machine.free_rows in (16, 4):
        machine.reset()
        with open_engine(tiny_folder, kv_cache_tokens=1024) as engine:
            texts.append([each.token_ids for each in await complete_all(engine, requests)])
        gains.append(200 * machine.seconds(4) / machine.total_s)
    assert texts[0] == texts[1]
    assert gains[0] > 1.2
    assert gains[1] > 0.94
