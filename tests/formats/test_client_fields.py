"""Requests as clients really send them."""

import json

import pytest

from tests.local import client_for
from tests.toolbox import SCHEMAS

pytestmark = pytest.mark.asyncio(loop_scope="package")

HI = {"role": "user", "content": "Hi"}
CHAT = {"messages": [HI], "max_tokens": 2}
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("route", "body", "named"),
    [
        ("chat/completions", CHAT | {"store": True, "models": ["a"], "user": "me", "top_a": 0}, "store, models"),
        ("chat/completions", CHAT | {"messages": [HI | {"extra": {"a": 1}}] * 3}, "messages[0].extra"),
        ("chat/completions", CHAT | {"tools": [{"function": {"name": "a", "x-b": 1}}]}, "tools[0].function.x-b"),
        ("chat/completions", CHAT | {"a\r\nSet-Cookie: é, b": 1}, "a%0D%0ASet-Cookie%3A%20%C3%A9%2C%20b"),
        ("completions", {"prompt": "a", "max_tokens": 1, "unknown_fields": ["b"]}, "unknown_fields"),
        ("responses", {"input": "a", "max_output_tokens": 1, "client_metadata": {}}, "client_metadata"),
        (
            "responses",
            {"input": [HI, {"type": "web_search_call"}], "max_output_tokens": 1},
            "input[1].type=web_search_call",
        ),
        ("messages", CHAT | {"inference_geo": "us"}, "inference_geo"),
    ],
)
async def test_an_unknown_field_is_ignored_and_named_unless_fields_are_strict(stage, route, body, named, stream):
    response = await client_for(stage.on("plain")).post(f"/v1/{route}", json=body | {"stream": stream})
    assert (response.status_code, response.headers["x-endstop-ignored"]) == (200, named)
    response = await client_for(stage.on("plain"), strict_fields=True).post(f"/v1/{route}", json=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "unsupported_parameter")


async def test_the_header_is_bounded_and_absent_when_nothing_is_ignored(stage):
    http = client_for(stage.on("plain"))
    many = {f"{index}{'é' * 200}": 1 for index in range(200)}
    assert len((await http.post("/v1/chat/completions", json=CHAT | many)).headers["x-endstop-ignored"]) < 3000
    assert "x-endstop-ignored" not in (await http.post("/v1/chat/completions", json=CHAT | {"store": False})).headers


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        *(({name: 1}, name, "mean max_tokens?") for name in ("max_token", "maxTokens", "max-tokens", "max_toekns")),
        *(({name: 1}, name, "mean stop?") for name in ("stops", "sotp")),
        ({"temprature": 1}, "temprature", "mean temperature?"),
        ({"messages": [HI | {"tool_call": []}]}, "messages[0].tool_call", "mean tool_calls?"),
        ({"bad_words": ["a"]}, "bad_words", "other than []"),
        ({"max_new_tokens": 5}, "max_new_tokens", "other than -1"),
        ({"text": {"format": {"type": "json_object"}}}, "text", "other than"),
        ({"structured_outputs": {"json_schema": {}}}, "structured_outputs.json_schema", "would change"),
        ({"functions": [{"name": "a", "input_schema": {}}]}, "functions[0].input_schema", "would change"),
        ({"allowed_token_ids": [1]}, "allowed_token_ids", "would change the result"),
    ],
)
async def test_a_field_that_would_matter_is_refused(stage, fields, param, words):
    error = (await stage.chat("plain", **fields))["error"]
    assert (error["param"], words in error["message"]) == (param, True)


@pytest.mark.parametrize(
    ("fields", "is_on"),
    [
        *(
            ({name: value}, value)
            for name in ("enable_thinking", "thinking", "think", "reasoning")
            for value in (False, True)
        ),
        ({"thinking": {"type": "disabled"}}, False),
        ({"reasoning": {"effort": "none"}}, False),
        ({"reasoning": {"enabled": False}}, False),
        ({"reasoning_effort": "high", "enable_thinking": False}, False),
        ({"chat_template_kwargs": {"thinking": False}}, False),
    ],
)
async def test_each_thinking_switch_reaches_the_template(stage, fields, is_on):
    assert (await stage.prompt("thinker", messages=[HI], **fields)).endswith("</think>") != is_on


