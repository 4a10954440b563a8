import json
from dataclasses import replace

import pytest

from endstop.api.chat.request import ChatRequest
from endstop.protocol.messages import TextChunk
from tests.toolbox import TOOLS, check_call, named

pytestmark = pytest.mark.asyncio(loop_scope="package")

ROME = '{"city": "Rome } \\" </tool_call>"}'
CALLS = [{"name": "weather", "arguments": ROME}, {"name": "weather_now", "arguments": "{}"}]
_ONE, _TWO = f'{{"name": "weather", "arguments": {ROME}}}', '{"name": "weather_now", "arguments": {}}'
WRITTEN = {  # as each family's own template writes those two
    "hermes": f"<tool_call>\n{_ONE}\n</tool_call>\n<tool_call>\n{_TWO}\n</tool_call>",
    "llama3": f"{_ONE}; {_TWO}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS][{_ONE}, {_TWO}]",
    "mistral_args": f"[TOOL_CALLS]weather[ARGS]{ROME}[TOOL_CALLS]weather_now[ARGS]{{}}",
}
MARKERS = {"llama3": "<|python_tag|>", "mistral": "[TOOL_CALLS]", "mistral_args": "[TOOL_CALLS]"}
FORMATS = [*WRITTEN, "plain"]


def eager(stage, template):
    """A bias under which the random model starts a call at every chance."""
    return {stage.tokenizer.convert_tokens_to_ids(MARKERS.get(template, "<tool_call>")): 30}


@pytest.mark.parametrize("tool_choice", ["auto", "required"])
@pytest.mark.parametrize("template", FORMATS)
async def test_calls_as_the_model_would_write_them_pass_unchanged(stage, template, tool_choice):
    choice = await stage.chat(template, WRITTEN.get(template, WRITTEN["hermes"]), tools=TOOLS, tool_choice=tool_choice)
    assert (choice["calls"], choice["finish_reason"], choice["closed_early"]) == (CALLS, "tool_calls", False)
    assert choice["message"]["content"] is None
    assert len({call["id"] for call in choice["message"]["tool_calls"]}) == 2


@pytest.mark.parametrize(
    ("template", "script", "content", "count"),
    [
        ("hermes", "Let me see.\n\n" + WRITTEN["hermes"], "Let me see.", 2),
        ("hermes", "1 <tool 2 <tool_ \n", "1 <tool 2 <tool_ \n", 0),
        ("mistral", "Well. " + WRITTEN["mistral"].replace("S][", "S] ["), "Well.", 2),
        ("llama3", "<|python_tag|>" + WRITTEN["llama3"], None, 2),
        ("llama3", '{"type": "function", ' + WRITTEN["llama3"][1:], None, 2),
        ("llama3", 'Like {"name": "x"}', 'Like {"name": "x"}', 0),
        ("llama3", '{"name": "Ada", "age": 36}', '{"name": "Ada", "age": 36}', 0),
        ("llama3", '{"name": "weather"}', '{"name": "weather"}', 0),
        ("thinker", "<think>Hm</think>\nHello", "Hello", 0),
    ],
)
async def test_content_is_told_from_calls(stage, template, script, content, count):
    choice = await stage.chat(template, script, tools=TOOLS)
    assert (choice["message"]["content"], choice["calls"]) == (content, CALLS[:count])
    assert choice["finish_reason"] == ("tool_calls" if count else "stop")


@pytest.mark.parametrize(
    ("fields", "reason"), [({"parallel_tool_calls": False}, "tool_calls"), ({"tool_choice": named("weather")}, "stop")]
)
async def test_one_call_can_be_asked_for(stage, fields, reason):
    choice = await stage.chat("hermes", WRITTEN["hermes"], tools=TOOLS, **fields)
    assert (choice["calls"], choice["finish_reason"]) == (CALLS[:1], reason)


