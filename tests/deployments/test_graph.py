"""What only the graph can show. tests/end_to_end has the API itself, in one process."""

import os
import re
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
from PIL import Image

from tests.end_to_end import test_bad_input, test_generation, test_guided, test_pooling, test_routes
from tests.end_to_end.test_guided import ask, choice_of  # noqa: F401
from tests.end_to_end.test_pooling import reference  # noqa: F401
from tests.pictures import as_file, data_url
from tests.serving import error_of
from tests.toolbox import TOOLS, check_call, slow_schema
from tests.waiting import eventually

# These depend on a proxy, or on what travels between replicas, so they run here too.
test_other_mistakes = test_bad_input.test_other_mistakes_are_openai_errors_too
test_an_oversized_body = test_bad_input.test_an_oversized_body_is_refused_before_it_ends
test_bad_requests_beside_a_stream = test_bad_input.test_bad_requests_do_not_disturb_a_running_stream
test_chat = test_generation.test_chat_equals_transformers
test_a_stop_string = test_generation.test_a_stop_string_inside_tokens_ends_the_text_and_the_engine
test_logprobs = test_generation.test_echoed_logprobs_equal_transformers
test_warm_streams = test_generation.test_200_warm_streams_ask_the_registry_nothing
test_a_small_budget = test_guided.test_a_small_budget_is_refused_with_one_that_is_enough
test_a_closed_reply = test_guided.test_the_sdk_parses_a_closed_reply_and_the_model_writes_the_later_fields
test_embeddings = test_pooling.test_the_sdks_defaults_get_base64_of_little_endian_float32
test_the_tokenizer = test_routes.test_tokenize_and_detokenize_equal_the_tokenizer


def test_a_call_comes_back_and_so_does_a_wrong_task(ask, http):  # noqa: F811
    (call,) = choice_of(ask(tools=TOOLS, tool_choice="required", parallel_tool_calls=False))["message"]["tool_calls"]
    check_call(**call["function"])
    assert "It serves /v1/embeddings" in error_of(ask(model="embedder"))["message"]
    assert http.get("/v1/models", headers={"X-Request-ID": "mine"}).headers.get_list("x-request-id") == ["mine"]


def test_a_body_past_rays_message_limit_gets_through(http):
    reply = http.post("/detokenize", json={"model": "small", "tokens": [1000] * 1_500_000})
    assert len(reply.json()["prompt"]) >= 1_500_000


def test_so_do_the_pixels_of_a_12_megapixel_photo(ask):  # noqa: F811
    url = data_url(as_file(Image.new("RGB", (4000, 3000), "red"), "JPEG"))
    messages = [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]
    assert choice_of(ask(model="vision", messages=messages, guided_choice=["red"]))["text"] == "red"


def test_each_replica_is_a_process_in_stats_and_in_the_log(server, replica):
    stats = server.stats()
    assert {each["role"] for each in stats["replicas"]} == {"ingress", "preprocess", "model", "postprocess", "registry"}
    assert len({each["pid"] for each in stats["replicas"]}) == len(stats["replicas"]) == 7
    assert re.search(rf"model-small .* runs on {replica('small')['device']}, on the fused path", server.log.read_text())


def test_replicas_share_one_build_of_each_models_entries(server):
    counts = server.stats()["registry"]
    for kind in ("architecture", "vocabulary"):
        assert counts[kind]["builds"] == 3
        assert counts[kind]["hits"] >= 3


@pytest.mark.parametrize("fields", [{"regex": r"race \d{4}"}, {"guided_json": {"enum": ["race", "on"]}}])
def test_racing_requests_share_one_build_and_warm_ones_ask_for_nothing(ask, server, fields):  # noqa: F811
    test_guided.check_racing_requests(ask, server, fields, ["small"] * 8)


def test_a_huge_schema_is_stopped_and_holds_up_nobody(ask, replica):  # noqa: F811
    workers = psutil.Process(replica("registry")["pid"]).children()
    spent = {worker: worker.cpu_times().user for worker in workers}
    with ThreadPoolExecutor(1) as pool:
        slow = pool.submit(ask, guided_json=slow_schema())
        busy = eventually(lambda: next(each for each in workers if each.cpu_times().user > spent[each] + 0.2))
        assert choice_of(ask(guided_json={"enum": ["cheap", "new"]}))["text"].strip() in ('"cheap"', '"new"')
        assert not slow.done()
        assert "was stopped: it took over 3 s" in error_of(slow.result())["message"]
    assert not busy.is_running()


@pytest.mark.parametrize("role", ["ingress", "postprocess", "registry"])
def test_light_stages_do_not_load_torch(replica, role):
    assert not [each.path for each in psutil.Process(replica(role)["pid"]).memory_maps() if "libtorch" in each.path]


def test_the_tuned_path_is_in_use(server):
    port = int(server.url.rpartition(":")[2])
    (haproxy,) = (each for each in server.process.children(recursive=True) if each.name() == "haproxy")
    assert port in {connection.laddr.port for connection in haproxy.net_connections()}
    if sys.platform == "linux":
        assert os.sched_getscheduler(server.replica("ingress")["pid"]) == os.SCHED_BATCH


def test_ray_has_a_private_home(server):
    (dashboard,) = (it for it in server.process.children(recursive=True) if "dashboard.py" in " ".join(it.cmdline()))
    assert Path(dashboard.environ()["HOME"]).name.startswith("endstop-")


def test_the_applications_runtime_env_reaches_every_replica(server):
    replicas = server.stats()["replicas"]
    assert {psutil.Process(each["pid"]).environ().get("OF_THE_APPLICATION") for each in replicas} == {"1"}
