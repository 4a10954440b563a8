import re

import openai
import pytest


def test_models_are_listed_with_their_longest_request(client):
    lengths = {model.id: model.max_model_len for model in client.models.list()}
    assert lengths.items() >= {"small": 8192, "org/tiny": 256, "radix-1": 128}.items()
    assert client.models.retrieve("org/tiny").id == "org/tiny"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("absent")


def test_tokenize_and_detokenize_equal_the_tokenizer(http, small_tokenizer):
    text, messages = "naïve 🦜<|im_end|>", [{"role": "user", "content": "hi"}]
    reply = http.post("/tokenize", json={"model": "small", "prompt": text}).json()
    assert reply == {"tokens": small_tokenizer.encode(text), "count": len(reply["tokens"]), "max_model_len": 8192}
    assert http.post("/detokenize", json={"model": "small", "tokens": reply["tokens"]}).json() == {"prompt": text}
    expected = small_tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]
    assert http.post("/tokenize", json={"model": "small", "messages": messages}).json()["tokens"] == expected


def test_stats_and_the_log_name_each_models_device_and_path(server, replica):
    assert len({each["replica"] for each in server.stats()["replicas"]}) == 10
    assert (replica("small")["path"], replica("org/tiny")["path"]) == ("fused", "general")
    assert f"runs on {replica('small')['device']}, on the fused path" in server.log.read_text()


def test_ten_models_of_six_checkpoints_cost_six_builds(server):
    counts = server.stats()["registry"]
    assert counts["architecture"]["builds"] == counts["vocabulary"]["builds"] == 6


def test_the_docs_describe_every_route_and_every_reference_resolves(http):
    assert "swagger" in http.get("/docs").text
    document = http.get("/openapi.json")
    assert {"/v1/chat/completions", "/v1/completions", "/tokenize", "/health"} <= document.json()["paths"].keys()
    references = set(re.findall(r'"\$ref":"#/components/schemas/([^"]+)"', document.text))
    assert {"Message", "ErrorReply"} <= references <= document.json()["components"]["schemas"].keys()
