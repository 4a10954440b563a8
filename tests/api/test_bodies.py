import pytest
from pydantic import ValidationError

from endstop.api.chat.request import ChatRequest
from endstop.api.completions.request import CompletionRequest
from endstop.api.service_routes import DetokenizeRequest

MANY = 1000


@pytest.mark.parametrize(
    ("shape", "data"),
    [
        (ChatRequest, {"messages": [1] * MANY}),
        (ChatRequest, {"messages": [{"role": "user", "content": [1] * MANY}]}),
        (CompletionRequest, {"prompt": "a", "logit_bias": dict.fromkeys(map(str, range(MANY)), "x")}),
        (CompletionRequest, {"prompt": "a"} | dict.fromkeys(map(str, range(MANY)), 1)),
        (DetokenizeRequest, {"tokens": ["a"] * MANY}),
    ],
)
def test_validation_stops_at_a_collections_first_bad_item(shape, data):
    with pytest.raises(ValidationError) as caught:
        shape.model_validate(data)
    assert caught.value.error_count() == 1
