"""If the model's free reply would be valid and fit, the guided one has the same values. Else the reply says so."""

import json
import random

import numpy as np
import pytest

from benchmarks.guiding import passes_unchanged
from endstop.guidance import compile_constraint
from endstop.guidance.compiled import CompiledConstraint
from endstop.guidance.compiler import run_compiler
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import RequestError
from tests.guidance.driving import assert_valid, compact, random_replies, scripted_reply
from tests.guidance.schema.test_keywords import INTEGER, STRING, record
from tests.guidance.schema.writers import spell, write_as_wanted

NUMBER = {"type": "number"}
TEXTS = ["", "São Paulo", 'a "b" \\ c/d', "line\nbreak\t\x01\x7f", "🦜 北京", "<b>&'", " - 1 ", "null"]
NUMBERS = [0, -1, 7, -62.1, 19.99, 5e-05, 1.5e300, -3e-9, 1234567890123]


def random_case(rng, depth):
    """Returns a schema and a valid value for it."""
    kinds = ["string", "enum", "pattern", "length", "number", "bounded", "integer", "nullable", "boolean"]
    text, number = rng.choice(TEXTS), rng.choice(NUMBERS)
    match rng.choice(kinds + ["array", "object", "object"] * 3 * (depth > 0)):
        case "string":
            return STRING, text
        case "enum":
            return {"enum": rng.sample(TEXTS, 3) + [text, number]}, rng.choice([text, number])  # noqa: RUF005
        case "pattern":
            return STRING | {"pattern": r"^[a-zé/😀-😏]+\n?$"}, rng.choice(["café", "a/b", "😀😎\n"])
        case "length":
            return STRING | {"minLength": len(text), "maxLength": len(text)}, text
        case "number":
            return NUMBER, number
        case "bounded":
            return NUMBER | {"minimum": min(0, 2 * number), "maximum": max(1, 2 * number)}, number
        case "integer":
            return INTEGER | {"minimum": -1234, "exclusiveMaximum": 567}, rng.randrange(-1234, 567)
        case "nullable":
            return STRING | {"nullable": True}, rng.choice([None, text])
        case "boolean":
            return {"type": "boolean"}, rng.random() < 0.5
        case "array":
            cases = [random_case(rng, depth - 1) for _ in range(rng.randrange(1, 4))]
            items = [value for _, value in cases][: rng.randrange(4)]
            return {"type": "array", "items": {"anyOf": [schema for schema, _ in cases]}}, items
    cases = {key: random_case(rng, depth - 1) for key in rng.sample(["a", "name", "names", "é", 'q"', "x/y"], 4)}
    required = [key for key in cases if rng.random() < 0.5]
    keys = list(required)
    for key in cases:
        if key not in required and rng.random() < 0.7:
            keys.insert(rng.randrange(len(keys) + 1), key)
    schema = {"type": "object", "properties": {key: each for key, (each, _) in cases.items()}, "required": required}
    return schema | rng.choice([{}, {"additionalProperties": False}]), {key: cases[key][1] for key in keys}


@pytest.mark.parametrize("seed", range(8))
def test_whatever_valid_document_the_model_wants_passes_token_for_token(seed, info):
    rng = random.Random(seed)
    for _ in range(20):
        schema, value = random_case(rng, 3)
        guide, text = compile_constraint(info, json_schema=schema).guide(5000), spell(value, rng)
        assert json.loads(text) == value
        for token_id in info.encode(text.encode()):
            assert guide.mask()[token_id], (schema, text, info.content[token_id])
            assert guide.accept(token_id), (schema, text, info.content[token_id])
        assert (guide.is_complete, guide.closed_at, guide.fallback) == (True, [], None)


@pytest.mark.parametrize("style", ["flexible", "compact", "spaced"])
@pytest.mark.parametrize(
    "layout", [{}, {"indent": 2}, {"separators": (",", ":")}], ids=["spaced", "indented", "compact"]
)
def test_no_style_and_no_jump_changes_a_value(style, layout, small_info):
    rng = random.Random(f"{style} {layout}")
    for _ in range(20):
        schema, value = random_case(rng, 2)
        guide = compile_constraint(small_info, json_schema=schema, json_style=style).guide(5000)
        text = json.dumps(value, ensure_ascii=False, **layout).replace("\x7f", "\\u007f")
        reply = write_as_wanted(guide, small_info, text, jumps=True)
        assert (json.loads(reply), guide.closed_at) == (value, [])
        if style != "flexible":
            separators = (",", ":") if style == "compact" else None
            assert reply == json.dumps(value, ensure_ascii=False, separators=separators).replace("\x7f", "\\u007f")


