import pydantic
import pytest

from endstop.guidance import compile_constraint
from endstop.protocol.errors import RequestError
from tests.guidance.driving import assert_valid, random_replies

DATE = {"type": "string", "format": "date"}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "contains": DATE},
        {"enum": ["x", "2020-01-01"], "format": "date"},
        {"enum": [{"a": "x"}, {"a": "2020-01-01"}], "properties": {"a": DATE}},
    ],
)
def test_a_format_holds_wherever_it_stands(schema, tiny_info):
    for reply in random_replies(compile_constraint(tiny_info, json_schema=schema), seeds=4):
        assert_valid(reply.text, schema)


@pytest.mark.parametrize("kind", [pydantic.UUID1, pydantic.UUID4, pydantic.UUID7])
def test_pydantic_reads_its_own_kinds_of_uuid(kind, tiny_info):
    adapter = pydantic.TypeAdapter(kind)
    for reply in random_replies(compile_constraint(tiny_info, json_schema=adapter.json_schema())):
        assert adapter.validate_json(reply.text).version


def test_a_schema_still_in_its_wrapper_is_refused(tiny_info):
    with pytest.raises(RequestError, match="#/schema"):
        compile_constraint(tiny_info, json_schema={"name": "a", "schema": DATE})
