"""Formats that come from the template. Its own rendering of a reply is what the model must be allowed to write."""

import json

import jsonschema
import pytest

from endstop.api.chat.request import ChatRequest
from endstop.protocol.messages import TextChunk
from tests.formats.templates import DERIVED, TEMPLATES
from tests.local import client_for
from tests.toolbox import TOOLS, check_call, named

pytestmark = pytest.mark.asyncio(loop_scope="package")

HI = {"role": "user", "content": "Hi"}
PROPERTIES = {
    "code": {"type": "string"},
    "count": {"type": "number"},
    "flag": {"type": "boolean"},
    "items": {"type": "array"},
    "maybe": {"anyOf": [{"type": "string"}, {"type": "null"}]},
    "zip": {"type": "string", "pattern": "^[0-9]{5}$"},
}
SAVE = {
    "type": "function",
    "function": {"name": "save", "parameters": {"properties": PROPERTIES, "required": ["code"]}},
}
VALUES = {
    "code": '  if a < b:\n    print("é </para", x)\n',
    "count": -1.5,
    "flag": False,
    "items": [{"a": [1, None], "b": "x, y}"}, "z"],
    "maybe": None,
    "zip": "01310",
}
CALLS = [("save", VALUES), ("weather_now", {}), ("save", {"code": "", "maybe": "nullable"})]


def written(stage, template, calls, **message):
    """What the template itself writes for a reply."""
    ids = [f"functions.{name}:{i}" if template == "named_ids" else f"a{i}b2c3d4e" for i, (name, _) in enumerate(calls)]
    tool_calls = [{"id": it, "function": {"name": c[0], "arguments": c[1]}} for it, c in zip(ids, calls, strict=True)]
    reply = {"role": "assistant", "content": "", "tool_calls": tool_calls} | message
    options = {"chat_template": TEMPLATES[template], "tokenize": False}
    opening = stage.tokenizer.apply_chat_template([HI], add_generation_prompt=True, **options)
    return stage.tokenizer.apply_chat_template([HI, reply], **options).removeprefix(opening).removesuffix("<|im_end|>")


def parsed(choice):
    return [(call["name"], json.loads(call["arguments"])) for call in choice["calls"]]


@pytest.mark.parametrize(("tool_choice", "content"), [("auto", ""), ("auto", "Let me see."), ("required", "")])
@pytest.mark.parametrize("template", [*DERIVED, "mistral"])
async def test_calls_as_the_template_writes_them_come_back_with_their_values(stage, template, tool_choice, content):
    script = written(stage, template, CALLS, content=content)
    choice = await stage.chat(template, script, tools=[*TOOLS, SAVE], tool_choice=tool_choice, max_tokens=500)
    assert (parsed(choice), choice["message"]["content"] or "") == (CALLS, content)
    assert (choice["finish_reason"], choice["closed_at"]) == ("tool_calls", [])


@pytest.mark.parametrize("template", [*DERIVED, "channels"])
async def test_a_random_models_calls_are_valid_from_the_least_budget_on(stage, template):
    for tool in ("book", "weather_now", "save"):
        fields = {"tools": [*TOOLS, SAVE], "tool_choice": named(tool)}
        least = (await stage.chat(template, max_tokens=1, **fields)).get("error", {}).get("required_tokens", 1)
        for spare in (0, 5):
            (call,) = (await stage.chat(template, max_tokens=least + spare, seed=spare, **fields))["calls"]
            if tool == "save":
                jsonschema.validate(json.loads(call["arguments"]), SAVE["function"]["parameters"])
            else:
                check_call(**call)


@pytest.mark.parametrize("template", ["parameters", "pairs", "quoted", "python"])
async def test_raw_text_that_outruns_the_budget_is_withheld_or_closed_and_flagged(stage, template):
    script = written(stage, template, [("save", {"code": "one two " * 60})])
    cut = await stage.chat(template, script, tools=[SAVE], max_tokens=60)
    assert (cut["calls"], cut["finish_reason"], cut["unclosed"]["arguments"][:12]) == ([], "length", '{"code":"one')
    closed = await stage.chat(template, script, tools=[SAVE], max_tokens=60, on_budget="close")
    assert parsed(closed)[0][1]["code"].startswith("one two one")
    assert "/tool_calls/0/arguments/code" in closed["closed_at"]


async def test_a_model_may_stray_from_its_templates_white_space(stage):
    script = (
        "<tool_call>\n<function=save>\n<parameter=code>x</parameter>\n\n<parameter=count>\n 2\n</parameter></function>"
    )
    assert parsed(await stage.chat("parameters", script, tools=[SAVE])) == [("save", {"code": "x", "count": 2})]


@pytest.mark.parametrize("template", ["parameters", "quoted", "free_ids"])
async def test_a_reply_resumes_the_same_from_any_token(stage, template):
    graph = stage.on(template, written(stage, template, CALLS[1:]))
    (choice,) = await graph.preprocessor.prepare(ChatRequest(messages=[HI], tools=[*TOOLS, SAVE]).lower(), "id")
    chunks = [chunk async for chunk in graph.stream(choice)]
    for count in range(1, len(chunks), 2):
        rest = [chunk async for chunk in graph.stream(choice.resumed(TextChunk.join(chunks[:count]).token_ids))]
        assert TextChunk.join(chunks[:count] + rest).calls == TextChunk.join(chunks).calls