@pytest.mark.parametrize("tool_choice", ["auto", "required", named("book")])
@pytest.mark.parametrize("template", [*FORMATS, "thinker", "eager_thinker"])
async def test_every_call_is_valid_at_every_budget(stage, template, tool_choice):
    num_calls = 0
    for budget in (1, 4, 8, 12, 17, 24, 33, 48, 70):
        fields = {"tools": TOOLS, "tool_choice": tool_choice, "logit_bias": eager(stage, template), "seed": budget}
        fields["on_budget"] = "close"
        if template == "eager_thinker" and tool_choice == "auto":  # a random model would never end its thinking
            fields["logit_bias"] |= {stage.tokenizer.convert_tokens_to_ids("</think>"): 31}
            fields["presence_penalty"] = fields["frequency_penalty"] = 2
        fields |= {"logprobs": budget % 2 == 1}  # with which forced tokens come one at a time
        if "error" in (choice := await stage.chat(template, max_tokens=budget, **fields)):
            assert (tool_choice != "auto", choice["error"]["code"]) == (True, "budget_too_small")
            choice = await stage.chat(template, max_tokens=choice["error"]["required_tokens"], **fields)
        for call in choice["calls"]:
            check_call(**call)
        assert choice["calls"] or tool_choice == "auto"
        assert choice["finish_reason"] != "length" or not choice["calls"]
        assert MARKERS.get(template, "<tool_call>") not in (choice["message"]["content"] or "")
        num_calls += len(choice["calls"])
    assert num_calls


@pytest.mark.parametrize(("template", "script"), [("llama3", '{"type": "cat"}'), ("hermes", "Use <toolbar> tags")])
async def test_content_that_only_resembles_a_call_is_left_alone_where_no_call_fits(stage, template, script):
    assert (await stage.chat(template, script, tools=TOOLS, max_tokens=10))["message"]["content"] == script


async def test_a_function_with_no_properties_takes_none(stage):
    parameters = {"$schema": "http://json-schema.org/draft-07/schema#", "type": "object", "properties": {}}
    choice = await stage.chat(
        "hermes", tools=[{"function": {"name": "a", "parameters": parameters}}], tool_choice=named("a")
    )
    assert choice["calls"] == [{"name": "a", "arguments": "{}"}]


@pytest.mark.parametrize("content_format", [{}, {"guided_json": {"type": "array"}}])
@pytest.mark.parametrize("template", ["hermes", "configured"])
async def test_a_call_that_the_budget_cuts_is_never_whole(stage, template, content_format):
    seen = set()
    for budget in range(3, 64, 3):
        choice = await stage.chat(
            template, WRITTEN["hermes"], tools=TOOLS, max_tokens=budget, json_style="flexible", **content_format
        )
        assert (choice["calls"], choice["message"]["content"] or "") == (CALLS[: len(choice["calls"])], "")
        assert choice["calls"] or choice["finish_reason"] == "length"
        if unclosed := choice["unclosed"]:
            with pytest.raises(json.JSONDecodeError):
                json.loads(unclosed["arguments"])
        seen.add((len(choice["calls"]), bool(unclosed), choice["finish_reason"]))
    assert seen >= {(0, False, "length"), (0, True, "length"), (1, False, "length"), (2, False, "tool_calls")}


@pytest.mark.parametrize(
    "fields", [{"on_budget": "close"}, {"tool_choice": "required"}, {"tool_choice": named("weather")}]
)
async def test_a_call_that_must_be_closed_says_where_it_was_cut(stage, fields):
    script = WRITTEN["hermes"].replace("Rome", "Rome and " * 30)
    choice = await stage.chat("hermes", script, tools=TOOLS, max_tokens=40, **fields)
    assert (choice["calls"][0]["name"], choice["closed_at"]) == ("weather", ["/tool_calls/0/arguments/city"])
    choice = await stage.chat("hermes", script, tools=TOOLS, max_tokens=40, on_budget="truncate")
    assert (choice["finish_reason"], choice["calls"][0]["arguments"][-1] != "}") == ("length", True)


@pytest.mark.parametrize(("script", "content", "count"), [("[1,2]", "[1,2]", 0), (WRITTEN["mistral"], None, 2)])
async def test_a_schema_leaves_the_model_free_to_call(stage, script, content, count):
    choice = await stage.chat("mistral", script, tools=TOOLS, guided_json={"type": "array"})
    assert (choice["message"]["content"], choice["calls"]) == (content, CALLS[:count])


