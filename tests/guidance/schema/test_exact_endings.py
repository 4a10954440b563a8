"""Far from the end of its budget, a guide trusts an ending that no validator has seen. So each must be valid."""

import contextlib
import json
import random

import numpy as np
import pytest

from benchmarks.guiding import passes_unchanged, random_reply
from endstop.guidance import compile_constraint
from endstop.guidance.json_tokens import may_be_in_json
from endstop.guidance.schema.formats import FORMATS
from endstop.guidance.schema.items import NO_ITEMS
from endstop.guidance.schema.state import JsonState
from endstop.guidance.schema.validator import Validator
from endstop.protocol.errors import RequestError
from tests.guidance.driving import assert_valid, compact
from tests.guidance.schema.random_schemas import random_schema

AMPLE = 100_000
DRAFT_4, DRAFT_7 = "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"
STRING, INTEGER = {"type": "string"}, {"type": "integer"}


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def random_walk(guide, info, rng, length):
    """Yields the text after each token of a random reply."""
    is_plain, text = np.isin(info.first_bytes, list(b'",:]}[{\\')) | (info.lengths == 1), b""
    while length and not guide.is_finished:
        mask = guide.mask()
        options = np.flatnonzero(mask & is_plain if rng.random() < 0.7 and (mask & is_plain).any() else mask)
        if guide.accept(token_id := int(options[rng.randrange(len(options))])):
            text, length = text + info.content[token_id], length - 1
            yield text


def check_exact_endings(compiled, schema, rng, length=40):
    """Returns how many exact endings a random reply met, each of which both validators have passed."""
    guide, count = compiled.guide(AMPLE), 0
    for text in random_walk(guide, compiled.info, rng, length):
        if (ending := guide._state.exact_ending) is not None:
            assert_valid((text + ending).decode(), schema)
            assert guide._state.tools.validator.accepts(text + ending), (schema, text + ending)
            count += 1
    return count


@pytest.mark.parametrize("seed", range(6))
def test_exact_endings_are_valid_under_random_schemas(seed, tiny_info):
    rng, count = random.Random(seed), 0
    for _ in range(40):
        schema, style = random_schema(rng, 3), rng.choice(["flexible", "compact", "spaced"])
        try:
            compiled = compile_constraint(tiny_info, json_schema=schema, json_style=style)
        except RequestError:
            continue
        count += check_exact_endings(compiled, schema, rng)
    assert count > 100


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"indent": "\t", "separators": (" , ", " : ")}])
def test_whitespace_and_free_text_leave_endings_valid_and_masks_as_llguidance_has_them(layout, small_info):
    """The guide does not show such tokens to its matcher. The one beside it sees them all."""
    row = record(n=INTEGER | {"minimum": 10}, code=STRING | {"pattern": "^a.*b"}, note=STRING, tags={"items": STRING})
    schema = record(rows={"items": row, "uniqueItems": True, "minItems": 2}, done={"type": "boolean"})
    rows = [{"n": n, "code": "a to b and on", "note": 'Say "é",\n\\ twice ', "tags": ["", " x "]} for n in (10, 125)]
    compiled = compile_constraint(small_info, json_schema=schema)
    guide, matcher, text = compiled.guide(AMPLE), compiled._matchers().take(), b""
    ours, theirs = np.zeros((2, small_info.num_words), np.int32)
    for token_id in small_info.encode(json.dumps({"rows": rows, "done": True}, **layout).encode()):
        guide.fill_bitmask(ours)
        matcher.write_mask(theirs, small_info.content_bits)
        assert (ours == theirs).all(), text
        assert guide.accept(token_id)
        matcher.consume(token_id)
        text += small_info.content[token_id]
        if (ending := guide._state.exact_ending) is not None:
            assert_valid((text + ending).decode(), schema)
    assert guide.is_complete


def test_an_abridged_document_gets_the_verdict_of_the_whole(tiny_info, monkeypatch):
    verdicts, is_ending = [], JsonState.is_ending

    def compare(state, candidate):
        verdicts.append(state.tools.validator.accepts(state.position.text() + candidate))
        assert is_ending(state, candidate) == verdicts[-1], (schema, state.position.text(), candidate)
        return verdicts[-1]

    monkeypatch.setattr("endstop.guidance.schema.state._MAX_UNABRIDGED_BYTES", 0)
    monkeypatch.setattr(JsonState, "is_ending", compare)
    rng = random.Random(0)
    for seed in range(60):
        item = {"oneOf": [random_schema(rng, 1), random_schema(rng, 1), {"items": INTEGER, "maxLength": 2}]}
        schema = record(n=INTEGER, a={"items": item, "minItems": 2}, b=random_schema(rng, 2))
        with contextlib.suppress(RequestError):
            compiled = compile_constraint(tiny_info, json_schema=schema)
            random_reply(compiled.guide(budget := compiled.required_tokens + 60), tiny_info, budget, seed)
    assert {*verdicts} == {True, False}