@pytest.mark.parametrize("layout", [{}, {"indent": 4}, {"indent": "\t"}, {"separators": (",", ":")}])
def test_forced_text_follows_the_style_that_the_model_has_shown(layout, small_info):
    point = record(first_key=INTEGER, second_key=INTEGER)
    schema, value = record(a=INTEGER, long_name=INTEGER, b=point, c=point), {"first_key": 1, "second_key": 2}
    text = json.dumps({"a": 1, "long_name": 2, "b": value, "c": value}, **layout)
    compiled = compile_constraint(small_info, json_schema=schema)
    assert write_as_wanted(compiled.guide(500), small_info, text, jumps=True) == text
    guide = compiled.guide(500, prefill=text[: text.index('"c"') + 1])
    forced = b"".join(small_info.content[each] for each in guide.take_forced(500)).decode()
    assert forced.rstrip('": ').endswith("first_key")
    assert text[text.index('"c"') + 1 :].startswith(forced)


def test_a_model_that_loves_whitespace_is_bounded_and_gets_its_values_written(small_info):
    schema, value = record(name=STRING, tags={"type": "array", "items": INTEGER}), {"name": "Ada", "tags": [1, 2]}
    for blank in (" ", "\n"):
        guide, text = compile_constraint(small_info, json_schema=schema).guide(60), b""
        scores = np.zeros(small_info.vocab_size)
        while not guide.is_finished:
            scores[:] = 0
            rest = compact(value).encode()[len(b"".join(text.split())) :]
            scores[small_info.speller.token_for(rest[:1])] = 1
            scores[small_info.speller.token_for(blank.encode())] = 0 if text.count(b'"') % 2 else 2
            while not guide.accept(token_id := int(np.where(guide.mask(), scores, -1).argmax())):
                pass
            text += small_info.content[token_id]
        assert (json.loads(text), guide.closed_at) == (value, [])


def test_an_optional_property_may_come_late_and_required_ones_keep_their_order(small_info):
    schema = {"type": "object", "properties": dict.fromkeys(["why", "offset", "limit", "answer"], INTEGER)}
    schema["required"] = ["answer", "why"]
    compiled = compile_constraint(small_info, json_schema=schema)
    assert passes_unchanged(compiled, '{"limit": 1, "why": 2, "answer": 3, "offset": 4, "more": 5}')
    for text in ('{"answer": 1, "why": 2}', '{"why": 1, "why": 1, "answer": 2}', '{"more": 5, "why": 1, "answer": 2}'):
        assert not passes_unchanged(compiled, text)
    inviting = compile_constraint(small_info, json_schema=schema | {"additionalProperties": INTEGER})
    assert passes_unchanged(inviting, '{"more": 5, "why": 1, "answer": 2}')


@pytest.mark.parametrize("count", [3, 70])
def test_a_tools_arguments_come_in_any_order(count, info):
    schema = record(**{f"key{index}": INTEGER for index in range(count)})
    constraint = Constraint("schema", json.dumps(schema), keeps_order=False)
    compiled = CompiledConstraint(constraint, run_compiler(constraint, None), info)
    assert passes_unchanged(compiled, json.dumps(dict.fromkeys(reversed(schema["required"]), 1)))
    for reply in random_replies(compiled, spares=(0, 30), seeds=1):
        assert_valid(reply.text, schema)


@pytest.mark.parametrize(
    ("schema", "wanted", "value", "closed_at"),
    [
        (INTEGER, "1.5e3", 1, ["/n"]),
        (NUMBER | {"enum": [0.5, 1, 1.5]}, "1.0", 1, []),
        ({"anyOf": [{"const": 5}, {"const": 5.5}]}, "5.0", 5, []),
        (NUMBER | {"multipleOf": 1}, "0.5e1", 0, ["/n"]),
        (INTEGER, "5e3", 5, ["/n"]),
        (NUMBER | {"minimum": 0, "maximum": 1}, "5e-4", 0.0005, []),
        (NUMBER | {"multipleOf": 0.01}, "19.99", 19.99, []),
    ],
)
def test_a_number_keeps_its_value_or_is_flagged(schema, wanted, value, closed_at, small_info):
    guide, text = compile_constraint(small_info, json_schema=record(n=schema)).guide(50), f'{{"n": {wanted}}}'
    reply = scripted_reply(guide, small_info, 50, lambda written: text.removeprefix(written), second_wish="0")
    assert (json.loads(reply.text), reply.closed_at) == ({"n": value}, closed_at)


