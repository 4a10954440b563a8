"""Tools for the tests to offer, and the judge of a call."""

import json
from typing import Literal

import jsonschema
from pydantic import BaseModel, Field


class Place(BaseModel):
    city: str
    country: str = Field(max_length=20)


class Trip(BaseModel):
    """Books a trip."""

    start: Place
    stops: list[Place] = Field(min_length=1, max_length=2)
    by: Literal["train", "boat"]


SCHEMAS = {
    "weather": {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]},
    "weather_now": None,
    "book": Trip.model_json_schema(),
}
TOOLS = [{"type": "function", "function": {"name": name, "parameters": schema}} for name, schema in SCHEMAS.items()]


def named(name):
    return {"type": "function", "function": {"name": name}}


def slow_schema(variant=0):
    """Which of these levels apply to a value depends on its path, so there are 2^22 combinations of them to compile."""
    levels = {f"d{i}": {"properties": {key: {"$ref": f"#/$defs/d{i + 1}"} for key in "ab"}} for i in range(22)}
    properties = {"a": {"allOf": [{"$ref": "#"}, {"$ref": "#/$defs/d0"}]}, "b": {"$ref": "#"}}
    return {"$defs": levels | {"d22": {"minLength": 1 + variant}}, "properties": properties}


def check_call(name, arguments):
    jsonschema.validate(json.loads(arguments), SCHEMAS[name] or {"const": {}})
