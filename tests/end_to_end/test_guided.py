import json
import re
from concurrent.futures import ThreadPoolExecutor

import jsonschema
import pydantic
import pytest

from tests.serving import error_of

STRING = {"type": "string"}
REVIEW = {
    "type": "object",
    "properties": {"criteria": {"type": "array", "items": STRING, "minItems": 1}, "response": STRING},
    "required": ["criteria", "response"],
}
NUMBER = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"], "additionalProperties": False}
ASK = [{"role": "user", "content": "Write a long review of a novel, as JSON."}]
ROUTES = {"/v1/chat/completions": {"messages": ASK}, "/v1/completions": {"prompt": "A review:"}}
LARK, GBNF = 'start: "<" /[0-9]+/ ">"', 'root ::= "<" [0-9]+ ">"'
IS_NUMBER, IS_TAG = r'\s*\{\s*"n"\s*:\s*-?\d+\s*\}\s*', r"<\d+>"
IS_OBJECT = r"\s*\{.*\}\s*"


class Person(pydantic.BaseModel):
    summary: str
    name: str
    age: int


@pytest.fixture(scope="module")
def ask(http):
    def post(**fields):
        return http.post("/v1/chat/completions", json={"model": "small", "messages": ASK, "max_tokens": 24} | fields)

    return post


def choice_of(response):
    assert response.status_code == 200, response.text
    (choice,) = response.json()["choices"]
    return choice | {"text": choice["message"]["content"]} if "message" in choice else choice


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        (
            {
                "response_format": {
                    "type": "json_schema",
                    "json_schema": {"name": "a", "schema": NUMBER, "strict": True},
                }
            },
            IS_NUMBER,
        ),
        ({"response_format": {"type": "json_object", "schema": NUMBER}}, IS_NUMBER),
        ({"response_format": {"type": "json_object"}}, IS_OBJECT),
        ({"structured_outputs": {"json": NUMBER}}, IS_NUMBER),
        ({"structured_outputs": {"json_object": True}}, IS_OBJECT),
        ({"structured_outputs": {"regex": IS_TAG}}, IS_TAG),
        ({"structured_outputs": {"choice": ["<1>", "<2>"]}}, "<[12]>"),
        ({"structured_outputs": {"grammar": LARK}}, IS_TAG),
        (
            {"guided_json": NUMBER, "guided_decoding_backend": "xgrammar", "response_format": {"type": "text"}},
            IS_NUMBER,
        ),
        ({"guided_json": json.dumps(NUMBER), "json_style": "spaced"}, r'\{"n": -?\d+\}'),
        ({"guided_regex": IS_TAG}, IS_TAG),
        ({"guided_choice": ["only this"]}, "only this"),
        ({"guided_grammar": GBNF}, IS_TAG),
        ({"json_schema": json.dumps(NUMBER)}, IS_NUMBER),
        ({"regex": ".{1,500}"}, ".{1,500}"),
        ({"ebnf": GBNF}, IS_TAG),
        ({"grammar": LARK}, IS_TAG),
    ],
)
def test_every_spelling_is_enforced(http, route, fields, pattern):
    choice = choice_of(http.post(route, json={"model": "small", "max_tokens": 8} | ROUTES[route] | fields))
    assert re.fullmatch(pattern, choice["text"], re.S)
    assert choice["finish_reason"] == "stop"


@pytest.mark.parametrize("model", ["small", "org/tiny"])
def test_every_200_validates_whatever_the_budget(http, model):
    def run(budget):
        body = {"model": model, "prompt": "A review:", "max_tokens": budget, "temperature": 1, "top_k": 0}
        return budget, http.post("/v1/completions", json=body | {"guided_json": REVIEW, "seed": budget})

    with ThreadPoolExecutor(16) as pool:
        for budget, response in pool.map(run, range(8, 65)):
            if response.status_code == 400:
                assert budget < response.json()["error"]["required_tokens"] <= 32
                continue
            jsonschema.validate(json.loads(choice_of(response)["text"]), REVIEW)
            assert response.json()["usage"]["completion_tokens"] <= budget


