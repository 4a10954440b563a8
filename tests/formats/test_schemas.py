"""A chat with a schema: what the model is shown, and what counts as its document."""

import json

import pytest

from endstop.api.chat.request import ChatRequest
from tests.formats.test_calls import CALLS, WRITTEN, eager
from tests.toolbox import TOOLS, named

pytestmark = pytest.mark.asyncio(loop_scope="package")

AGE = {"type": "integer", "description": "in years, or âge"}
SCHEMA = {"title": "Person", "type": "object", "properties": {"age": AGE}, "required": ["age"]}
SHOWN = json.dumps(SCHEMA, ensure_ascii=False)


def user(text):
    return {"role": "user", "content": text}


async def prompt_for(stage, template="plain", **fields):
    body = ChatRequest(**{"messages": [user("Hi")], "guided_json": SCHEMA, "max_tokens": 20} | fields)
    (choice,) = await stage.on(template).preprocessor.prepare(body.lower(), "id")
    return stage.tokenizer.decode(choice.generation.prompt_ids)


@pytest.mark.parametrize("system", [[], [{"role": "system", "content": "Be brief."}]], ids=["default", "own"])
async def test_the_schema_ends_the_system_message_and_nothing_else_changes(stage, system):
    messages = [*system, user("Ana is 31.")]
    plain, shown = [await prompt_for(stage, messages=messages, **each) for each in ({"show_schema": False}, {})]
    instructions, turns = plain.split("<|im_end|>", 1)
    assert shown == f"{instructions}\n\nReply with JSON that follows this schema:\n{SHOWN}<|im_end|>{turns}"
    assert instructions.endswith("Be brief." if system else "trained by Hugging Face")


async def test_a_template_with_a_place_for_it_or_with_no_system_role_gets_it_too(stage):
    assert await prompt_for(stage, "schema_place") == f"format: {SHOWN}user: Hi"
    assert await prompt_for(stage, "no_system") == f"Reply with JSON that follows this schema:\n{SHOWN}\n\nHi"


@pytest.mark.parametrize(
    "fields",
    [
        {"messages": [user(f"Use this: {json.dumps(SCHEMA, indent=2, sort_keys=True)}")]},
        {"messages": [user(f"Use this: { ({'properties': SCHEMA['properties'], 'type': 'object'}) }")]},
        {"max_tokens": 2000},
        {"messages": [user("word " * 1800)], "max_tokens": None},
        {"guided_json": {"type": "object"}},
        {"tools": TOOLS, "tool_choice": named("weather")},
    ],
    ids=["held", "held as Python", "no room", "little room", "says nothing", "no content"],
)
async def test_it_is_not_shown_where_it_is_there_already_or_would_not_fit_or_help(stage, fields):
    assert await prompt_for(stage, **fields) == await prompt_for(stage, show_schema=False, **fields)


async def test_the_models_config_sets_the_defaults_and_a_request_overrides_them(stage):
    assert "years" not in await prompt_for(stage, "configured")
    assert "years" in await prompt_for(stage, "configured", show_schema=True)
    script = '{"age": 31, "note": "' + "on and " * 20
    choice = await stage.chat("configured", script, guided_json=SCHEMA, max_tokens=20)
    assert (choice["message"]["content"][:7], choice["finish_reason"]) == ('{"age":', "length")
    assert choice["message"]["content"][7].isdigit()
    choice = await stage.chat(
        "configured", script, guided_json=SCHEMA, max_tokens=20, on_budget="close", json_style="flexible"
    )
    assert (choice["message"]["content"][:11], choice["finish_reason"]) == ('{"age": 31,', "stop")


async def test_a_call_that_is_only_the_models_second_choice_loses_to_the_document(stage):
    fields = {"tools": TOOLS, "guided_json": SCHEMA, "logit_bias": eager(stage, "hermes"), "temperature": 0}
    choice = await stage.chat("hermes", "It is sunny.", max_tokens=60, **fields)
    assert (choice["calls"], "age" in json.loads(choice["message"]["content"])) == ([], True)
    assert (await stage.chat("hermes", WRITTEN["hermes"], **fields))["calls"] == CALLS


async def test_a_tools_arguments_may_come_in_any_order(stage):
    place = '{"country": "Italy", "city": "Rome"}'
    arguments = f'{{"by": "boat", "stops": [{place}], "start": {place}}}'
    choice = await stage.chat("mistral_args", f"[TOOL_CALLS]book[ARGS]{arguments}", tools=TOOLS)
    assert (choice["calls"], choice["closed_at"]) == ([{"name": "book", "arguments": arguments}], [])


@pytest.mark.parametrize(("template", "thought"), [("plain", ""), ("thinker", "<think>Hm.</think>\n\n")])
async def test_a_prefill_begins_the_document(stage, template, thought):
    def fields(prefill):
        messages = [user("Ana is 31."), {"role": "assistant", "content": thought + prefill}]
        return {"messages": messages, "continue_final_message": True, "guided_json": SCHEMA}

    assert (await stage.chat(template, " 31}", **fields('{"age":'), max_tokens=12))["message"]["content"] == " 31}"
    assert (await stage.chat(template, **fields('{"age": 31}')))["finish_reason"] == "stop"
    error = (await stage.chat(template, **fields('{"age": "')))["error"]
    assert (error["param"], "begins that way" in error["message"]) == ("messages", True)


async def test_a_quote_comes_from_the_messages_and_never_from_the_template_or_the_schema(stage):
    schema = {"type": "string", "x-quote": True, "minLength": 12, "description": "A phrase of the text"}
    texts = ["Short.", "Only this one is long enough."]
    for seed in range(3):
        choice = await stage.chat("plain", messages=list(map(user, texts)), guided_json=schema, seed=seed)
        assert json.loads(choice["message"]["content"]) in texts[1]
    error = (await stage.chat("plain", messages=[user("Short.")] * 3, guided_json=schema))["error"]
    assert (error["param"], error["code"]) == ("messages", "invalid_constraint")
