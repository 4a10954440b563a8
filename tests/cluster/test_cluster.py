"""One cluster of two nodes. The tests run in order: it starts at zero replicas, and ends with a node lost."""

import asyncio
import contextlib
import itertools
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import aiohttp
import httpx
import jsonschema
import openai
import promql_parser
import psutil
import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from benchmarks.server import SMALL_MODEL, running
from endstop_cli.environment import free_ports, quiet_environment
from endstop_cli.serve_config import ServeConfig
from tests.adapters import save_adapter
from tests.batches import BATCH, line, rows
from tests.collector import collecting, traceparent
from tests.tiny import HANG, reference_greedy, save_with_own_code, sentencepiece_tokenizer, tiny_model
from tests.waiting import eventually

KEY, SECRET = "sk-key-that-no-log-may-hold", "Quetzalcoatlus"
SCHEMA = {"type": "array", "items": {"type": "string", "minLength": 20}, "minItems": 6}
STORY = {"model": "small", "prompt": f"The {SECRET} said:", "max_tokens": 80}
KINDS = {
    "greedy": STORY | {"temperature": 0, "extra_body": {"ignore_eos": True}},
    "seeded": STORY | {"seed": 5, "n": 2, "extra_body": {"ignore_eos": True}},
    "guided": STORY | {"seed": 5, "extra_body": {"guided_json": SCHEMA}},
}


@pytest.fixture(scope="module")
def folder():
    with tempfile.TemporaryDirectory() as path:  # short, since Ray's sockets go in it
        yield Path(path)


@pytest.fixture(scope="module")
def collector():
    with collecting() as collector:
        yield collector


@pytest.fixture(scope="module")
def tuned(folder):
    return save_adapter(folder / "tuned", tiny_model("llama"))