THOUGHT = "<|channel|>analysis<|message|>Hm.<|end|><|start|>assistant"
ROME = '<|message|>{"city":"Rome"}'


@pytest.mark.parametrize(
    ("script", "fields", "expected"),
    [
        (THOUGHT + "<|channel|>final<|message|>Hello", {}, ("Hm.", "Hello", 0)),
        ("<|channel|>final<|message|>Hello", {"tools": TOOLS}, (None, "Hello", 0)),
        (THOUGHT + "<|channel|>final<|message|>[1]", {"guided_json": {"type": "array"}}, ("Hm.", "[1]", 0)),
        ("<|channel|>final<|message|>[1]", {"guided_json": {"type": "array"}, "tools": TOOLS}, (None, "[1]", 0)),
        *(
            (THOUGHT + f" to=functions.weather<|channel|>commentary json{ROME}", fields, ("Hm.", None, 1))
            for fields in ({"tools": TOOLS}, {"tools": TOOLS, "tool_choice": "required"})
        ),
        (
            f"{THOUGHT}<|channel|>commentary to=functions.weather <|constrain|>json{ROME}",
            {"tools": TOOLS},
            ("Hm.", None, 1),
        ),
        (
            "<|channel|>commentary<|message|>Wait.<|end|><|start|>assistant"
            f"<|channel|>commentary to=functions.weather json{ROME}",
            {"tools": TOOLS},
            (None, "Wait.", 1),
        ),
    ],
)
async def test_channels_hold_thinking_content_and_calls(stage, script, fields, expected):
    message = (choice := await stage.chat("channels", script, **fields))["message"]
    assert (message.get("reasoning_content"), message["content"], len(choice["calls"])) == expected


async def test_a_template_that_takes_one_call_gets_each_beside_its_result_and_its_own_name_for_thinking(stage):
    calls = [{"id": city, "function": {"name": "weather", "arguments": {"city": city}}} for city in ("Rome", "Oslo")]
    results = [{"role": "tool", "tool_call_id": call["id"], "content": f"Sun in {call['id']}"} for call in calls]
    reply = {"role": "assistant", "tool_calls": calls, "reasoning": "Both."}
    prompt = await stage.prompt("channels", messages=[HI, reply, *results])
    places = [prompt.index(text) for text in ("Both.", '"Rome"', "Sun in Rome", '"Oslo"', "Sun in Oslo")]
    assert places == sorted(places)


async def test_an_agents_messages_are_fitted_to_a_template_that_is_strict_about_turns(stage):
    roles = ["system", "developer", "user", "user", "assistant", "system", "user"]
    messages = [{"role": role, "content": str(index)} for index, role in enumerate(roles)]
    assert await stage.prompt("strict_turns", messages=messages) == "[system]0\n\n1[user]2\n\n3[assistant]4[user]5\n\n6"


async def test_no_instruction_is_lost_by_a_template_that_writes_only_one(stage):
    messages = [{"role": role, "content": role} for role in ("system", "developer", "user")]
    assert await stage.prompt("forgetful", messages=messages) == "system\n\ndeveloper|user"
    assert await stage.prompt("forgetful", messages=messages[1:]) == "developer|user"


async def test_an_agents_history_is_fitted_to_a_template_that_would_refuse_it(stage):
    call = {"id": "a", "function": {"name": "f", "arguments": '{"cut'}}
    reply = {"role": "assistant", "content": "Wait.", "reasoning_content": "Hm.", "tool_calls": [call]}
    prompt = await stage.prompt("fussy", messages=[HI, reply, {"role": "tool", "content": "Sun"}, HI])
    assert 'Hm.\n\nWait.<tool_call>\n{"name": "f", "arguments": {"input": "{\\"cut"}}' in prompt
    assert "tool:Sun<|im_end|>assistant:<|im_end|>user:Hi" in prompt


async def test_a_schema_that_the_template_cannot_write_goes_into_the_descriptions(stage):
    properties = {"a": {"type": ["string", "null"]}, "b": {"type": "integer", "description": "B.", "maximum": 3}}
    tools = [{"function": {"name": "f", "parameters": {"properties": properties}}}]
    tools.append({"function": {"name": "g", "parameters": {"type": "object"}}})
    prompt = await stage.prompt("fussy", messages=[HI], tools=tools)
    assert prompt.startswith('a:any Schema: {"type": ["string", "null"]}b:integer B. Schema: {"maximum": 3}user:Hi')


@pytest.mark.parametrize(("effort", "shown"), [("high", "high"), ("none", "")])
async def test_an_effort_that_the_template_has_no_name_for_is_left_out(stage, effort, shown):
    assert (await stage.prompt("fussy", messages=[HI], reasoning_effort=effort)).startswith(f"{shown}user:Hi")


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("thinker", ("hermes", "template", ["<think>", "</think>"])),
        ("channels", ("harmony", "template", ["<|channel|>analysis<|message|>", "<|end|><|start|>assistant"])),
        ("pairs", ("tagged", "template", None)),
        ("fenced", ("json", "template", None)),
        ("asks_only", ("granite3", "template", None)),
        ("plain", ("hermes", "fallback", None)),
        *((name, (name, "template", None)) for name in ("llama3", "mistral", "mistral_args")),
    ],
)
async def test_the_list_of_models_names_the_format(stage, template, expected):
    (card,) = (await client_for(stage.on(template)).get("/v1/models")).json()["data"]
    assert (card["tool_format"], card["tool_format_source"], card.get("thinking_tags")) == expected
