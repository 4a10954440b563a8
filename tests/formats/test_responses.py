"""The SDK is the judge: it validates each event strictly, and builds the response up from them."""

import json

import httpx
import lark
import openai
import pytest

from endstop.api.app import create_app
from endstop.config.server import IngressConfig
from endstop.protocol.errors import RequestError
from tests.toolbox import TOOLS

pytestmark = pytest.mark.asyncio(loop_scope="package")

FLAT = [{"type": "function", **tool["function"]} for tool in TOOLS]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call>'
SCRIPT = f"<think>\nHm.\n</think>\n\nLooking.\n{CALL}\n{CALL}"
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": 'start: "EDIT\\n" (/[a-z"é]+/ "\\n")+ "END"'}
CUSTOM = {"type": "custom", "name": "edit", "format": GRAMMAR}
EDIT = 'EDIT\nsay"é"\nEND'


def sdk(graph):
    http = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(graph, IngressConfig())))
    return openai.AsyncOpenAI(
        base_url="http://local/v1", api_key="x", http_client=http, max_retries=0, _strict_response_validation=True
    )


def gist(response):
    texts = (item.arguments if item.type == "function_call" else item.content[0].text for item in response.output)
    return list(zip((item.type for item in response.output), texts, strict=True))


async def test_events_build_the_same_response_and_its_output_can_be_sent_back(stage):
    graph, options = (
        stage.on("thinker", SCRIPT),
        {"model": None, "input": "Hi", "tools": FLAT, "instructions": "Be brief."},
    )
    response = await sdk(graph).responses.create(**options)
    assert gist(response) == [
        ("reasoning", "Hm."),
        ("message", "Looking."),
        *[("function_call", '{"city": "Rome"}')] * 2,
    ]
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens

    async with sdk(graph).responses.stream(**options) as stream:
        events = [event async for event in stream]
        assert gist(await stream.get_final_response()) == gist(response)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert "".join(getattr(event, "delta", "") for event in events) == "".join(text for _, text in gist(response))

    results = [{"type": "function_call_output", "call_id": it.call_id, "output": "Sun"} for it in response.output[2:]]
    seen, prepare = [], graph.preprocessor.prepare
    graph.preprocessor.prepare = lambda given, name: seen.append(given.source) or prepare(given, name)
    await sdk(graph).responses.create(
        **options | {"input": [{"role": "user", "content": "Hi"}, *response.output, *results]}
    )
    assert [message["role"] for message in seen[0].messages] == ["system", "user", "assistant", "tool", "tool"]
    assert (seen[0].messages[2]["reasoning_content"], len(seen[0].messages[2]["tool_calls"])) == ("Hm.", 2)


async def test_a_reply_that_runs_out_is_incomplete(stage):
    response = await sdk(stage.on("plain", "One two three four")).responses.create(
        input="Hi", max_output_tokens=2, top_logprobs=1
    )
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    assert [each.token for each in response.output[0].content[0].logprobs] == ["One", " two"]


@pytest.mark.parametrize("stream", [False, True])
async def test_logprobs_are_those_of_the_text(stage, stream):
    graph = stage.on("thinker", "<think>Hm</think>\n\nHello\n\nfriend")
    reply = await sdk(graph).responses.create(input="Hi", tools=FLAT, top_logprobs=1, stream=stream)
    (part,) = ([event async for event in reply][-1].response if stream else reply).output[1].content
    assert "".join(each.token for each in part.logprobs) == part.text == "Hello\n\nfriend"


async def test_a_failure_in_the_stream_reaches_the_client(stage):
    graph = stage.on("plain", "One two three four")
    real = graph.stream

    async def stream(choice):
        yield await anext(real(choice))
        raise RequestError("It broke.", status=500)

    graph.stream = stream
    with pytest.raises(openai.APIError, match="It broke"):
        _ = [event async for event in await sdk(graph).responses.create(input="Hi", stream=True)]