@pytest.mark.parametrize("ignore_eos", [False, True])
async def test_stop_strings_end_the_content_but_never_a_call(stage, ignore_eos):
    fields = {"tools": TOOLS, "stop": "Rome", "ignore_eos": ignore_eos}
    assert (await stage.chat("hermes", WRITTEN["hermes"], **fields))["calls"] == CALLS
    choice = await stage.chat("hermes", "To Rome! " + WRITTEN["hermes"], **fields)
    assert (choice["message"]["content"], choice["calls"], choice["finish_reason"]) == ("To ", [], "stop")


@pytest.mark.parametrize("fields", [{"ignore_eos": True}, {"min_tokens": 150}])
async def test_holding_off_the_end_never_pushes_the_model_past_its_last_call(stage, fields):
    free, held = [
        await stage.chat("hermes", WRITTEN["hermes"], tools=TOOLS, return_token_ids=True, **each)
        for each in ({}, fields)
    ]
    assert (held["token_ids"], held["calls"]) == (free["token_ids"], CALLS)


async def test_a_stop_string_counts_in_text_that_was_held_back_until_the_end(stage):
    choice = await stage.chat("hermes", "Rome <tool", tools=TOOLS, stop="<to")
    assert (choice["message"]["content"], choice["finish_reason"]) == ("Rome ", "stop")


@pytest.mark.parametrize("template", ["hermes", "mistral_args", "eager_thinker"])
async def test_a_reply_resumes_the_same_from_any_token(stage, template):
    graph = stage.on(
        template, "Hm.\n</think>\n\n" * (template == "eager_thinker") + WRITTEN.get(template, WRITTEN["hermes"])
    )
    (choice,) = await graph.preprocessor.prepare(
        ChatRequest(messages=[{"role": "user", "content": "Hi"}], tools=TOOLS).lower(), "id"
    )
    chunks = [chunk async for chunk in graph.stream(choice)]
    whole = TextChunk.join(chunks)
    assert len(whole.calls) == 2
    for count in range(1, len(chunks)):
        rest = [chunk async for chunk in graph.stream(choice.resumed(TextChunk.join(chunks[:count]).token_ids))]
        assert replace(TextChunk.join(chunks[:count] + rest), token_ids=()) == replace(whole, token_ids=())


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("hermes", '{"name": "weather", "arguments": {"city": "Rome"}}\n</tool_call><|im_end|>tool:Sunny'),
        ("mistral", '"Rome"}, "id": "74196fe72"}]'),
        ("named_ids", '<|one|>functions.weather:0<|message|>{"city": "Rome"}'),
        ("fenced", '<|one|>weather\n```json\n{"city": "Rome"}\n```<|im_end|>tool:Sunny'),
        ("asks_only", '<|tool_call|>[{"name": "weather", "arguments": {"city": "Rome"}}]<|im_end|>tool:Sunny'),
        ("plain", '"Rome"}}\n</tool_call><|im_end|>\n<|im_start|>user\n<tool_response>\nSunny\n</tool_response>'),
    ],
)
async def test_calls_and_results_reach_the_next_prompt(stage, template, expected):
    call = {"id": "call_1", "type": "function", "function": {"name": "weather", "arguments": '{"city":"Rome"}'}}
    messages = [
        {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "tool_call_id": "call_1", "content": "Sunny"},
    ]
    for tool_choice in ("auto", "none"):
        body = ChatRequest(messages=messages, tools=TOOLS, tool_choice=tool_choice)
        (choice,) = await stage.on(template).preprocessor.prepare(body.lower(), "id")
        prompt = stage.tokenizer.decode(choice.generation.prompt_ids)
        assert (expected in prompt, "Books a trip" in prompt) == (True, tool_choice == "auto"), prompt


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tool_choice": "required"}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": named("other")}, "tool_choice"),
        ({"tools": TOOLS, "tool_choice": "any"}, "tool_choice"),
        ({"tools": TOOLS * 2}, "tools"),
        ({"tools": [named('a"b')]}, "tools[0].function.name"),
        ({"tools": [{"function": {"name": "a", "parameters": {"type": "string"}}}]}, "tools[0].function"),
        (
            {"tools": [*TOOLS, {"function": {"name": "a", "parameters": {"$ref": "#/x"}, "strict": True}}]},
            "tools[3].function.parameters",
        ),
        ({"tools": TOOLS, "guided_regex": ".*"}, "guided_regex"),
        ({"messages": [{"role": "tool", "tool_call_id": "a"}]}, "messages[0].content"),
    ],
)
async def test_a_mistake_is_named(stage, fields, param):
    assert (await stage.chat("hermes", **fields))["error"]["param"] == param


