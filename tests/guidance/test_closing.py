"""What a model with a mind of its own gets to say, and what the reply admits to."""

import json
import math
import re

import pytest

from benchmarks.guiding import passes_unchanged, random_reply
from endstop.guidance import compile_constraint
from tests.guidance.driving import assert_valid, compact, scripted_reply

PERSON = {
    "type": "object",
    "properties": {"summary": {"type": "string"}, "name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["summary", "name", "age"],
    "additionalProperties": False,
}
ADA = {"summary": "She wrote the first program. " * 12, "name": "Ada Lovelace", "age": 36}
REVIEW = {
    "type": "object",
    "properties": {
        "criteria": {"type": "array", "items": {"type": "string"}, "minItems": 1},
        "a/b": {"type": "string"},
    },
    "required": ["criteria", "a/b"],
}


def author_of(document):
    """Goes on with the document from the last key written, whatever became of the earlier values."""
    whole = compact(document)

    def wish(text):
        start = max((text.rfind(f'"{key}"') for key in document), default=-1)
        if start < 0:
            return whole.removeprefix(text)
        rest = whole[whole.index(re.match(r'"[^"]*"', text[start:])[0]) :]
        return rest.removeprefix(text[start:]) if rest.startswith(text[start:]) else '","'

    return wish


def reply_to(schema, document, info, budget, **options):
    reply = scripted_reply(
        compile_constraint(info, json_schema=schema).new_guide(budget, **options), info, budget, author_of(document)
    )
    assert_valid(reply.text, schema)
    return json.loads(reply.text), reply.closed_at


@pytest.mark.parametrize("budget", range(32, 80, 9))
def test_a_long_first_value_is_cut_in_time_for_the_later_ones(budget, small_info):
    person, closed_at = reply_to(PERSON, ADA, small_info, budget)
    assert (person["name"], person["age"], closed_at) == ("Ada Lovelace", 36, ["/summary"])
    assert ADA["summary"].startswith(person["summary"])
    assert len(small_info.encode(person["summary"].encode())) >= budget - 31


def test_with_no_room_kept_the_later_values_are_filled_in_and_flagged(small_info):
    person, closed_at = reply_to(PERSON, ADA, small_info, 40, keeps_reserve=False)
    assert (person["name"], closed_at) == ("", ["/summary", "/name", "/age"])


def test_exactly_the_values_that_differ_from_the_models_are_flagged(info):
    required = compile_constraint(info, json_schema=PERSON).required_tokens
    for budget in range(required, required + 40):
        person, closed_at = reply_to(PERSON, ADA, info, budget)
        assert closed_at == [f"/{key}" for key in ADA if person[key] != ADA[key]], person


def test_a_number_keeps_the_space_before_it_or_is_flagged(small_info):
    """Without its space, this model writes another number, as real ones do."""
    schema = {
        "type": "object",
        "properties": {"summary": {"type": "string"}, "age": {"type": "integer"}},
        "required": ["summary", "age"],
        "additionalProperties": False,
    }
    whole = json.dumps({"summary": ADA["summary"], "age": 7})

    def wish(text):
        _, key, age = text.partition('"age":')
        if key:
            return " 7}".removeprefix(age) if " 7}".startswith(age) else "}"
        return whole.removeprefix(text) if whole.startswith(text) else '","age":'

    compiled = compile_constraint(small_info, json_schema=schema)
    for num_spare in range(30):
        budget = compiled.required_tokens + num_spare
        reply = scripted_reply(compiled.new_guide(budget), small_info, budget, wish, second_wish='","')
        age, is_flagged = json.loads(reply.text)["age"], "/age" in reply.closed_at
        assert is_flagged == (age != 7), reply.text
        assert age == 7 or num_spare < 7, reply.text  # with less, closing the summary takes all of the age's share


def test_a_list_that_is_cut_is_flagged_and_gets_no_empty_item(small_info):
    document = {"criteria": ["clear and simple"] * 30, "a/b": "It is good " * 30}
    for budget in range(24, 44):
        review, closed_at = reply_to(REVIEW, document, small_info, budget)
        assert all(review["criteria"])
        assert review["a/b"].startswith("It is good")
        assert re.fullmatch(r"(/criteria(/\d+)? )+/a~1b( )?", " ".join(closed_at)), closed_at


def test_an_ample_budget_changes_nothing(small_info):
    assert reply_to(PERSON, ADA, small_info, 200) == (ADA, [])
    compiled = compile_constraint(small_info, json_schema=REVIEW)
    for seed in range(10):
        unlimited, ample = (
            random_reply(compiled.new_guide(budget), small_info, 300, seed) for budget in (math.inf, 1000)
        )
        assert ample == unlimited


def test_a_document_passes_at_its_own_length_when_no_room_is_kept(info):
    token_ids = info.encode(compact(ADA).encode())
    compiled = compile_constraint(info, json_schema=PERSON)
    assert passes_unchanged(compiled, compact(ADA), len(token_ids), keeps_reserve=False)


@pytest.mark.parametrize(("schema", "offered"), [(PERSON, b'":"'), (REVIEW, b'["')])
def test_a_model_cannot_stop_halfway_through_forced_punctuation(schema, offered, small_info):
    """It would be after a space, and without one it writes an empty value."""
    guide = compile_constraint(small_info, json_schema=schema, json_style="compact").new_guide(100)
    guide.take_forced(100)
    for token_id in guide.mask().nonzero()[0]:
        fork = guide.fork()
        written = [token_id] if fork.accept(token_id) else fork.mask().nonzero()[0]  # or its twin with no space
        assert {small_info.content[each][: len(offered)] for each in written} == {offered}


def test_a_guide_that_replays_some_tokens_is_where_the_first_guide_was(small_info):
    compiled = compile_constraint(small_info, json_schema=PERSON)
    whole = scripted_reply(compiled.new_guide(40), small_info, 40, author_of(ADA))
    for count in range(len(whole.token_ids)):
        guide, done = (
            compiled.new_guide(40),
            b"".join(small_info.content[each] for each in whole.token_ids[:count]).decode(),
        )
        guide.replay(whole.token_ids[:count])
        rest = scripted_reply(guide, small_info, 40 - count, lambda text, done=done: author_of(ADA)(done + text))
        assert done + rest.text == whole.text


@pytest.mark.parametrize("budget", range(8, 30))
def test_an_array_that_loses_members_is_always_listed(budget, small_info):
    item = {"properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}
    guide, whole = (
        compile_constraint(small_info, json_schema={"items": item}).new_guide(budget),
        compact([{"a": 1}] * 20),
    )
    reply = scripted_reply(
        guide, small_info, budget, lambda text: whole.removeprefix(text) if text[-1:] != "}" else "]"
    )
    assert len(json.loads(reply.text)) < 20
    assert "" in reply.closed_at
