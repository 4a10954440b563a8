"""`x-quote`. The judge is Python's `in`."""

import gc
import json
import weakref

import pytest

from benchmarks.guiding import random_reply
from endstop.guidance import compile_constraint
from endstop.guidance.source_text import SourceText
from endstop.protocol.errors import RequestError
from tests.guidance.driving import assert_valid, scripted_reply
from tests.guidance.schema.test_keywords import STRING, record
from tests.guidance.schema.writers import write_as_wanted

QUOTE = STRING | {"x-quote": True}
TEXTS = ['On 2024-03-05, Zoë said "no".\nThe 🦜 cost $12.50 \\ 北京.', "A second message."]


@pytest.mark.parametrize(
    "quote",
    [
        QUOTE,
        QUOTE | {"minLength": 12, "maxLength": 20},
        QUOTE | {"pattern": r"^\$\d+"},
        QUOTE | {"format": "date"},
        QUOTE | {"enum": ["absent", "second", "Zoë"]},
        QUOTE | {"minLength": 1, "type": ["string", "null"]},
    ],
)
def test_whatever_the_model_does_a_quote_is_a_span_of_one_text(quote, info):
    schema = record(quotes={"type": "array", "items": quote, "minItems": 2}, free=STRING)
    bound = compile_constraint(info, json_schema=schema).for_request(SourceText(TEXTS))
    for seed, spare in enumerate([0, 3, 20, 60, 60, 60]):
        budget = bound.required_tokens + spare
        reply = random_reply(bound.new_guide(budget), info, budget, seed)
        assert_valid(reply.text, schema)
        assert all(each is None or any(each in text for text in TEXTS) for each in json.loads(reply.text)["quotes"])


@pytest.mark.parametrize("ensure_ascii", [False, True])
@pytest.mark.parametrize("span", [TEXTS[0], 'said "no".\nThe', "🦜", "ë", "message.", ""])
def test_every_span_can_be_quoted(span, ensure_ascii, info):
    guide = compile_constraint(info, json_schema=record(q=QUOTE)).guide(500, source=TEXTS)
    text = json.dumps({"q": span}, ensure_ascii=ensure_ascii)
    assert (write_as_wanted(guide, info, text), guide.closed_at) == (text, [])


def test_a_model_that_makes_something_up_gets_only_what_the_text_has(small_info):
    compiled = compile_constraint(small_info, json_schema=record(q=QUOTE))
    for source in ("The cat sat on the mat.", "The cat slept."):
        wish = '{"q": "The cat sat on the moon"}'.removeprefix
        reply = scripted_reply(compiled.guide(40, source=source), small_info, 40, wish)
        assert json.loads(reply.text)["q"].startswith("The cat")
        assert json.loads(reply.text)["q"] in source


def test_a_text_with_nothing_to_quote_and_a_misused_keyword_are_refused(small_info):
    with pytest.raises(RequestError, match="no span of the request's text"):
        compile_constraint(small_info, json_schema=QUOTE | {"pattern": r"\d"}).guide(50, source="No digits.")
    with pytest.raises(RequestError, match=r"x-quote at #/x-quote is \"yes\""):
        compile_constraint(small_info, json_schema=STRING | {"x-quote": "yes"})


@pytest.mark.parametrize(
    ("schema", "cause"),
    [
        ({"type": "array", "items": STRING, "x-quote": True}, "x-quote at # is not on a string"),
        ({"type": "array", "contains": {"$ref": "#/$defs/q"}, "$defs": {"q": QUOTE}}, "under the contains at #"),
    ],
)
def test_a_quote_that_would_not_be_enforced_is_refused(schema, cause, small_info):
    with pytest.raises(RequestError, match=cause):
        compile_constraint(small_info, json_schema=schema)


def test_a_quote_holds_beside_a_reference_in_an_old_draft(small_info):
    schema = record(q={"$ref": "#/definitions/text", "x-quote": True}) | {"definitions": {"text": STRING}}
    compiled = compile_constraint(
        small_info, json_schema=schema | {"$schema": "http://json-schema.org/draft-07/schema#"}
    )
    reply = scripted_reply(compiled.guide(20, source="The cat."), small_info, 20, '{"q": "nope"}'.removeprefix)
    assert json.loads(reply.text)["q"] in "The cat."


def test_no_cache_keeps_a_requests_text(small_info):
    source = SourceText(TEXTS)
    kept = weakref.ref(source)
    compiled = compile_constraint(small_info, json_schema=QUOTE | {"minLength": 3})
    random_reply(compiled.for_request(source).new_guide(30), small_info, 30, seed=0)
    del source
    gc.collect()
    assert kept() is None
