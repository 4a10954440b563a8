"""A model that repeats itself for ever is ended and flagged, and one that was asked to repeat itself is not."""

import json
import re

import pytest

from endstop.guidance import compile_constraint
from endstop.guidance.counts import largest_count
from tests.guidance.driving import assert_valid, scripted_reply
from tests.guidance.schema.test_keywords import INTEGER, STRING, record

BUDGET = 8000
ZEROS = {"type": "array", "items": INTEGER}


def stuck_on(opening, unit):
    """Writes the opening and then the unit for ever. Once it is past that value, it writes the next."""

    def wish(text):
        if '"after"' in text:
            return '"after":"Then a long sentence that needs a good many more tokens than any reserve would keep."}'[
                len(text) - text.index('"after"') :
            ]
        endless = opening + unit * (len(text) + 9)
        return endless[len(text) : len(text) + 40] if endless.startswith(text) else ',"after"'

    return wish


@pytest.mark.parametrize(
    ("schema", "opening", "unit"),
    [
        ({"type": "number"}, "0.1", "0"),
        (INTEGER, "1", "0"),
        (STRING, '"', "and so on "),
        (ZEROS, "[", "7,"),
        ({"type": "array", "items": record(a=STRING, b=INTEGER)}, "[", '{"a":"same","b":1},'),
    ],
)
def test_the_value_that_runs_on_is_closed_and_the_model_writes_the_next(schema, opening, unit, small_info):
    schema = record(loop=schema, after=STRING)
    guide = compile_constraint(small_info, json_schema=schema).guide(BUDGET)
    reply = scripted_reply(guide, small_info, BUDGET, stuck_on('{"loop":' + opening, unit))
    assert_valid(reply.text, schema)
    assert len(reply.token_ids) < 400
    assert "/loop" in reply.closed_at
    assert all(pointer.startswith("/loop") for pointer in reply.closed_at)
    assert json.loads(reply.text)["after"].endswith("would keep.")


@pytest.mark.parametrize("constraint", [{"regex": r"0+!"}, {"grammar": 'root ::= "0"+ "!" | "(" root ")"'}])
def test_so_is_a_pattern_or_a_grammar(constraint, small_info):
    reply = scripted_reply(
        compile_constraint(small_info, **constraint).guide(BUDGET), small_info, BUDGET, lambda _: "0"
    )
    assert re.fullmatch("0{200,400}!", reply.text)
    assert reply.closed_at == [""]


@pytest.mark.parametrize(
    ("schema", "source", "budget"),
    [
        (ZEROS | {"minItems": 300}, "", BUDGET),
        (ZEROS, "List 300 zeros.", BUDGET),
        (ZEROS | {"description": "300 zeros"}, "", BUDGET),
        (ZEROS, "Copy these readings:\n" + "0\n" * 300, BUDGET),
        (ZEROS, "", 700),
    ],
    ids=["schema", "count", "description", "copy", "modest budget"],
)
def test_repetition_that_was_asked_for_is_left_alone(schema, source, budget, small_info):
    text, guide = (
        json.dumps([0] * 300).replace(" ", ""),
        compile_constraint(small_info, json_schema=schema).guide(budget, source=source),
    )
    reply = scripted_reply(guide, small_info, budget, lambda written: text[len(written) :][:40])
    assert (reply.text, reply.closed_at) == (text, [])


@pytest.mark.parametrize(
    ("prompt", "count"),
    [
        ("An array of zeros with length 400.", 400),
        ("Give 1,200 Zeros", 1200),
        ("A 20x20 matrix.", 400),
        ("Four hundred zeros.", 400),
        ("Label each:\n" + "1. fine\n" * 150, 150),
        ("In 2024 it cost $950 a month, or 31.25 a day, from 10:30 on 12/24 onwards.", 0),
    ],
)
def test_a_count_is_found_as_people_write_it(prompt, count):
    assert largest_count(prompt.encode()) == count