@pytest.mark.parametrize(
    "pressure",
    [
        lambda ids: {"logit_bias": {ids(" "): 100, ids("\n"): 100, ids("\t"): 100}},
        lambda ids: {"logit_bias": {ids("<|im_end|>"): 100, ids("<|endoftext|>"): 100, ids("<|im_start|>"): 100}},
        lambda ids: {"logit_bias": {ids('"'): -100, ids('",'): -100, ids("}"): -100, ids("\\"): 100}},
        lambda ids: {"stop": ['"', "e"], "stop_token_ids": [ids('":')]},
        lambda ids: {"min_tokens": 24},
        lambda ids: {"ignore_eos": True, "top_k": 1, "n": 2},
    ],
)
def test_nothing_leaves_half_a_document(ask, small_tokenizer, pressure):
    fields = pressure(lambda text: small_tokenizer.encode(text)[0])
    choices = ask(guided_json=REVIEW, **fields).raise_for_status().json()["choices"]
    assert len(choices) == fields.get("n", 1)
    for choice in choices:
        jsonschema.validate(json.loads(choice["message"]["content"]), REVIEW)


def test_an_end_token_ends_an_open_pattern_unless_it_is_held_off(ask, small_tokenizer):
    fields = {"regex": "[a-z]+", "logit_bias": {small_tokenizer.eos_token_id: 100}, "return_token_ids": True}
    ended, held = choice_of(ask(**fields)), choice_of(ask(**fields, ignore_eos=True))
    assert (len(ended["token_ids"]), ended["closed_early"]) == (2, False)
    assert (len(held["token_ids"]), held["closed_at"]) == (24, [""])


def test_the_sdk_parses_a_closed_reply_and_the_model_writes_the_later_fields(client):
    text = "Mary Jones is 42 years old. She is a baker who lives by the sea, and she sails a small boat on Sundays."
    messages = [{"role": "user", "content": f"{text}\nGive a summary of the text, her name and her age, as JSON."}]
    options = {"model": "small", "messages": messages, "response_format": Person, "temperature": 0, "max_tokens": 32}
    whole = client.chat.completions.parse(**options).choices[0]
    assert (whole.message.parsed.name, whole.message.parsed.age) == ("Mary Jones", 42)
    assert (whole.finish_reason, whole.closed_early, whole.closed_at) == ("stop", True, ["/summary"])
    with client.chat.completions.stream(**options) as stream:
        last = [event.chunk.choices[0] for event in stream if event.type == "chunk"][-1]
        assert stream.get_final_completion().choices[0].message.parsed == whole.message.parsed
    assert (last.closed_early, last.closed_at) == (True, ["/summary"])


def test_with_an_ample_budget_closing_and_truncating_agree(ask):
    bounded = NUMBER | {"properties": {"n": {"type": "integer", "minimum": 0, "maximum": 10**9}}}
    fields = {"guided_json": bounded, "seed": 3, "max_tokens": 200}
    closed, truncated = choice_of(ask(**fields)), choice_of(ask(**fields, on_budget="truncate"))
    assert closed == truncated
    assert (closed["closed_early"], closed["closed_at"]) == (False, [])


def test_a_small_budget_is_refused_with_one_that_is_enough(ask):
    error = ask(guided_json=REVIEW, max_completion_tokens=4, stream=True).json()["error"]
    assert (error["code"], error["param"]) == ("budget_too_small", "max_completion_tokens")
    assert f"is 4, but a reply for this schema needs {error['required_tokens']}" in error["message"]
    jsonschema.validate(
        json.loads(choice_of(ask(guided_json=REVIEW, max_tokens=error["required_tokens"]))["text"]), REVIEW
    )


def test_the_context_is_a_budget_too(http):
    body = {"model": "radix-16", "guided_json": REVIEW}
    assert (
        "Shorten the prompt"
        in http.post("/v1/completions", json=body | {"prompt": [5] * 125}).json()["error"]["message"]
    )
    jsonschema.validate(
        json.loads(choice_of(http.post("/v1/completions", json=body | {"prompt": [5] * 110}))["text"]), REVIEW
    )


@pytest.mark.parametrize(
    ("fields", "start"),
    [({"guided_json": REVIEW, "json_style": "compact"}, '{"crit'), ({"grammar": 'start: "1 2 3 4"'}, "1 ")],
)
def test_a_reply_that_is_cut_off_says_length(ask, fields, start):
    choice = choice_of(ask(**fields, max_tokens=2, on_budget="truncate"))
    assert (choice["text"], choice["finish_reason"], choice["closed_early"]) == (start, "length", False)


