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


def check_call(name, arguments):
    jsonschema.validate(json.loads(arguments), SCHEMAS[name] or {"const": {}})