@pytest.mark.parametrize(("choice", "reason"), [("auto", "function_call"), ({"name": "weather"}, "stop")])
async def test_legacy_functions_get_a_legacy_reply_that_can_be_sent_back(stage, choice, reason):
    body = {
        "messages": [HI],
        "functions": [{"name": "weather", "parameters": SCHEMAS["weather"]}],
        "function_call": choice,
    }
    (reply,) = (await client_for(stage.on("hermes", CALL * 2)).post("/v1/chat/completions", json=body)).json()[
        "choices"
    ]
    assert reply["message"]["function_call"] == {"name": "weather", "arguments": '{"city": "Rome"}'}
    assert (reply["finish_reason"], "tool_calls" in reply["message"]) == (reason, False)
    messages = [HI, reply["message"], {"role": "function", "name": "weather", "content": "Sun"}]
    assert f"{CALL}<|im_end|>tool:Sun" in await stage.prompt("hermes", messages=messages)


@pytest.mark.parametrize("limit", [-1, 2047, 10**30])
async def test_no_limit_or_too_high_a_one_is_what_the_context_leaves(stage, limit):
    body = {"prompt": [5] * 2040, "max_tokens": limit, "ignore_eos": True}
    reply = (await client_for(stage.on("plain")).post("/v1/completions", json=body)).json()
    assert (reply["usage"]["total_tokens"], reply["choices"][0]["finish_reason"]) == (2048, "length")


async def test_half_a_surrogate_pair_is_replaced_and_nothing_else_is(stage):
    text = "\ud83d \ud83d\ud83d\ude00 \ude00 \\ud83d"
    response = await client_for(stage.on("plain")).post("/tokenize", content=json.dumps({"prompt": text}))
    assert stage.tokenizer.decode(response.json()["tokens"]) == "\ufffd \ufffd😀 \ufffd \\ud83d"


async def test_other_kinds_of_part_are_read_as_their_text(stage):
    parts = [{"type": "thinking", "thinking": "Hm."}, {"type": "refusal", "refusal": "No."}]
    messages = [HI, {"role": "assistant", "content": parts}, {"role": "tool", "content": None}]
    plain = [HI, {"role": "assistant", "content": "No.", "reasoning_content": "Hm."}, {"role": "tool", "content": ""}]
    assert await stage.prompt("channels", messages=messages) == await stage.prompt("channels", messages=plain)

    async def count(block):
        body = {"messages": [{"role": "user", "content": [block]}]}
        return (await client_for(stage.on("plain")).post("/v1/messages/count_tokens", json=body)).json()["input_tokens"]

    text = {"type": "text", "text": "one two"}
    assert await count({"type": "tool_reference", "tool_name": "one two"}) == await count(text)
    assert await count({"type": "document", "source": {"type": "content", "content": [text]}}) == await count(text)
    found = {"type": "search_result", "title": "A", "source": "B", "content": [text]}
    assert await count(found) == await count({"type": "text", "text": "A\nB\none two"})


@pytest.mark.parametrize("fields", [{"input": [HI, {"type": "tool_call"}]}, {"tools": [{"type": "Function"}]}])
async def test_a_slip_for_a_functions_type_is_not_taken_for_a_hosted_tool(stage, fields):
    response = await client_for(stage.on("plain")).post("/v1/responses", json={"input": "a"} | fields)
    assert response.status_code == 400


@pytest.mark.parametrize(("parameters", "keys"), [([], []), (json.dumps(SCHEMAS["weather"]), ["city"])])
async def test_parameters_may_be_an_empty_list_or_a_string(stage, parameters, keys):
    tool = {"function": {"name": "weather", "parameters": parameters}}
    choice = await stage.chat("hermes", CALL, tools=[tool], tool_choice="required")
    assert list(json.loads(choice["calls"][0]["arguments"])) == keys


async def test_a_sloppy_schema_still_guides_its_call(stage):
    properties = {"on": {"type": "BOOLEAN", "required": True}, "mode": {"$ref": "#/$defs/Mode"}}
    tool = {"function": {"name": "a", "parameters": {"type": "OBJECT", "properties": properties, "required": None}}}
    choice = await stage.chat("hermes", tools=[tool], tool_choice="required", max_tokens=12)
    assert json.loads(choice["calls"][0]["arguments"])["on"] in (True, False)