@pytest.mark.parametrize("name", FORMATS)
def test_exact_endings_are_valid_in_each_format(name, tiny_info):
    schema, rng = {"type": "string", "format": name}, random.Random(0)
    compiled = compile_constraint(tiny_info, json_schema=schema)
    count = sum(check_exact_endings(compiled, schema, rng) for _ in range(3))
    assert bool(count) == (name not in {"hostname", "idn-hostname", "regex"})


@pytest.mark.parametrize(
    ("schema", "valid", "invalid"),
    [
        ({"items": INTEGER, "uniqueItems": True}, "[1,2,12]", "[1,2,1]"),
        ({"items": {"type": "number"}, "uniqueItems": True}, "[1,1.5]", "[1,1.0]"),
        ({"items": {}, "uniqueItems": True}, '[1,true,"1"]', '[{"a":1,"b":2},{"b":2,"a":1}]'),
        ({"items": STRING, "uniqueItems": True}, '["a","ab"]', r'["é","\u00e9"]'),
        ({"items": {"oneOf": [INTEGER, {"minimum": 2}]}}, "[1,2.5]", "[1,3]"),
        ({"items": {"oneOf": [record(k={"const": "a"}), record(k=STRING)]}}, '[{"k":"b"}]', '[{"k":"a"}]'),
        ({"items": {"not": {"items": INTEGER}}}, '[["a"]]', "[[1]]"),
        ({"patternProperties": {"^a": INTEGER, "b$": {"minimum": 5}}}, '{"ab":7}', '{"ab":1}'),
        (
            {"patternProperties": {"^a": {"type": "array", "items": INTEGER}, "s$": {"maxItems": 120}}},
            compact({"as": [*range(1000, 1120)]}),
            compact({"as": [*range(1000, 1121)]}),
        ),
        ({"items": {"oneOf": [STRING | {"not": {"format": "date"}}, STRING]}}, "[]", '["abc"]'),
        ({"items": {"$id": "a", "$schema": DRAFT_7, "prefixItems": [{}], "items": INTEGER}}, "[[1,2]]", '[["a",1]]'),
        ({"items": {"contains": INTEGER, "maxContains": 1}}, '[[1,"a"]]', "[[1,2]]"),
        ({"items": STRING | {"pattern": r"\bb"}}, '["b a"]', '["ab"]'),
        ({"items": STRING | {"format": "email"}}, '["a@b.cd"]', f'["{".".join(["a" * 30] * 3)}@b.cd"]'),
        ({"$schema": DRAFT_7, "prefixItems": [{}], "items": INTEGER}, "[1,2]", '["a",2]'),
        ({"$schema": DRAFT_7, "items": STRING | {"contentEncoding": "base64"}}, '[""]', '["!"]'),
        ({"$schema": DRAFT_4, "items": {"oneOf": [{"const": 1}, INTEGER], "minimum": 9}}, "[]", "[9]"),
    ],
)
def test_what_the_shapes_leave_out_is_still_refused(schema, valid, invalid, small_info):
    compiled = compile_constraint(small_info, json_schema=schema)
    assert passes_unchanged(compiled, valid, AMPLE)
    assert not passes_unchanged(compiled, invalid, AMPLE)


@pytest.mark.parametrize(
    "item",
    [
        record(id=INTEGER, name=STRING | {"maxLength": 30}, at=STRING | {"format": "date"}),
        {"oneOf": [record(id={"const": -1}), record(id=INTEGER | {"minimum": 0}, name=STRING, at=STRING)]},
        {"properties": {"id": INTEGER}, "patternProperties": {"^[a-z]+$": {"type": ["string", "integer"]}}},
    ],
)
@pytest.mark.parametrize("is_unique", [False, True])
def test_a_long_document_is_not_validated_at_each_token(item, is_unique, small_info, monkeypatch):
    compiled = compile_constraint(small_info, json_schema={"items": item, "uniqueItems": is_unique})
    text = compact([{"id": 1000 + index, "name": f"Item {index}", "at": "2024-02-29"} for index in range(80)])
    validated, accepts = [], Validator.accepts
    monkeypatch.setattr(Validator, "accepts", lambda self, text: validated.append(text) or accepts(self, text))
    assert passes_unchanged(compiled, text, AMPLE)
    assert len(validated) <= 3


