"""Real vLLM in the real graph, through HTTP."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx
import jsonschema
import psutil
import pytest

from benchmarks.server import SMALL_MODEL, config_file, endstop_serve
from tests.end_to_end.test_guided import ASK, REVIEW, choice_of
from tests.engines.driving import VLLM_ARGS
from tests.tiny import reference_greedy
from tests.waiting import eventually

pytestmark = pytest.mark.vllm

MODEL = "async"  # vLLM's default scheduler. tests/engines/contract has the other too.


@pytest.fixture(scope="module")
def server(small_folder, tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    shared = {"id": SMALL_MODEL, "device": "cpu", "dtype": "float32", "kv_cache_tokens": 2048, "page_size": 32}
    models = [
        shared | {"name": "native"},
        shared | {"name": MODEL, "engine": "vllm", "engine_args": VLLM_ARGS | {"async_scheduling": True}},
    ]
    with endstop_serve(folder, "--config", config_file(folder, models=models)) as running:
        yield running


@pytest.fixture(scope="module")
def http(server):
    with httpx.Client(base_url=server.url, timeout=300, trust_env=False) as client:
        yield client


@pytest.fixture
def chat(http):
    return lambda model, **fields: http.post("/v1/chat/completions", json={"model": model, "messages": ASK} | fields)


def test_the_log_and_stats_say_what_runs_and_why(server):
    stats = server.replica(MODEL)
    assert (stats["engine"], stats["path"], stats["device"], stats["kv"]["total"]) == ("vllm", MODEL, "cpu", 64)
    assert f"{MODEL} gets the vllm engine, because engine is vllm." in server.log.read_text()
    assert "native gets the native engine, because it has no GPU." in server.log.read_text()


def test_every_document_is_valid_at_12_24_and_48_tokens(server, chat):
    def ask(case):
        return chat(MODEL, guided_json=REVIEW, max_tokens=case[0], seed=case[1], temperature=1)

    cases = [(budget, seed) for budget in (12, 24, 48) for seed in range(10)]
    with ThreadPoolExecutor(30) as pool:
        responses = list(pool.map(ask, cases))
    for (budget, _), response in zip(cases, responses, strict=True):
        jsonschema.validate(json.loads(choice_of(response)["text"]), REVIEW)
        assert choice_of(response)["finish_reason"] == "stop"
        assert response.json()["usage"]["completion_tokens"] <= budget
    assert sum(bool(choice_of(response).get("closed_at")) for response in responses) > 15
    assert server.stats()["registry"]["grammar"]["builds"] == 1


def test_greedy_replies_are_the_native_engines(chat):
    for fields in ({"logprobs": True, "top_logprobs": 2}, {"guided_json": REVIEW}):
        ours, native = (
            choice_of(chat(name, temperature=0, max_tokens=24, return_token_ids=True, **fields))
            for name in (MODEL, "native")
        )
        assert (ours["token_ids"], ours.get("closed_at")) == (native["token_ids"], native.get("closed_at"))
        if ours["logprobs"]:
            values = [[entry["logprob"] for entry in each["logprobs"]["content"]] for each in (ours, native)]
            assert values[0] == pytest.approx(values[1], abs=1e-3)


def test_an_aborted_request_leaves_no_kv_in_use(server, http):
    before = server.replica(MODEL)["generated_tokens"]
    body = {"model": MODEL, "prompt": "Once", "max_tokens": 2000, "ignore_eos": True, "stream": True}
    with http.stream("POST", "/v1/completions", json=body) as response:
        lines = response.iter_lines()
        next(lines)
        assert server.replica(MODEL)["kv"]["used"] > 0
    eventually(lambda: server.replica(MODEL)["running"] == 0)
    stats = server.replica(MODEL)
    assert (stats["kv"]["used"], stats["kv"]["free"] + stats["kv"]["cached"]) == (0, 64)
    assert stats["generated_tokens"] - before < 1000


def test_more_biases_than_vllm_takes_get_a_400_and_harm_nothing(chat):
    refusal = chat(MODEL, max_tokens=1, logit_bias=dict.fromkeys(range(1025), 1))
    assert (refusal.status_code, refusal.json()["error"]["param"]) == (400, "logit_bias")
    assert chat(MODEL, max_tokens=1, logit_bias=dict.fromkeys(range(1024), 1)).status_code == 200


@pytest.mark.parametrize("victim", ["replica", "engine"])
def test_a_stream_outlives_vllm_and_no_process_outlives_its_replica(server, http, small_reference, victim):
    replica = psutil.Process(eventually(lambda: server.replica(MODEL))["pid"])
    family, prompt, token_ids = [replica, *replica.children(recursive=True)], [504, 1165, 314], []
    body = {"model": MODEL, "prompt": prompt, "max_tokens": 24, "temperature": 0, "ignore_eos": True}
    with http.stream("POST", "/v1/completions", json=body | {"stream": True, "return_token_ids": True}) as response:
        for line in response.iter_lines():
            if line.startswith("data: {"):
                if not token_ids:
                    (replica if victim == "replica" else next(it for it in family if "Engine" in it.name())).kill()
                token_ids += json.loads(line[6:])["choices"][0]["token_ids"]
    assert token_ids == reference_greedy(small_reference, prompt, 24)
    eventually(lambda: not any(each.is_running() and each.status() != psutil.STATUS_ZOMBIE for each in family))
