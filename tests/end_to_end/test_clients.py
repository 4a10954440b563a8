"""Clients that people already use, each as its own documentation shows."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path
from typing import Literal

import instructor
import openai
import outlines
import pytest
from langchain_core.messages import ToolMessage
from langchain_openai import ChatOpenAI
from pydantic import BaseModel, Field

from tests.pictures import as_file, data_url, disc
from tests.toolbox import TOOLS, Trip, check_call, named

ASK = "Ada Lovelace is 36 years old. Who is she?"
MESSAGES = [{"role": "user", "content": ASK}]
SHORT = {"model": "small", "max_tokens": 48, "temperature": 0}


class Person(BaseModel):
    """Records a person."""

    name: str
    age: int = Field(ge=0, le=120)


@pytest.fixture(scope="module")
def strict(client):
    return openai.OpenAI(base_url=client.base_url, api_key="unused", max_retries=0, _strict_response_validation=True)


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(("tool_choice", "reason"), [("required", "tool_calls"), (named("weather"), "stop")])
def test_the_sdk_gets_valid_calls_from_a_model_that_knows_no_tools(strict, stream, tool_choice, reason):
    options = SHORT | {
        "messages": [{"role": "user", "content": "Write a poem."}],
        "tools": TOOLS,
        "tool_choice": tool_choice,
    }
    if stream:
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        for chunk in strict.chat.completions.create(**options, stream=True):
            state.handle_chunk(chunk)
    choice = (state.get_final_completion() if stream else strict.chat.completions.create(**options)).choices[0]
    for call in choice.message.tool_calls:
        check_call(call.function.name, call.function.arguments)
    assert (choice.finish_reason, choice.message.content or None) == (reason, None)
    assert reason == "tool_calls" or [call.function.name for call in choice.message.tool_calls] == ["weather"]


def test_the_sdk_parses_nested_arguments_and_sends_a_result_back(strict):
    tools, messages = [openai.pydantic_function_tool(Trip)], [{"role": "user", "content": "Paris to Rome by train."}]
    options = SHORT | {"tools": tools, "max_tokens": 80}
    message = strict.chat.completions.parse(**options, messages=messages, tool_choice="required").choices[0].message
    assert isinstance(message.tool_calls[0].function.parsed_arguments, Trip)
    messages += [message, *({"role": "tool", "tool_call_id": it.id, "content": "Booked."} for it in message.tool_calls)]
    assert (
        strict.chat.completions.create(**SHORT, messages=messages, tools=tools, tool_choice="none")
        .choices[0]
        .message.content
    )


def test_the_sdk_parses_replies_whole_and_streamed(strict):
    person = strict.chat.completions.parse(**SHORT, messages=MESSAGES, response_format=Person).choices[0].message.parsed
    with strict.chat.completions.stream(**SHORT, messages=MESSAGES, response_format=Person) as stream:
        assert stream.get_final_completion().choices[0].message.parsed == person
    options = {"model": "small", "input": ASK, "temperature": 0, "max_output_tokens": 48, "text_format": Person}
    assert strict.responses.parse(**options).output_parsed == person
    with strict.responses.stream(**options) as stream:
        assert stream.get_final_response().output_parsed == person
    assert "Ada" in person.name


def test_responses_take_an_image_as_chat_does(strict):
    url, options = data_url(as_file(disc("red"))), {"model": "vision", "temperature": 0}
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What is it?"}]
    chat = strict.chat.completions.create(**options, max_tokens=4, messages=[{"role": "user", "content": content}])
    content = [{"type": "input_image", "image_url": url}, {"type": "input_text", "text": "What is it?"}]
    response = strict.responses.create(**options, max_output_tokens=4, input=[{"role": "user", "content": content}])
    assert (response.output_text, response.usage.input_tokens) == (
        chat.choices[0].message.content,
        chat.usage.prompt_tokens,
    )


def test_null_means_absent_and_any_message_may_be_parts(http):
    def post(wrap, **fields):
        turns = [("system", "Be brief."), ("user", "Hi"), ("assistant", "Hello."), ("user", "Who are you?")]
        messages = [{"role": role, "content": wrap(text)} for role, text in turns]
        reply = http.post(
            "/v1/chat/completions", json={"model": "small", "messages": messages, "seed": 1, "max_tokens": 6} | fields
        )
        return reply.json()["choices"], reply.json()["usage"]["prompt_tokens"]

    assert post(lambda text: [{"type": "text", "text": text}], temperature=None, tool_choice=None, tools=[]) == post(
        str
    )


def test_usage_comes_alone_after_the_finish(http):
    body = SHORT | {"messages": MESSAGES, "max_tokens": 3, "stream": True, "stream_options": {"include_usage": True}}
    *_, finish, usage, done = re.findall("data: (.*)", http.post("/v1/chat/completions", json=body).text)
    assert json.loads(finish)["choices"][0]["finish_reason"] == "length"
    assert (json.loads(usage)["choices"], json.loads(usage)["usage"]["completion_tokens"], done) == ([], 3, "[DONE]")


@pytest.mark.parametrize("uses_responses", [False, True])
def test_langchain(client, uses_responses):
    model = ChatOpenAI(base_url=str(client.base_url), api_key="unused", use_responses_api=uses_responses, **SHORT)
    for method in ("json_schema", "function_calling"):
        assert isinstance(model.with_structured_output(Person, method=method).invoke(ASK), Person)
    bound = model.bind_tools([Person], tool_choice="any")
    first, *rest = bound.stream(ASK)
    reply = sum(rest, first)
    assert Person(**reply.tool_calls[0]["args"]) == Person(**bound.invoke(ASK).tool_calls[0]["args"])
    results = [ToolMessage("Saved.", tool_call_id=call["id"]) for call in reply.tool_calls]
    assert model.bind_tools([Person]).invoke([("user", ASK), reply, *results]).usage_metadata["output_tokens"]


@pytest.mark.parametrize("mode", ["TOOLS", "JSON_SCHEMA", "RESPONSES_TOOLS"])
def test_instructor(client, mode):
    patched = instructor.from_openai(client, mode=instructor.Mode[mode])
    if mode == "RESPONSES_TOOLS":
        person = patched.responses.create(
            model="small", input=ASK, response_model=Person, max_output_tokens=48, max_retries=0
        )
    else:
        person = patched.chat.completions.create(**SHORT, messages=MESSAGES, response_model=Person, max_retries=0)
    assert isinstance(person, Person)


def test_outlines(client):
    for connect in (outlines.from_openai, outlines.from_vllm):
        Person.model_validate_json(connect(client, "small")(ASK, Person, max_tokens=48))
    model = outlines.from_vllm(client, "small")
    assert model("Is ice cold?", Literal["yes", "no"], max_tokens=8) in ("yes", "no")
    assert re.fullmatch(r"\d{4}", model("A year?", outlines.types.Regex(r"[0-9]{4}"), max_tokens=8))
    assert "".join(model.stream("A sum?", outlines.types.CFG('start: "1+" "2"'), max_tokens=8)) == "1+2"


@pytest.mark.parametrize("name", ["chat", "extract", "tools", "responses", "embeddings"])
def test_each_example_runs(client, name):
    model = "embedder" if name == "embeddings" else "small"
    environment = os.environ | {"ENDSTOP_URL": str(client.base_url), "ENDSTOP_MODEL": model}
    script = Path(__file__).parents[2] / f"examples/{name}.py"
    assert subprocess.check_output([sys.executable, script], env=environment, text=True).strip()