def test_an_enum_of_chinese_words_is_plain_utf8(ask):
    assert choice_of(ask(guided_json={"enum": ["北京", "上海"]}))["text"].strip() in ('"北京"', '"上海"')


def test_forced_tokens_take_no_steps_and_change_no_token(ask, when_idle):
    fields = {f"the_field_number_{index}": {"type": "boolean"} for index in range(4)}
    schema = {"type": "object", "properties": fields, "required": list(fields), "additionalProperties": False}
    options = {"guided_json": schema, "max_tokens": 100, "temperature": 0, "return_token_ids": True}
    before = when_idle("small")["steps"]
    jumped = choice_of(ask(**options))
    assert when_idle("small")["steps"] - before < len(jumped["token_ids"]) / 3
    stepped = choice_of(ask(**options, logprobs=True))
    assert stepped["token_ids"] == jumped["token_ids"]
    assert "".join(entry["token"] for entry in stepped["logprobs"]["content"]) == jumped["text"]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"guided_json": NUMBER, "regex": "a"}, "regex", "guided_json and regex are both"),
        ({"structured_outputs": {"regex": "a", "choice": ["a"]}}, "structured_outputs.choice", "both"),
        ({"guided_json": {"properties": {"a": {"type": 5}}}}, "guided_json", "type at #/properties/a/type"),
        ({"guided_json": "{"}, "guided_json", "not valid JSON"),
        ({"guided_json": [1]}, "guided_json", "must be a JSON Schema"),
        ({"response_format": {"type": "json_schema"}}, "response_format", "json_schema is required"),
        ({"response_format": {"type": "yaml"}}, "response_format.type", "json_object"),
        ({"structured_outputs": {"structural_tag": "a"}}, "structured_outputs.structural_tag", "not supported"),
        ({"guided_choice": []}, "guided_choice", "at least 1"),
        ({"guided_regex": "["}, "guided_regex", "unterminated"),
        ({"guided_grammar": "start: missing"}, "guided_grammar", "missing"),
        ({"guided_json": NUMBER, "on_budget": "drop"}, "on_budget", "truncate"),
    ],
)
def test_a_bad_constraint_is_named(ask, fields, param, cause):
    error = error_of(ask(**fields))
    assert error["param"] == param
    assert cause in error["message"]


QUOTING = {"type": "object", "properties": {"q": STRING | {"x-quote": True, "minLength": 18}}, "required": ["q"]}


def test_a_prefill_is_no_source_for_a_quote(ask):
    messages = [*ASK, {"role": "assistant", "content": '{"q":"The moon is made of cheese'}]
    assert (
        "begins that way"
        in error_of(ask(messages=messages, continue_final_message=True, guided_json=QUOTING))["message"]
    )


@pytest.mark.parametrize("on_budget", ["close", "truncate"])
def test_a_tool_with_nothing_to_quote_is_not_called_and_leaves_the_others(ask, on_budget):
    cite, count = (
        {"type": "function", "function": {"name": name, "parameters": schema}}
        for name, schema in (("cite", QUOTING), ("count", NUMBER))
    )
    fields = {"messages": [{"role": "user", "content": "Cite!"}], "max_tokens": 60, "on_budget": on_budget}
    fields |= {"temperature": 0, "parallel_tool_calls": False}
    (call,) = choice_of(ask(**fields, tools=[cite, count], tool_choice="required"))["message"]["tool_calls"]
    assert call["function"]["name"] == "count"
    assert not choice_of(ask(**fields, tools=[cite]))["message"].get("tool_calls")
    assert "no span" in error_of(ask(**fields, tools=[cite], tool_choice="required"))["message"]


def check_racing_requests(ask, server, fields, models):
    def counts_after_a_burst():
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda model: choice_of(ask(**fields, model=model)), models))
        return server.stats()["registry"]["grammar"]

    before, cold = server.stats()["registry"]["grammar"], counts_after_a_burst()
    assert cold["builds"] == before["builds"] + 1
    assert counts_after_a_burst() == cold


@pytest.mark.parametrize("fields", [{"regex": r"race \d{4}"}, {"guided_json": {"enum": ["race", "on"]}}])
def test_racing_requests_to_two_models_share_one_build_and_warm_ones_ask_for_nothing(ask, server, fields):
    check_racing_requests(ask, server, fields, ["small", "radix-16"] * 4)
