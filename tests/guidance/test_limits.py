"""Constraints past llguidance's default limits, and what happens past ours."""

import json

import pytest
from llguidance import LLParserLimits

from benchmarks.guiding import passes_unchanged, random_reply
from endstop.guidance import compile_constraint, matcher
from endstop.protocol.errors import RequestError
from tests.guidance.driving import assert_valid, compact
from tests.local import serving

WIDE = {
    "type": "object",
    "properties": {f"field_{index}": {"type": "integer"} for index in range(600)},
    "additionalProperties": False,
}
WORDS = [f"w{index}x" for index in range(2100)]
MANY_WAYS = "start: " + " | ".join(f'"{word}" "!"' for word in WORDS) + '\n%ignore " "'


@pytest.fixture
def tight_limits(monkeypatch):
    monkeypatch.setattr(matcher, "_LIMITS", LLParserLimits(max_items_in_row=500, verbose_errors=False))


def test_an_object_with_600_optional_properties_is_masked(small_info, caplog):
    compiled = compile_constraint(small_info, json_schema=WIDE)
    assert passes_unchanged(compiled, compact({"field_3": 1, "field_77": 20, "field_599": 3}))
    guide = compiled.guide(40)
    assert all(map(guide.accept, small_info.encode(b'{"field_')))
    assert {small_info.content[each] for each in guide.mask().nonzero()[0]} == {b"%d" % digit for digit in range(10)}
    assert (guide.fallback, caplog.text) == (None, "")


def test_a_grammar_with_2100_alternatives_is_followed(small_info):
    compiled = compile_constraint(small_info, grammar=MANY_WAYS)
    assert passes_unchanged(compiled, f"{WORDS[-1]}!", budget=20)
    assert random_reply(compiled.guide(20), small_info, 20, seed=0).text.strip("! ") in WORDS


def test_a_grammar_past_the_limits_is_refused_with_the_cause(small_info, tight_limits):
    with pytest.raises(RequestError, match=r"row has \d+ items; max is 500") as refusal:
        random_reply(compile_constraint(small_info, grammar=MANY_WAYS).guide(20), small_info, 20, seed=0)
    assert refusal.value.status == 400


async def test_a_reply_that_falls_back_is_valid_logged_and_counted(tiny_folder, shared_cache, tight_limits, caplog):
    async with serving(tiny_folder, shared_cache, name="wide") as local:
        reply = await local.post("completions", prompt="one", max_tokens=30, guided_json=WIDE | {"minProperties": 1})
        metrics = (await local.http.get("/metrics")).text
    assert_valid(reply["choices"][0]["text"], WIDE)
    assert json.loads(reply["choices"][0]["text"])
    assert caplog.text.count("A reply goes on without masks: llguidance passed a limit") == 1
    assert 'endstop_mask_fallbacks_total{model="wide",replica="local",role="ingress"} 1.0' in metrics
