import pytest

from endstop.api.bodies import parse_body
from endstop.api.chat.request import ChatRequest
from endstop.api.conversation import MAX_MESSAGES
from endstop.api.responses.request import ResponsesRequest
from endstop.protocol.errors import RequestError


@pytest.mark.parametrize(("shape", "field"), [(ChatRequest, "messages"), (ResponsesRequest, "input")])
def test_too_many_messages_are_refused_before_any_is_read(shape, field):
    with pytest.raises(RequestError, match=f"{field}.* {MAX_MESSAGES}"):
        parse_body(shape, {"model": "m", field: [{"role": "no such role"}] * (MAX_MESSAGES + 1)})
