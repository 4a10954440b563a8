import re

import openai
import psutil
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


def test_a_body_past_rays_message_limit_gets_through(http):
    reply = http.post("/detokenize", json={"model": "small", "tokens": [1000] * 1_500_000})
    assert len(reply.json()["prompt"]) >= 1_500_000


def test_stats_and_the_log_name_each_replicas_device_and_path(server, replica):
    stats = server.stats()
    assert {each["role"] for each in stats["replicas"]} == {"ingress", "preprocess", "model", "postprocess", "registry"}
    assert len({each["pid"] for each in stats["replicas"]}) == len(stats["replicas"]) == 14
    assert (replica("small")["path"], replica("org/tiny")["path"]) == ("fused", "general")
    assert re.search(rf"model-small .* runs on {replica('small')['device']}, on the fused path", server.log.read_text())


def test_ten_models_of_six_checkpoints_cost_six_builds(server):
    counts = server.stats()["registry"]
    for kind in ("architecture", "vocabulary"):
        assert counts[kind]["builds"] == 6
        assert counts[kind]["hits"] >= 10


@pytest.mark.parametrize("role", ["ingress", "postprocess", "registry"])
def test_light_stages_do_not_load_torch(replica, role):
    assert not [each.path for each in psutil.Process(replica(role)["pid"]).memory_maps() if "libtorch" in each.path]


def test_the_tuned_path_is_in_use(server):
    port = int(server.url.rpartition(":")[2])
    (haproxy,) = (each for each in server.process.children(recursive=True) if each.name() == "haproxy")
    assert port in {connection.laddr.port for connection in haproxy.net_connections()}


def test_the_docs_describe_every_route_and_every_reference_resolves(http):
    assert "swagger" in http.get("/docs").text
    document = http.get("/openapi.json")
    assert {"/v1/chat/completions", "/v1/completions", "/tokenize", "/health"} <= document.json()["paths"].keys()
    references = set(re.findall(r'"\$ref":"#/components/schemas/([^"]+)"', document.text))
    assert {"Message", "ErrorReply"} <= references <= document.json()["components"]["schemas"].keys()
