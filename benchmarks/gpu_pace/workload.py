"""Makes many different schemas, each with a document for the model to write. A seed fixes both."""

import json
import random
from dataclasses import dataclass
from typing import Any

_NOUNS = "order city title owner status amount region device reason label source topic vendor route phase score"
_QUALIFIERS = "first last main total new billing shipping current expected reported primary average"
_WORDS = "the of and a to in report customer said that delivery was late because weather closed northern road"
_KINDS = ["text", "text", "name", "integer", "number", "boolean", "enum", "date", "optional", "words"]
_LEAST_BYTES = 700  # some 200 tokens


@dataclass(frozen=True)
class Task:
    schema: dict[str, Any]
    document: str


def make_task(seed: int) -> Task:
    rng = random.Random(seed)
    while True:
        schema = _record(rng, depth=2)
        if len(document := json.dumps(_instance(rng, schema))) in range(_LEAST_BYTES, 2 * _LEAST_BYTES):
            return Task(schema, document)


def _record(rng: random.Random, depth: int) -> dict[str, Any]:
    keys = dict.fromkeys(
        f"{rng.choice(_QUALIFIERS.split())}_{rng.choice(_NOUNS.split())}" for _ in range(rng.randint(3, 5 + 3 * depth))
    )
    properties = {key: _field(rng, depth) for key in keys}
    return {"type": "object", "properties": properties, "required": list(keys), "additionalProperties": False}


def _field(rng: random.Random, depth: int) -> dict[str, Any]:
    kind = rng.choice(_KINDS + ["record", "records"] * depth)
    if kind == "record":
        return _record(rng, depth - 1)
    if kind == "records":
        return {"type": "array", "items": _record(rng, 0)}
    fields: dict[str, dict[str, Any]] = {
        "text": {"type": "string"},
        "name": {"type": "string", "maxLength": 80},
        "integer": {"type": "integer", "minimum": 0, "maximum": 10 ** rng.randint(2, 6)},
        "number": {"type": "number"},
        "boolean": {"type": "boolean"},
        "enum": {"type": "string", "enum": rng.sample(_NOUNS.split(), 4)},
        "date": {"type": "string", "format": "date"},
        "optional": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "words": {"type": "array", "items": {"type": "string"}},
    }
    return fields[kind]


def _instance(rng: random.Random, schema: dict[str, Any]) -> Any:
    match schema:
        case {"anyOf": options}:
            return _instance(rng, rng.choice(options))
        case {"enum": values}:
            return rng.choice(values)
        case {"format": "date"}:
            return f"20{rng.randint(10, 29)}-{rng.randint(1, 12):02}-{rng.randint(1, 28):02}"
        case {"type": "object", "properties": properties}:
            return {key: _instance(rng, child) for key, child in properties.items()}
        case {"type": "array", "items": item}:
            return [_instance(rng, item) for _ in range(rng.randint(1, 3))]
        case {"type": "string"}:
            return " ".join(rng.choices(_WORDS.split(), k=rng.randint(1, 3 if "maxLength" in schema else 14)))
        case {"type": "integer", "maximum": most}:
            return rng.randint(0, most)
        case {"type": "number"}:
            return round(rng.uniform(-100, 1000), 2)
        case {"type": "boolean"}:
            return rng.random() < 0.5
    return None