@pytest.mark.parametrize(
    ("fields", "param", "words"),
    [
        ({"previous_response_id": "x"}, "previous_response_id", "no stored response"),
        ({"conversation": "x"}, "conversation", "not supported"),
        ({"background": True}, "background", "not supported"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].id", "no stored item"),
        ({"input": []}, "input", "required"),
        (
            {"tools": [{"type": "namespace", "name": "a", "tools": [{"type": "custom"}]}]},
            "tools[0].tools[0].name",
            "req",
        ),
        ({"tools": [CUSTOM | {"format": GRAMMAR | {"definition": "start: x"}}]}, "tools[0].format", "grammar"),
        ({"input": [{"type": "function_call_output", "output": "a"}]}, "input[0].call_id", "required"),
        ({"temperature": 9}, "temperature", "9"),
        ({"reasoning": {"effort": "some"}}, "reasoning.effort", "some"),
        (
            {"tools": [FLAT[0] | {"parameters": {"$ref": "#/x"}, "strict": True}]},
            "tools[0].parameters",
            r"tools\[0\].parameters: ",
        ),
        ({"tools": FLAT, "tool_choice": "required", "max_output_tokens": 1}, "max_output_tokens", "Raise max_output"),
        *(
            (
                {"text": {"format": {"type": "json_schema", "schema": {"$ref": f"#/$defs/{name}"}}}},
                "text.format.schema",
                rf"#/\$defs/{name}",  # the client's own words, though they are names of chat's fields
            )
            for name in ("messages", "max_tokens", "response_format")
        ),
        (
            {"text": {"format": {"type": "json_schema", "name": "a", "schema": {"type": 1}}}},
            "text.format.schema",
            "text.format",
        ),
        (
            {
                "input": [{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}],
                "instructions": "a",
            },
            "input[0].content[0].image_url",
            "images",
        ),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
async def test_a_refusal_names_the_field_that_was_sent(stage, fields, param, words, stream):
    with pytest.raises(openai.BadRequestError, match=words) as refusal:
        await sdk(stage.on("plain")).responses.create(**{"input": "Hi", "stream": stream} | fields)
    assert refusal.value.param == param


@pytest.mark.parametrize("stream", [False, True])
async def test_so_does_a_refusal_by_a_replica_with_a_smaller_pool(stage, monkeypatch, stream):
    monkeypatch.setattr(stage.graph.models["model"].engine, "max_length", 10)
    with pytest.raises(openai.BadRequestError, match=r"but input has \d+") as refusal:
        await sdk(stage.on("plain")).responses.create(input="Hi", max_output_tokens=200, stream=stream)
    assert refusal.value.param == "input"


@pytest.mark.parametrize("tool", [CUSTOM, {"type": "custom", "name": "edit"}])
@pytest.mark.parametrize(
    ("template", "script"),
    [
        *(
            ("hermes", f'<tool_call>\n{{"name": "edit", "arguments": {{"input": {text}}}}}\n</tool_call>')
            for text in (json.dumps(EDIT), json.dumps(EDIT, ensure_ascii=False))
        ),
        ("pairs", f"<tool_call>edit<arg_key>input</arg_key><arg_value>{EDIT}</arg_value></tool_call>"),
    ],
)
async def test_a_custom_tool_gets_its_text(stage, template, script, tool):
    client, options = sdk(stage.on(template, script)), {"input": "Hi", "tools": [tool]}
    (call,) = (await client.responses.create(**options)).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "edit", EDIT)
    events = [event async for event in await client.responses.create(**options, stream=True)]
    assert "".join(it.delta for it in events if it.type == "response.custom_tool_call_input.delta") == EDIT

    spelt = {"type": "custom", "custom": {"name": "edit"}}
    reply = await client.chat.completions.create(
        model=None, messages=[{"role": "user", "content": "Hi"}], tools=[spelt]
    )
    assert reply.choices[0].message.tool_calls[0].custom.input == EDIT


@pytest.mark.parametrize("template", ["hermes", "parameters", "quoted"])
async def test_a_random_model_keeps_to_a_custom_tools_grammar(stage, template):
    for budget in (30, 36, 60):
        options = {
            "tools": [CUSTOM],
            "tool_choice": {"type": "custom", "name": "edit"},
            "max_output_tokens": budget + 15,
        }
        (call,) = (
            await sdk(stage.on(template)).responses.create(input="Hi", **options, extra_body={"seed": budget})
        ).output
        assert lark.Lark(GRAMMAR["definition"]).parse(call.input)


async def test_a_namespaces_tools_are_called_by_their_own_names_and_hosted_tools_are_left_out(stage):
    tools = [
        {"type": "web_search"},
        {"type": "namespace", "name": "sky", "description": "Above.", "tools": FLAT},
        *FLAT,
    ]
    client = sdk(stage.on("hermes", CALL.replace("weather", "sky__weather")))
    raw = await client.responses.with_raw_response.create(input="Hi", tools=tools)
    (call,) = raw.parse().output
    assert (call.namespace, call.name, raw.headers["x-endstop-ignored"]) == (
        "sky",
        "weather",
        "tools[0].type=web_search",
    )


async def test_a_choice_needs_no_namespace_for_a_name_that_only_one_tool_has(stage):
    tools, choice = [{"type": "namespace", "name": "sky", "tools": FLAT}], {"type": "function", "name": "weather"}
    client = sdk(stage.on("hermes", CALL.replace("weather", "sky__weather")))
    (call,) = (await client.responses.create(input="Hi", tools=tools, tool_choice=choice)).output
    assert (call.namespace, call.name) == ("sky", "weather")


async def test_a_cut_call_is_never_said_to_be_done(stage):
    client, options = sdk(stage.on("hermes", CALL)), {"input": "Hi", "tools": FLAT, "max_output_tokens": 16}
    events = [event async for event in await client.responses.create(**options, stream=True)]
    assert any(event.type == "response.function_call_arguments.delta" for event in events)
    assert not any(event.type.endswith(".done") for event in events)
    for response in (events[-1].response, await client.responses.create(**options)):
        assert (response.status, [item for item in response.output if item.type != "message"]) == ("incomplete", [])
