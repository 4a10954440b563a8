"""Seeded random schemas: every one is either refused or kept, and none that has an easy instance is refused."""

import random

import jsonschema
import pytest

from endstop.guidance import compile_constraint
from endstop.protocol.errors import RequestError
from tests.guidance.driving import assert_valid, random_replies
from tests.guidance.schema.random_schemas import VALUES, random_schema


@pytest.mark.parametrize("seed", range(12))
def test_generated_schemas_are_kept_or_refused(seed, info):
    rng, num_admitted = random.Random(f"{seed} {info.vocab_size}"), 0
    for _ in range(25):
        schema = random_schema(rng, 3)
        try:
            compiled = compile_constraint(
                info, json_schema=schema, json_style=rng.choice(["flexible", "compact", "spaced"])
            )
        except RequestError:
            assert not any(map(jsonschema.Draft202012Validator(schema).is_valid, VALUES)), schema
            continue
        num_admitted += 1
        for reply in random_replies(compiled, spares=(0, 5, 50), seeds=1):
            assert_valid(reply.text, schema)
    assert num_admitted >= 12