THOUGHT, NUMBERS = "<think>\nOne, two.\n</think>\n\n", {"type": "array", "items": {"type": "integer"}, "minItems": 2}


@pytest.mark.parametrize("fields", [{}, {"guided_json": NUMBERS}, {"guided_regex": ".+"}, {"tools": TOOLS}])
@pytest.mark.parametrize(
    ("template", "start", "reasoning"),
    [("thinker", THOUGHT, "One, two."), ("thinker", "", None), ("eager_thinker", THOUGHT[8:], "One, two.")],
)
async def test_thinking_goes_apart_and_the_constraint_starts_after_it(stage, template, start, reasoning, fields):
    choice = await stage.chat(template, start + "[1,2]", **fields)
    assert (choice["message"].get("reasoning_content"), choice["message"]["content"]) == (reasoning, "[1,2]")
    assert not choice.get("closed_at")


@pytest.mark.parametrize("template", ["thinker", "eager_thinker"])
async def test_endless_thinking_is_ended_in_time_for_the_answer(stage, template):
    script = "<think>" * (template == "thinker") + "Hm. " * 99
    for budget in range(7, 40, 3):
        choice = await stage.chat(template, script, guided_json=NUMBERS, max_tokens=budget)
        assert (len(json.loads(choice["message"]["content"])) >= 2, choice["finish_reason"]) == (True, "stop")
        assert choice["closed_at"][0] == "/reasoning_content"
    assert choice["message"]["reasoning_content"].startswith("Hm. Hm. Hm.")
    choice = await stage.chat(template, script, max_tokens=9)
    assert (choice["message"]["content"], choice["finish_reason"]) == ("", "length")


@pytest.mark.parametrize(
    ("template", "script", "fields", "expected"),
    [
        ("bracket_thinker", "[THINK]Hm, naïve 🦜[/THINK]Yes", {}, ("Hm, naïve 🦜", "Yes", "stop")),
        ("bracket_thinker", "[THINK]Hm[/THINK](a)", {"tools": TOOLS}, ("Hm", "(a)", "stop")),  # one token has `](`
        ("bracket_thinker", "[THIN air]", {}, (None, "[THIN air]", "stop")),
        ("bracket_thinker", "[THINK]Hm[/TH", {}, ("Hm[/TH", "", "stop")),
        ("thinker", "<think>a, b</think>\n\nc, d", {"stop": ","}, ("a, b", "c", "stop")),
        ("thinker", "<think>a</think>b<|im_start|>c", {}, ("a", "bc", "stop")),
        ("thinker", "<think>a</think>b<|im_start|>c", {"skip_special_tokens": False}, ("a", "b<|im_start|>c", "stop")),
        ("thinker", "<think>a</think>b.c", {"stop_token_ids": [30]}, ("a", "b", "stop")),
        (
            "thinker",
            "<think>a</think>b.c",
            {"stop_token_ids": [30], "include_stop_str_in_output": True},
            ("a", "b.", "stop"),
        ),
        ("thinker", "<think>a</think>b", {"ignore_eos": True, "max_tokens": 5}, ("a", "b", "length")),
    ],
)
async def test_a_reply_that_only_thinks_keeps_every_option_of_free_text(stage, template, script, fields, expected):
    choice = await stage.chat(template, script, **fields)
    message = choice["message"]
    assert (message.get("reasoning_content"), message["content"], choice["finish_reason"]) == expected


async def test_the_tokens_after_the_opener_up_to_the_closer_count_as_reasoning(stage):
    usage = (await stage.chat("thinker", "<think>One two</think>\n\nThree"))["usage"]
    assert usage["completion_tokens_details"] == {"reasoning_tokens": 3}


async def test_thinking_can_be_turned_off(stage):
    message = (await stage.chat("thinker", THOUGHT, guided_json=NUMBERS, reasoning_effort="none", max_tokens=9))[
        "message"
    ]
    assert ("reasoning_content" in message, message["content"].lstrip()[0]) == (False, "[")
