"""Each schema with an instance that must get through, and random replies that `jsonschema` must accept."""

import datetime
import decimal
import enum
import json
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from benchmarks.guiding import passes_unchanged
from endstop.guidance import compile_constraint
from endstop.guidance.schema.formats import FORMATS
from endstop.protocol.errors import RequestError
from tests.guidance.driving import assert_valid, compact, random_replies

INTEGER, STRING, BOOLEAN = {"type": "integer"}, {"type": "string"}, {"type": "boolean"}
DRAFT_4, DRAFT_7 = "http://json-schema.org/draft-04/schema#", "http://json-schema.org/draft-07/schema#"
DRAFT_2019 = "https://json-schema.org/draft/2019-09/schema"


def record(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: Annotated[int, pydantic.Field(gt=0, le=9)]


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    colours: set[Colour]


class Owner(pydantic.BaseModel):
    id: uuid.UUID
    born: datetime.date
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    place: tuple[float, float]
    wealth: decimal.Decimal
    scores: dict[str, int]
    friend: "Owner | None" = None


OWNER = {"id": str(uuid.UUID(int=7)), "born": "2024-02-29", "pet": {"kind": "dog", "colours": ["green", "red"]}}
OWNER |= {"place": [1.5, -2], "wealth": "12.50", "scores": {"a": 1, "b": 2}, "friend": None}
ZOD = record(a=STRING | {"minLength": 1}, b={"$ref": "#/properties/a"}, c={"anyOf": [{"not": {}}, INTEGER]})
TREE = record(value=INTEGER, children={"type": "array", "items": {"$ref": "#"}})
EXPRESSION = {"anyOf": [record(left={"$ref": "#"}, right={"$ref": "#"}), record(a_rather_long_name=INTEGER)]}

CASES = {
    "anything": (True, [{"a": None}, 1.5]),
    "json mode": ({"type": "object"}, {"a": [1, {"b": 'é\n"\\'}], "": True}),
    "empty properties": ({"type": "object", "properties": {}, "additionalProperties": False}, {}),
    "pydantic": (Owner.model_json_schema(), OWNER | {"friend": OWNER}),
    "zod": (ZOD | {"$schema": DRAFT_7}, {"a": "x", "b": "y", "c": 1}),
    "recursion": (TREE, {"value": 1, "children": [{"value": 2, "children": []}]}),
    "recursion first": (EXPRESSION, {"left": {"a_rather_long_name": 1}, "right": {"a_rather_long_name": 2}}),
    "anchor": ({"$defs": {"a": {"$anchor": "n", **INTEGER}}, "type": "array", "items": {"$ref": "#n"}}, [1]),
    "dynamic": ({"$dynamicAnchor": "n", "type": "array", "items": {"$dynamicRef": "#n"}}, [[], [[]]]),
    "2019-09": (
        {"$schema": DRAFT_2019, "$recursiveAnchor": True, "type": "array", "items": {"$recursiveRef": "#"}},
        [[]],
    ),
    "draft 4": ({"$schema": DRAFT_4, **INTEGER, "minimum": 5, "exclusiveMinimum": True, "maximum": 6}, 6),
    "old tuple": ({"$schema": DRAFT_7, "type": "array", "items": [STRING], "additionalItems": INTEGER}, ["a", 1]),
    "root number": ({"type": "number"}, -1.5e-7),
    "open interval": (record(x={"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}), {"x": 0.05}),
    "narrow interval": ({"type": "number", "minimum": -0.0031, "maximum": -0.003}, -0.00305),
    "huge": ({"type": "integer", "minimum": 10**25}, 10**26 + 1),
    "multiples": ({"type": "array", "items": {**INTEGER, "multipleOf": 17, "minimum": 100}, "minItems": 1}, [1003]),
    "fractional multiples": (record(x={"type": "number", "multipleOf": 0.25, "exclusiveMinimum": 3}), {"x": 3.75}),
    "lengths": (record(x=STRING | {"minLength": 2, "maxLength": 5}), {"x": "🦜é\t"}),
    "long": (record(x=STRING | {"maxLength": 5000}), {"x": "word " * 900}),
    "long minimum": (STRING | {"minLength": 300}, "word " * 70),
    "chinese": ({"enum": ["北京", "上海", "北海"]}, "北海"),
    "mixed enum": ({"enum": [1, 2.5, 'a"b', None, False, [1, {"a": 2}], {"k": []}]}, [1, {"a": 2}]),
    "pattern": (STRING | {"pattern": r"\d{3}-[A-Z]", "minLength": 8}, "no 123-X!"),
    "lookahead": (STRING | {"pattern": r"^(?=.*\d)(?!.*x)[a-z\d]{4,}$"}, "abc1"),
    "unique": (
        {"type": "array", "items": {"enum": ["a", "b", "c"]}, "uniqueItems": True, "minItems": 3},
        ["c", "a", "b"],
    ),
    "unique records": (
        {"type": "array", "items": record(a=INTEGER), "uniqueItems": True, "minItems": 2},
        [{"a": 0}, {"a": 5}],
    ),
    "many unique records": (
        {"type": "array", "items": record(name=STRING), "uniqueItems": True, "minItems": 3},
        [{"name": "a"}, {"name": "b"}, {"name": "c"}],
    ),
    "every combination": (
        {"type": "array", "items": record(a=BOOLEAN, b=BOOLEAN), "uniqueItems": True, "minItems": 4},
        [{"a": a, "b": b} for a in (True, False) for b in (True, False)],
    ),
    "unique arrays": (
        {"type": "array", "items": {"type": "array", "items": BOOLEAN}, "uniqueItems": True, "minItems": 5},
        [[], [True], [False], [True, True], [False, True]],
    ),
    "large constant": ({"const": 6.022e23}, 6.022e23),
    "large constants": ({"enum": [-1.5e300, 10**30, 1e-30]}, -1.5e300),
    "contains in a closed tuple": (
        {"type": "array", "prefixItems": [INTEGER, STRING], "items": False, "contains": {"const": "x"}},
        [1, "x"],
    ),
    "contains only in the prefix": (
        record(a={"type": "array", "prefixItems": [STRING], "items": INTEGER, "contains": STRING | {"minLength": 2}}),
        {"a": ["ab", 1]},
    ),
    "line anchors": (STRING | {"pattern": r"(?m)^a$\n^b+$", "minLength": 6}, "so\na\nbb\n"),
    "cents": ({"type": "number", "multipleOf": 0.01, "minimum": 0.07}, 19.99),
    "unique free objects": (
        {"type": "array", "items": {"type": "object"}, "uniqueItems": True, "minItems": 3},
        [{}, {"a": 1}, {"a": 2}],
    ),
    "unique fractions": (
        {"type": "array", "items": {"type": "number", "minimum": 0, "maximum": 1}, "uniqueItems": True, "minItems": 14},
        [index / 20 for index in range(14)],
    ),
    "unique recursion": ({"type": "array", "items": {"$ref": "#"}, "uniqueItems": True}, [[], [[]]]),
    "contains": (
        {"type": "array", "items": INTEGER, "contains": {"minimum": 50}, "minContains": 2, "maxContains": 2},
        [1, 60, 70],
    ),
    "not": ({"type": "integer", "minimum": 0, "not": {"enum": [0, 1, 2]}}, 10),
    "not integer": ({"type": "number", "not": INTEGER}, 2.5),
    "oneOf": ({"type": "integer", "oneOf": [{"multipleOf": 3}, {"multipleOf": 5}]}, 10),
    "oneOf required": (
        {
            "type": "object",
            "properties": {"a": INTEGER, "b": INTEGER},
            "oneOf": [{"required": ["a"]}, {"required": ["b"]}],
        },
        {"b": 1},
    ),
    "oneOf loose": ({"oneOf": [{"type": "object", "properties": {key: STRING}} for key in "ab"]}, {"a": 1}),
    "allOf": (
        {"allOf": [{"properties": {"a": INTEGER}, "required": ["a"]}, {"properties": {"a": {"minimum": 7}}}]},
        {"a": 8},
    ),
    "if": (
        record(a={"type": "boolean"}, b=STRING)
        | {"if": {"properties": {"a": {"const": True}}}, "then": {"properties": {"b": {"minLength": 3}}}},
        {"a": True, "b": "abc"},
    ),
    "dependencies": (
        {"type": "object", "properties": {"a": INTEGER, "b": INTEGER}, "dependentRequired": {"a": ["b"]}},
        {"a": 1, "b": 2},
    ),
    "key patterns": (
        {
            "type": "object",
            "patternProperties": {r"^x-\w+$": INTEGER},
            "additionalProperties": False,
            "minProperties": 2,
        },
        {"x-a": 1, "x-b": 2},
    ),
    "key names": (
        {"type": "object", "propertyNames": {"enum": ["a", "bc"]}, "minProperties": 1, "maxProperties": 1},
        {"bc": 1},
    ),
    "undeclared but required": ({"type": "object", "required": ["a/b", "é"]}, {"a/b": 1, "é": 2}),
    "unevaluated": (
        {"allOf": [{"properties": {"a": INTEGER}}], "type": "object", "unevaluatedProperties": False},
        {"a": 1},
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_random_replies_are_valid_and_a_valid_instance_passes(name, info):
    schema, instance = CASES[name]
    assert_valid(compact(instance), schema)
    compiled = compile_constraint(info, json_schema=schema)
    for reply in random_replies(compiled):
        assert_valid(reply.text, schema)
    assert passes_unchanged(compiled, compact(instance))


@pytest.mark.parametrize("name", FORMATS)
def test_formats_are_enforced(name, info):
    schema = STRING | {"format": name}
    for reply in random_replies(compile_constraint(info, json_schema=schema), seeds=4):
        assert_valid(reply.text, schema)
        if version := re.fullmatch(r"uuid(\d)", name):  # pydantic's formats, for which jsonschema has no checker
            parsed = uuid.UUID(json.loads(reply.text))
            assert (parsed.variant, parsed.version) == (uuid.RFC_4122, int(version[1]))
        else:
            assert name in jsonschema.Draft202012Validator.FORMAT_CHECKER.checkers


@pytest.mark.parametrize(
    ("schema", "text"),
    [
        ({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}, "0"),
        ({"type": "array"}, "[1e999]"),
        ({"type": "array", "items": {"multipleOf": 7}}, "[9.219e65]"),
        ({"type": "object"}, '{"a":1,"a":2}'),
        (record(a=INTEGER) | {"additionalProperties": True}, '{"a":1,"\\u0061":"x"}'),
        (STRING | {"format": "date"}, '"2023-02-29"'),
        (STRING, '"\\ud800"'),
        ({"type": "array"}, "[" * 70 + "]" * 70),
        ({"type": "object"}, "{" + "\n" * 9 + "}"),
        (STRING, '"\\ud83dx"'),
        ({"multipleOf": 0.01}, "19.995"),
    ],
)
def test_near_misses_do_not_pass(schema, text, small_info):
    assert not passes_unchanged(compile_constraint(small_info, json_schema=schema), text)


@pytest.mark.parametrize("pattern", [r"^[\w-.]+/[.-\w]+$", r"^[\p{L}-.\d]+/[\s-.a-z]+$", r"^\uD83E\uDD9C?[a-z./-]+$"])
def test_a_pattern_that_javascript_takes_works_for_values_and_for_keys(pattern, small_info):
    schema = {"type": "object", "patternProperties": {pattern: STRING | {"pattern": pattern}}}
    compiled = compile_constraint(small_info, json_schema=schema | {"additionalProperties": False})
    assert passes_unchanged(compiled, compact({"a-b/c.d": "e.f/g-h"}))
    assert not passes_unchanged(compiled, compact({"a-b/c.d": "e,f/g"}))


def test_spaced_json_is_what_json_dumps_writes(info):
    compiled = compile_constraint(info, json_schema=TREE, json_style="spaced")
    for reply in random_replies(compiled):
        assert reply.text.replace("-0", "0") == json.dumps(json.loads(reply.text))


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (False, "false at #"),
        (record(a={"type": "strng"}), "type at #/properties/a/type"),
        (record(a=STRING | {"minLength": -1}), "minLength at #/properties/a/minLength"),
        (record(a=INTEGER | {"minimum": 3, "maximum": 2}), "minimum, maximum at #/properties/a"),
        (record(a={"enum": []}), "enum at #/properties/a"),
        (record(a=STRING | {"pattern": "("}), 'pattern "(" at #/properties/a/pattern'),
        (record(a=STRING | {"pattern": r"(a)\1"}), "at #/properties/a/pattern cannot be used: a reference to a group"),
        (record(a={"$ref": "#/$defs/none"}), "$ref at #/properties/a/$ref"),
        (record(a={"$ref": "urn:example:elsewhere"}), "none is fetched"),
        (record(a={"$ref": "#"}), "recurs for ever"),
        ({"$ref": "#"}, "$ref at # leads back to itself"),
        ({"type": "array", "minItems": 10**9}, "minItems at #/minItems"),
        ({"type": "array", "items": {"type": "boolean"}, "uniqueItems": True, "minItems": 3}, "uniqueItems"),
        ({"oneOf": [STRING, STRING]}, "oneOf at #"),
    ],
)
def test_a_schema_that_cannot_be_kept_is_refused_with_its_keyword_and_path(schema, message, tiny_info):
    with pytest.raises(RequestError, match=re.escape(message)):
        compile_constraint(tiny_info, json_schema=schema)


def test_a_narrow_range_beside_an_excluded_bound_has_a_value(tiny_info):
    schema = {"type": "number", "exclusiveMinimum": 0, "maximum": 1e-9}
    for reply in random_replies(compile_constraint(tiny_info, json_schema=schema)):
        assert_valid(reply.text, schema)