def test_the_reply_is_the_same_as_with_a_search_at_each_token(small_info, monkeypatch):
    """The budgets reach from where every token needs a search to where none does."""
    schema = record(title=STRING, tags={"items": STRING, "minItems": 1}, n=INTEGER, inner=record(a=STRING, b=STRING))
    compiled = compile_constraint(small_info, json_schema=schema)
    words = "one two three four five six seven eight nine ten " * 6
    wanted = json.dumps({"title": words, "tags": [words, "x"], "n": 12345, "inner": {"a": words, "b": "end"}})
    token_ids = small_info.encode(wanted.encode())

    def num_taken(budget):
        guide = compiled.guide(budget)
        return next((index for index, each in enumerate(token_ids) if not guide.accept(each)), len(token_ids))

    budgets = range(compiled.required_tokens, len(token_ids) + 200, 7)
    counts = list(map(num_taken, budgets))
    monkeypatch.setattr(JsonState, "_exact_ending_at", lambda *_: None)
    assert counts == list(map(num_taken, budgets))
    assert counts[0] < counts[-1] == len(token_ids)


@pytest.mark.parametrize("schema", [{"enum": [100, 50, 5]}, {"anyOf": [INTEGER | {"minimum": 10}, {"const": 5}]}])
def test_a_number_that_is_the_whole_document_may_end_although_it_could_go_on(schema, small_info):
    assert passes_unchanged(compile_constraint(small_info, json_schema=schema), "5", AMPLE)


def test_a_budget_can_be_cut_to_the_cheapest_ending_and_not_only_to_the_exact_one(small_info):
    schema = {"anyOf": [record(**{f"field_{index}": STRING for index in range(30)}), record(error=STRING)]}
    guide = compile_constraint(small_info, json_schema=schema).guide(AMPLE)
    guide.replay(small_info.encode(b'{"'))
    assert guide.set_budget(10) == 10


@pytest.mark.parametrize(
    "item",
    [
        {"type": "object", "patternProperties": {"^a": INTEGER, "a$": STRING}, "additionalProperties": False},
        {
            "type": "array",
            "items": record(a={"type": "boolean"}, b={"type": "boolean"}) | {"required": ["b"], "minProperties": 2},
            "uniqueItems": True,
            "minItems": 2,
        },
    ],
)
def test_unique_items_that_the_guide_fills_in_are_valid(item, small_info):
    schema = {"properties": {"x": {"type": "array", "items": item, "uniqueItems": True, "minItems": 2}}}
    guide = compile_constraint(small_info, json_schema=schema).guide(AMPLE)
    begun = "".join(text for text in ['{"', "x", '":'] if guide.accept(*small_info.encode(text.encode())))
    reply = random_reply(guide, small_info, guide.set_budget(0), seed=0)
    assert_valid(begun + reply.text, schema)


def test_a_fault_in_the_exact_endings_cannot_finish_a_wrong_document(small_info, monkeypatch):
    monkeypatch.setattr("endstop.guidance.schema.exactness._is_exact", lambda *_: True)
    compiled = compile_constraint(small_info, json_schema={"items": {"not": {"items": INTEGER}}})
    assert passes_unchanged(compiled, '[["a"]]', AMPLE)
    assert not passes_unchanged(compiled, "[[1]]", AMPLE)


def test_sets_of_items_that_share_a_beginning_stay_apart():
    shared = NO_ITEMS.plus("a").plus("b")
    one, other = shared.plus("c"), shared.plus("d").plus("c")
    assert [list(each.listed()) for each in (NO_ITEMS, shared, one, other)] == [[], [*"ab"], [*"abc"], [*"abdc"]]
    assert not shared.has("c")
    assert not one.has("d")


def test_no_piece_of_a_json_text_is_kept_from_the_masks():
    value = {"a\n": [1.5e-7, -2e30, True, False, None, {}, [[]], 'q"\\/é\x01'], "": {"k": "]},:"}}
    for options in ({}, {"indent": "\t"}, {"separators": (" ,\r\n", " :")}, {"ensure_ascii": False}):
        text = json.dumps(value, **options).encode()
        pieces = (text[start:end] for end in range(len(text) + 1) for start in range(max(0, end - 24), end))
        assert all(map(may_be_in_json, pieces))
    assert not any(map(may_be_in_json, [b";\n", b"):\n", b"\tif", b"\x00"]))