def test_a_space_that_the_budget_denies_does_not_turn_a_digit_into_null(small_info):
    maybe, value = {"type": ["number", "null"]}, {"a": 3, "b": 4, "c": 5}
    compiled = compile_constraint(small_info, json_schema=record(a=maybe, b=maybe, c=maybe))
    space, null = (small_info.speller.token_for(each) for each in (b" ", b" null"))
    for budget in range(19, 34):
        guide, text = compiled.guide(budget), b""
        while not guide.is_finished:
            scores = np.zeros(small_info.vocab_size)
            scores[small_info.encode(compact(value).encode()[len(text.replace(b" ", b"")) :])[:1]] = 1
            if text.endswith(b":"):
                scores[[space, null]] = 3, 2
            while not guide.accept(token_id := int(np.where(guide.mask(), scores, -1).argmax())):
                pass
            text += small_info.content[token_id]
        assert json.loads(text) == value


@pytest.mark.parametrize(
    ("schema", "value"),
    [
        (STRING | {"format": "ipv6"}, "::ffff:192.168.1.5"),
        (STRING | {"format": "hostname"}, "web--01.internationalbusinessmachines.de"),
        (STRING | {"format": "email"}, "a@internationalbusinessmachines.com"),
        ({"enum": [{"a": 1, "b": 2}, {"a": 2, "b": 1}]}, {"b": 2, "a": 1}),
    ],
)
def test_an_unusual_but_valid_value_passes(schema, value, small_info):
    assert_valid(compact(value), schema)
    assert passes_unchanged(compile_constraint(small_info, json_schema=schema), compact(value))


def test_whitespace_does_not_lose_an_ending_that_was_hard_to_find(small_info):
    some_key = {"type": "object", "not": {"patternProperties": {"k": {"not": STRING | {"pattern": "42"}}}}}
    compiled = compile_constraint(small_info, json_schema=some_key)
    assert passes_unchanged(compiled, json.dumps({"k": "42"}, indent=2))


def test_a_number_that_only_an_exponent_brings_into_range_is_flagged(small_info):
    schema = record(n=NUMBER | {"minimum": 0, "maximum": 5})
    guide = compile_constraint(small_info, json_schema=schema).guide(20)
    reply = scripted_reply(guide, small_info, 20, lambda written: '{"n": 8}'.removeprefix(written))
    assert_valid(reply.text, schema)
    assert "/n" in reply.closed_at


@pytest.mark.parametrize(
    "schema",
    [
        STRING | {"nullable": True},
        STRING | {"enum": ["a"], "nullable": True},
        {"const": "a", "nullable": True},
        {"allOf": [{"$ref": "#/$defs/text"}], "nullable": True},
        {"$ref": "#/$defs/text", "nullable": True},
        {"anyOf": [STRING], "nullable": True},
        {"if": True, "then": STRING, "nullable": True},
    ],
)
def test_nullable_admits_null_and_nothing_else(schema, small_info):
    compiled = compile_constraint(small_info, json_schema=record(nullable=schema) | {"$defs": {"text": STRING}})
    verdicts = [passes_unchanged(compiled, compact({"nullable": each})) for each in (None, "a", 1)]
    assert verdicts == [True, True, False]


@pytest.mark.parametrize("style", ["flexible", "compact"])
def test_a_prefill_is_the_beginning_of_the_document(style, info):
    schema, prefill = record(name=STRING, age=INTEGER), '{\n  "name": "Zoë",\n  "age":'
    compiled = compile_constraint(info, json_schema=schema, json_style=style)
    reply = scripted_reply(compiled.guide(3, prefill=prefill), info, 3, lambda written: "31}".removeprefix(written))
    assert (json.loads(prefill + reply.text), reply.closed_at) == ({"name": "Zoë", "age": 31}, [])
    assert compiled.guide(1, prefill=prefill + "31}").is_finished
    for wrong in ('{"age": ', "Here it is: ", '{"name": 7'):
        with pytest.raises(RequestError, match="no valid reply for this schema begins that way"):
            compiled.guide(50, prefill=wrong)


@pytest.mark.parametrize(
    "constraint",
    [
        {"regex": r"\(+1\)"},
        {"regex": r"\(+1\)(?<!0\))"},
        {"choice": ["((1)", "0"]},
        {"grammar": 'root ::= "(" x\nx ::= "(" x ")" | "1"'},
        {"grammar": 'start: "(" x\nx: "(" x ")" | "1"\n%ignore " "'},
    ],
)
def test_a_prefill_begins_any_other_constraint_too(constraint, small_info):
    compiled = compile_constraint(small_info, **constraint)
    assert scripted_reply(compiled.guide(2, prefill="(("), small_info, 2, "1)".removeprefix).text == "1)"
    with pytest.raises(RequestError, match="begins that way"):
        compiled.guide(9, prefill="x")
