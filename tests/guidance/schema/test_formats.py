import pydantic
import pytest

from endstop.errors import RequestError
from tests.guidance.driving import assert_valid, random_replies, schema_guides

DATE = {"type": "string", "format": "date"}


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "array", "contains": DATE},
        {"enum": ["x", "2020-01-01"], "format": "date"},
        {"enum": [{"a": "x"}, {"a": "2020-01-01"}], "properties": {"a": DATE}},
    ],
)
def test_a_format_holds_wherever_it_stands(schema, tiny_lexicon):
    for reply in random_replies(*schema_guides(schema, tiny_lexicon), tiny_lexicon, seeds=4):
        assert_valid(reply.text, schema)


@pytest.mark.parametrize("kind", [pydantic.UUID1, pydantic.UUID4, pydantic.UUID7])
def test_pydantic_reads_its_own_kinds_of_uuid(kind, tiny_lexicon):
    adapter = pydantic.TypeAdapter(kind)
    for reply in random_replies(*schema_guides(adapter.json_schema(), tiny_lexicon), tiny_lexicon):
        assert adapter.validate_json(reply.text).version


def test_a_schema_still_in_its_wrapper_is_refused(tiny_lexicon):
    with pytest.raises(RequestError, match="#/schema"):
        schema_guides({"name": "a", "schema": DATE}, tiny_lexicon)
