"""A model that was trained to call tools, under real clients. `benchmarks.agents` has those that install slowly."""

import json

import pytest

from benchmarks.agents import libraries, task
from benchmarks.server import endstop_serve
from tests.serving import client, http  # noqa: F401


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    settings = ["--set", "name=model", "--set", "kv_cache_tokens=2048", "--set", "threads=1"]
    with endstop_serve(tmp_path_factory.mktemp("granite"), "--in-process", task.MODEL, *settings) as running:
        yield running


def test_anthropics_tool_runner_gets_the_right_answer(server):
    task.calls.clear()
    answer = libraries.anthropic(server.url)
    assert task.is_right(task.calls, answer), (task.calls, answer)


def test_so_does_a_loop_over_stored_responses(client):  # noqa: F811
    task.calls.clear()
    options = {"model": "model", "temperature": 0, "tools": [{"type": "function", **each} for each in task.FUNCTIONS]}
    response = client.responses.create(input=task.QUESTION, **options)
    for _ in task.TOOLS:
        (call,) = response.output
        result = task.TOOLS[call.name](**json.loads(call.arguments))
        items = [{"type": "function_call_output", "call_id": call.call_id, "output": result}]
        response = client.responses.create(input=items, previous_response_id=response.id, **options)
    assert task.is_right(task.calls, response.output_text), (task.calls, response.output_text)