@pytest.fixture(scope="module")
def cluster(small_folder, folder, collector, tuned):
    scaling = {"min_replicas": 0, "max_replicas": 2, "upscale_delay_s": 1, "downscale_delay_s": 3}
    small = {"id": SMALL_MODEL, "name": "small", "kv_cache_tokens": 4096}
    small |= {"autoscaling": scaling, "engine_args": {"max_num_seqs": 4}}
    own = {"id": str(save_with_own_code(folder / "own")), "name": "own", "trust_remote_code": True, "device": "cpu"}
    document, (port,) = ServeConfig.read(None).document, free_ports(1)
    document |= {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": port}}
    document["applications"][0]["args"] = {
        "cache_dir": str(folder),
        "models": [small, own | {"step_timeout_s": 4, "adapters": [{"name": "tuned", "id": str(folder / "tuned")}]}],
        "tenants": [{"name": "team", "api_key_env": "TEAM_KEY", "tokens_per_minute": 60}],
        "autoscaling": {"postprocess": scaling | {"min_replicas": 1, "target_requests": 3, "downscale_delay_s": 600}},
        "max_queued_requests": 200,
        "max_resumes": 2,
        "require_api_key": True,
        "log_requests": True,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(document))
    environment = os.environ | quiet_environment(folder) | {"ENDSTOP_API_KEY": KEY, "RAY_TMPDIR": str(folder)}
    environment |= {"CUDA_VISIBLE_DEVICES": "0,1", "RAY_health_check_period_ms": "1000"}
    environment |= {"RAY_health_check_timeout_ms": "3000", "RAY_health_check_failure_threshold": "3"}
    environment |= collector.environment | {"OTEL_TRACES_SAMPLER": "parentbased_always_off", "TEAM_KEY": f"{KEY}-team"}
    command = [sys.executable, "-P", Path(__file__).with_name("nodes.py"), folder / "config.yaml"]
    with running(command, port, folder / "log", env=environment) as server:
        yield server


@pytest.fixture(scope="module")
def client(cluster):
    return openai.OpenAI(base_url=f"{cluster.url}/v1", api_key=KEY, max_retries=0, timeout=240)


@pytest.fixture(scope="module")
def http(cluster):
    with httpx.Client(base_url=cluster.url, headers=cluster.headers, timeout=240, trust_env=False) as client:
        yield client


@pytest.fixture(scope="module")
def unbroken(client):
    return {kind: [each.text for each in client.completions.create(**body).choices] for kind, body in KINDS.items()}


@pytest.fixture(scope="module")
def two_replicas(cluster, folder):
    document = yaml.safe_load((folder / "config.yaml").read_text())
    scaling = {"min_replicas": 2, "max_replicas": 2}
    document["applications"][0]["deployments"] = [{"name": "model-small", "autoscaling_config": scaling}]
    (folder / "next.yaml").write_text(yaml.safe_dump(document))
    (folder / "next.yaml").replace(folder / "config.yaml")
    return lambda: eventually(lambda: len(found := cluster.replicas("small")) == 2 and found, 180)


def streamed(client, interrupt):
    """Every kind at once, with `interrupt` called when each has begun."""
    streams = {kind: iter(client.completions.create(**body, stream=True)) for kind, body in KINDS.items()}
    interrupt()
    texts = {kind: [""] * body.get("n", 1) for kind, body in KINDS.items()}
    for kind, stream in streams.items():
        for choice in (chunk.choices[0] for chunk in stream):
            texts[kind][choice.index] += choice.text
    jsonschema.validate(json.loads(texts["guided"][0]), SCHEMA)
    return texts


def test_replicas_go_from_zero_to_two_and_back_with_no_failed_request(cluster, client):
    counts, num_clients, is_over = [len(cluster.replicas("small"))], [1], threading.Event()

    def keep_asking(number):
        while not is_over.wait(0.05):
            if number < num_clients[0]:
                reply = client.completions.create(**KINDS["guided"] | {"max_tokens": 60})
                jsonschema.validate(json.loads(reply.choices[0].text), SCHEMA)

    def reach(count):
        eventually(lambda: counts.append(len(cluster.replicas("small"))) or counts[-1] == count, 180)

    with ThreadPoolExecutor(6) as pool:
        try:
            clients = [pool.submit(keep_asking, number) for number in range(6)]
            reach(1)
            eventually(lambda: cluster.replica("small")["generated_tokens"])
            builds = {kind: each["builds"] for kind, each in cluster.stats()["registry"].items()}
            num_clients[0] = 6
            reach(2)
            eventually(lambda: all(each["generated_tokens"] for each in cluster.replicas("small")))
            assert len({each["node"] for each in cluster.replicas("small")}) == 2
            num_clients[0] = 2
            reach(1)
        finally:
            is_over.set()
    assert [each.result() for each in clients] == [None] * 6
    assert cluster.metric("endstop_resumes_total") == 0, "a replica that is leaving must finish its streams"
    assert {kind: each["builds"] for kind, each in cluster.stats()["registry"].items()} == builds
    assert len(cluster.replicas("postprocess")) == 2
    reach(0)
    assert [count for count, _ in itertools.groupby(counts)] == [0, 1, 2, 1, 0]


def test_a_prefix_goes_to_the_replica_that_has_it_until_that_is_overloaded(client, two_replicas):
    def ask(prefix, **fields):
        prompt = [*prefix, random.randrange(1000, 9000)]
        reply = client.completions.create(model="small", prompt=prompt, **{"max_tokens": 1} | fields)
        return reply.usage.prompt_tokens_details.cached_tokens

    two_replicas()
    prefixes = [[1000 + number] * 64 for number in range(5)]
    assert [ask(prefix) for prefix in prefixes] == [0] * 5
    time.sleep(5)  # for the replicas' reports to reach both callers
    assert [ask(prefix) for prefix in prefixes * 4] == [64] * 20
    before = {each["replica"]: each["generated_tokens"] for each in two_replicas()}
    ask(prefixes[0], n=12, max_tokens=8, extra_body={"ignore_eos": True})
    assert all(each["generated_tokens"] > before[each["replica"]] for each in two_replicas())


@pytest.mark.parametrize("role", ["preprocess", "registry", "postprocess", "small"])
def test_streams_read_the_same_when_a_replica_is_killed(cluster, client, two_replicas, unbroken, role):
    def kill():
        victims = cluster.replicas(role)
        for victim in [max(victims, key=lambda each: each["running"])] if role == "small" else victims:
            psutil.Process(victim["pid"]).kill()

    two_replicas()
    stored = client.responses.create(model="small", input="Hi", max_output_tokens=2, store=True)
    resumes = cluster.metric("endstop_resumes_total", stage="generate")
    assert streamed(client, kill) == unbroken
    assert client.responses.retrieve(stored.id) == stored
    assert (cluster.metric("endstop_resumes_total", stage="generate") > resumes) == (role in ("postprocess", "small"))
    cold = client.completions.create(**STORY, extra_body={"guided_choice": [role]})
    assert cold.choices[0].text == role


async def test_a_burst_is_queued_or_refused_and_no_replica_suffers(cluster, two_replicas):
    async def ask(session):
        async with session.post("/v1/completions", json={"model": "own", "prompt": "one", "max_tokens": 4}) as response:
            assert response.status == 200 or int(response.headers["Retry-After"])
            return response.status

    two_replicas()
    before = {each["replica"] for each in cluster.stats()["replicas"]}
    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(cluster.url, headers=cluster.headers, connector=connector) as session:
        burst, healths = asyncio.gather(*(ask(session) for _ in range(600))), []
        while not burst.done():
            async with session.get("/health") as response:
                healths.append(response.status)
    statuses = Counter(burst.result())
    assert (statuses.keys(), set(healths)) == ({200, 429}, {200})
    assert statuses[200] >= 200
    assert {each["replica"] for each in cluster.stats()["replicas"]} >= before


def test_a_tenant_passes_a_flood_that_waits_in_the_router_and_is_held_to_its_tokens(cluster, client, two_replicas):
    team = client.with_options(api_key=f"{KEY}-team").completions
    two_replicas()
    with client.completions.create(**KINDS["seeded"] | {"n": 100}, stream=True):
        assert team.create(model="small", prompt=[1000] * 200, max_tokens=2).usage.prompt_tokens == 200
        assert cluster.metric("endstop_queued_choices", model="small") > 50
    time.sleep(1)  # the registry's ledger has answered by now
    with pytest.raises(openai.RateLimitError, match="tokens_per_minute of 60"):
        team.create(model="small", prompt="Hi")
    assert cluster.stats()["tenants"]["team"]["prompt_tokens"] == 200


def test_an_adapters_request_is_one_trace_across_the_replicas(cluster, http, collector, tuned):
    body = {"model": "tuned", "prompt": [5, 6], "max_tokens": 8, "temperature": 0, "ignore_eos": True}
    reply = http.post("/v1/completions", json=body | {"return_token_ids": True}, headers=traceparent("7" * 32)).json()
    surplus_ids = list(range(len(sentencepiece_tokenizer()), tuned.config.vocab_size))
    assert reply["choices"][0]["token_ids"] == reference_greedy(tuned, [5, 6], 8, suppress_tokens=surplus_ids)
    roles = {"text_completion tuned": "ingress", "preprocess": "preprocess", "route": "postprocess"}
    roles |= dict.fromkeys(("queue", "prefill", "decode"), "model")
    role_of = {each["pid"]: each["role"] for each in cluster.stats()["replicas"]}
    assert {span.name: role_of[pid] for span, pid in collector.trace("7" * 32, *roles)} == roles


def test_a_request_that_hangs_and_then_kills_replicas_is_given_up(cluster, http):
    pid = cluster.replica("own")["pid"]
    response = http.post("/v1/completions", json={"model": "own", "prompt": [HANG] * 3, "stream": True})
    assert (response.status_code, response.json()["error"]["code"]) == (503, "replica_lost")
    assert re.search(rf"pid={pid}\).* The engine has not ended a step in 4 s", cluster.log.read_text())
    assert f"[{response.headers['x-request-id']}] Lost a replica" in cluster.log.read_text()
    assert http.post("/v1/completions", json={"model": "own", "prompt": "one", "max_tokens": 1}).status_code == 200


def test_the_dashboard_asks_only_for_metrics_and_labels_that_exist(http):
    labels = {}
    for family in text_string_to_metric_families(http.get("/metrics").text):
        for sample in family.samples:
            assert "replica" in sample.labels
            labels.setdefault(sample.name, set()).update(sample.labels)

    def check(node, grouped_by=()):
        if isinstance(node, promql_parser.VectorSelector):
            assert {*grouped_by, *(each.name for each in node.matchers.matchers)} <= labels[node.name]
            return 1
        grouped_by = node.modifier.labels if isinstance(node, promql_parser.AggregateExpr) else grouped_by
        parts = [getattr(node, name, None) for name in ("expr", "lhs", "rhs", "vector_selector")]
        return sum(check(part, grouped_by) for part in [*parts, *getattr(node, "args", ())] if part is not None)

    dashboard = json.loads((Path(__file__).parents[2] / "examples/grafana/dashboard.json").read_text())
    queries = [target["expr"] for panel in dashboard["panels"] for target in panel["targets"]]
    assert all(check(promql_parser.parse(query.replace("$__rate_interval", "1m"))) for query in queries)


def test_top_shows_every_replica(cluster):
    command = [sys.executable, "-m", "endstop_cli", "top", "--url", f"{cluster.url}/v1"]
    assert "wants an API key" in subprocess.run(command, capture_output=True, text=True, check=False).stderr
    screen = subprocess.check_output(command, text=True, env=os.environ | {"ENDSTOP_API_KEY": KEY})
    assert all(each["replica"] in screen for role in ("small", "ingress") for each in cluster.replicas(role))
    assert re.search(r"small +\w{8} +0 +0 +0% .* \d+%", screen)


def test_a_batch_runs_on_the_cluster_beside_the_server_and_leaves_nothing(cluster, http, folder, tiny_folder):
    (folder / "in").write_text(line("a", prompt="one", max_tokens=3))
    command = [*BATCH, "in", "-o", "out", "--address", "auto", "--model", tiny_folder, "--set", "device=cpu"]
    subprocess.run([*command, "--cache-dir", "."], cwd=folder, env=cluster.process.environ(), check=True, timeout=300)
    assert [row["response"]["status_code"] for row in rows(folder / "out")] == [200]
    assert http.get("/health").status_code == 200
    assert not [
        each for each in cluster.process.children(recursive=True) if "endstop-batch" in " ".join(each.cmdline())
    ]


def test_streams_read_the_same_when_a_node_loses_power(cluster, client, two_replicas, unbroken):
    """Frozen, its processes close no connection."""
    head = cluster.replica("registry")["node"]
    (victim,) = (each for each in two_replicas() if each["node"] != head)
    raylet = next(each for each in psutil.Process(victim["pid"]).parents() if each.name() == "raylet")

    def freeze():
        assert eventually(lambda: all(each["running"] for each in two_replicas()))
        for process in (raylet, *raylet.children(recursive=True)):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.suspend()

    assert streamed(client, freeze) == unbroken
    (survivor,) = cluster.replicas("small")
    assert (survivor["node"], survivor["kv"]["used"]) == (head, 0)


def test_no_log_holds_a_prompt_or_a_key(cluster, folder):
    logs = [cluster.log, *(path for path in folder.glob("ray/session_latest/logs/**/*") if path.is_file())]
    assert len(logs) > 20
    assert [path for path in logs if re.search(f"{KEY}|{SECRET}".encode(), path.read_bytes())] == []
