import jsonschema
import pytest

from endstop.api.sloppy_schemas import as_meant, parameters_as_meant
from tests.toolbox import Trip

TEXT = {"type": "string"}


@pytest.mark.parametrize(
    ("sloppy", "meant"),
    [
        ({"required": None, "properties": None, "description": None, "default": None}, {"default": None}),
        ({"properties": [], "enum": [], "anyOf": [], "examples": {}, "required": {}}, {}),
        (
            {"properties": {"a": None, "b": "string"}, "required": "b"},
            {"properties": {"a": {}, "b": TEXT}, "required": ["b"]},
        ),
        ({"properties": {"a": TEXT | {"required": False}}}, {"properties": {"a": TEXT}}),
        ({"properties": {"a": TEXT | {"required": True}}}, {"properties": {"a": TEXT}, "required": ["a"]}),
        ({"properties": {"a": TEXT, "required": ["a", "a"]}}, {"properties": {"a": TEXT}, "required": ["a"]}),
        (
            {"properties": {}, "required": ["gone"], "additionalProperties": False},
            {"properties": {}, "required": [], "additionalProperties": False},
        ),
        ({"items": {"type": ["STRING", None, "str"]}}, {"items": {"type": ["string", "null"]}}),
        ({"anyOf": [{"type": "Int"}, {"type": "any"}]}, {"anyOf": [{"type": "integer"}, {}]}),
        ({"minimum": "1.5", "maxLength": "9", "maximum": "inf"}, {"minimum": 1.5, "maxLength": 9}),
        ({"minimum": True, "maximum": [5], "maxLength": 2.5, "minItems": -1, "multipleOf": 0, "pattern": "(["}, {}),
        ({"dependencies": {"a": None}}, {"dependencies": {}}),
        ({"required": ["a"], "additionalProperties": False}, {"required": [], "additionalProperties": False}),
        ({"type": "integer", "enum": ["1", 2]}, {"type": "integer", "enum": [1, 2]}),
        ({"$schema": "http://json-schema.org/draft-04/schema#", "exclusiveMinimum": 0}, {"exclusiveMinimum": 0}),
        ({"components": {"schemas": {"A": {"type": "STRING"}}}}, {"components": {"schemas": {"A": TEXT}}}),
        ({"items": {"$ref": "#Gone"}}, {"items": {}}),
        ({"$id": "a", "items": {"$id": "b", "$ref": "#/gone"}}, {"$id": "a", "items": {"$id": "b"}}),
        ({"$id": "a", "items": {"$ref": "b.json"}}, {"$id": "a", "items": {}}),
        ({"items": {"$ref": "#/$defs/Gone", "title": "a"}}, {"items": {"title": "a"}}),
        ({"items": {"$ref": "https://example.com/a.json"}}, {"items": {}}),
        (
            {"items": {"$defs": {"A": TEXT}, "items": {"$ref": "#/definitions/A"}}},
            {"items": {"$defs": {"A": TEXT}, "items": {"$ref": "#/items/$defs/A"}}},
        ),
    ],
)
def test_a_mistake_is_read_as_it_was_meant(sloppy, meant):
    assert as_meant(sloppy) == meant
    jsonschema.Draft202012Validator.check_schema(meant)


@pytest.mark.parametrize(
    "schema",
    [
        Trip.model_json_schema(),
        {"pattern": r"^(?<a>\p{L}+)[\w-.](?<!a+)$", "type": "string", "enum": ["1"]},
        {"$defs": {"a": {"$anchor": "A"}, "b": {"$id": "urn:b"}}, "anyOf": [{"$ref": "#A"}, {"$ref": "urn:b"}]},
        {"items": {"$id": "b.json", "$defs": {"A": TEXT}, "items": {"$ref": "#/$defs/A"}}},
        {"properties": {"type": {"const": None}, "required": TEXT, "enum": {"enum": ["STRING", None]}}},
        {"properties": {"next": {"$ref": "#"}, "a/b": TEXT, "c": {"$ref": "#/properties/a~1b"}}},
        {"items": [TEXT, True], "minimum": 1, "exclusiveMinimum": True, "default": {"type": "STRING"}},
    ],
)
def test_a_sound_schema_is_left_alone(schema):
    assert as_meant(schema) == schema


def test_a_functions_parameters_are_an_object_even_if_they_do_not_say_so():
    meant = {"type": "object", "properties": {"city": TEXT}, "required": ["city"]}
    assert parameters_as_meant({"city": TEXT | {"required": True}}) == meant
    assert parameters_as_meant(meant | {"type": "None"}) == meant
    assert parameters_as_meant({"additionalProperties": TEXT}) == {"additionalProperties": TEXT}
