import jsonschema
import pytest

from endstop.api.sloppy_schemas import as_meant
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
        {"properties": {"type": {"const": None}, "required": TEXT, "enum": {"enum": ["STRING", None]}}},
        {"properties": {"next": {"$ref": "#"}, "a/b": TEXT, "c": {"$ref": "#/properties/a~1b"}}},
        {"items": [TEXT, True], "minimum": 1, "exclusiveMinimum": True, "default": {"type": "STRING"}},
    ],
)
def test_a_sound_schema_is_left_alone(schema):
    assert as_meant(schema) == schema
