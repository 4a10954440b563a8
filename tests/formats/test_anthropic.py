"""Anthropic's own SDK is the judge: it validates each reply strictly, and builds a message up from its events."""

import anthropic
import httpx2
import pytest
from pydantic import BaseModel

from endstop.api.app import create_app
from endstop.config.server import IngressConfig
from tests.toolbox import SCHEMAS

pytestmark = pytest.mark.asyncio(loop_scope="package")

TOOLS = [{"name": "weather", "input_schema": SCHEMAS["weather"]}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
HI = {"model": "model", "max_tokens": 99, "messages": [{"role": "user", "content": "Hi"}]}


class Place(BaseModel):
    city: str
    country: str


def sdk(graph, key="right"):
    http = httpx2.AsyncClient(transport=httpx2.ASGITransport(create_app(graph, IngressConfig(), ["right"])))
    return anthropic.AsyncAnthropic(
        base_url="http://local", api_key=key, http_client=http, max_retries=0, _strict_response_validation=True
    )


def gist(message):
    names = {"thinking": "thinking", "text": "text", "tool_use": "input"}
    return [getattr(block, names[block.type]) for block in message.content], message.stop_reason


async def whole_and_streamed(client, **options):
    async with client.messages.stream(**HI | options) as stream:
        streamed = await stream.get_final_message()
    message = await client.messages.create(**HI | options)
    assert (gist(streamed), streamed.usage.output_tokens) == (gist(message), message.usage.output_tokens)
    return message


async def test_a_reply_with_thinking_and_calls_can_be_sent_back(stage):
    graph = stage.on("thinker", f"<think>Hm.</think>Looking.\n{CALL}\n{CALL}")
    options = {"tools": TOOLS, "system": "Be brief.", "thinking": {"type": "enabled", "budget_tokens": 1024}}
    message = await whole_and_streamed(sdk(graph), **options)
    assert gist(message) == (["Hm.", "Looking.", *[{"city": "Rome"}] * 2], "tool_use")
    count = await sdk(graph).messages.count_tokens(model="model", messages=HI["messages"], **options)
    assert count.input_tokens == message.usage.input_tokens + message.usage.cache_read_input_tokens

    results = [{"type": "tool_result", "tool_use_id": it.id, "content": "Sun"} for it in message.content[2:]]
    turns = [
        {"role": "assistant", "content": message.content},
        {"role": "user", "content": [*results, {"type": "text", "text": "So?"}]},
    ]
    seen, prepare = [], graph.preprocessor.prepare
    graph.preprocessor.prepare = lambda given, name: seen.append(given.source.messages) or prepare(given, name)
    raw = await sdk(graph).messages.with_raw_response.create(**HI | options | {"messages": HI["messages"] + turns})
    assert [each["role"] for each in seen[0]] == ["system", "user", "assistant", "tool", "tool", "user"]
    assert (seen[0][2]["reasoning_content"], raw.headers["x-endstop-ignored"]) == ("Hm.", "thinking.budget_tokens")


@pytest.mark.parametrize(
    ("template", "script", "options", "expected"),
    [
        ("plain", "One. Two", {}, (["One. Two"], "end_turn")),
        ("plain", "One. Two", {"max_tokens": 1}, (["One"], "max_tokens")),
        ("plain", "One. Two", {"stop_sequences": ["x", "."]}, (["One"], "stop_sequence")),
        ("plain", "", {}, ([""], "end_turn")),
        ("eager_thinker", "Hm</think>Yes", {}, (["Yes"], "end_turn")),
        (
            "hermes",
            CALL,
            {"tools": [{"type": "bash_20250124", "name": "bash"}, *TOOLS]},
            ([{"city": "Rome"}], "tool_use"),
        ),
        (
            "hermes",
            CALL,
            {"tools": TOOLS, "tool_choice": {"type": "tool", "name": "weather"}},
            ([{"city": "Rome"}], "tool_use"),
        ),
    ],
)
async def test_a_reply_says_why_it_ended(stage, template, script, options, expected):
    message = await whole_and_streamed(sdk(stage.on(template, script)), **options)
    assert (gist(message), message.stop_sequence) == (expected, "." if "stop_sequences" in options else None)


async def test_structured_output_is_closed_within_the_budget(stage):
    message = await sdk(stage.on("plain")).messages.parse(**HI | {"max_tokens": 20}, output_format=Place)
    assert (type(message.parsed_output), message.closed_early) == (Place, True)


async def test_a_cut_call_is_withheld_and_its_block_never_stops(stage):
    client, options = sdk(stage.on("hermes", CALL)), HI | {"tools": TOOLS, "max_tokens": 16}
    assert gist(await client.messages.create(**options)) == ([""], "max_tokens")
    kinds = [event.type async for event in await client.messages.create(**options, stream=True)]
    assert ("content_block_delta" in kinds, "content_block_stop" in kinds, kinds[-1]) == (True, False, "message_stop")


async def test_a_last_message_from_the_assistant_is_continued(stage):
    graph = stage.on("plain")
    seen, prepare = [], graph.preprocessor.prepare

    async def spy(given, name):
        seen.extend(await prepare(given, name))
        return seen

    graph.preprocessor.prepare = spy
    await sdk(graph).messages.create(**HI | {"messages": [*HI["messages"], {"role": "assistant", "content": "Well"}]})
    assert stage.tokenizer.decode(seen[0].generation.prompt_ids).endswith("assistant\nWell")


IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": ""}}


@pytest.mark.parametrize(
    ("key", "options", "kind", "words"),
    [
        ("wrong", {}, "authentication_error", "key is wrong"),
        ("right", {"model": "other"}, "not_found_error", "does not exist"),
        ("right", {"max_tokens": 0}, "invalid_request_error", "max_tokens is 0"),
        ("right", {"tools": [{"type": "function", "function": {}}]}, "invalid_request_error", "OpenAI's form"),
        ("right", {"messages": [{"role": "user", "content": [IMAGE]}]}, "invalid_request_error", "content[0].source"),
    ],
)
async def test_errors_have_anthropics_shape(stage, key, options, kind, words):
    with pytest.raises(anthropic.APIStatusError) as refusal:
        await sdk(stage.on("plain"), key).messages.create(**HI | options)
    assert (refusal.value.body["type"], refusal.value.body["error"]["type"]) == ("error", kind)
    assert words in refusal.value.body["error"]["message"]


async def test_a_thread_is_refused_in_the_way_that_the_sdk_knows(stage):
    with pytest.raises(anthropic.BadRequestError) as caught:
        await sdk(stage.on("plain")).beta.messages.create(**HI, thread={"type": "create"})
    assert caught.value.error_code == "thread_unsupported_request"
