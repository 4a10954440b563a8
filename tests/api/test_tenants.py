"""Tenants' keys, rights and limits, through the routes and on the real stages in one process."""

import asyncio
import contextlib
import time

import httpx
import openai
import pytest
import pytest_asyncio

from endstop.api.app import create_app
from endstop.config.server import IngressConfig, ServerConfig, parse_config
from endstop.protocol.errors import ConfigError, ReplicaLostError
from endstop.stages import usage_ledger
from endstop.stages.engine_loader import ReplicaResources
from endstop.stages.local import LocalGraph
from tests.tiny import save_checkpoint, sentencepiece_tokenizer, tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

TEMPLATE = "{% for message in messages %}{{ message.content }} {% endfor %}"
BODY = {"model": "open", "prompt": [5, 6, 7, 8], "max_tokens": 6, "ignore_eos": True}
HI = [{"role": "user", "content": "hello"}]
# A body for each route that takes a model, and that model's task.
MODEL_ROUTES = {
    "/v1/completions": ("secret", {"prompt": "one", "max_tokens": 1}),
    "/v1/chat/completions": ("secret", {"messages": HI, "max_tokens": 1}),
    "/v1/responses": ("secret", {"input": "one", "max_output_tokens": 1}),
    "/v1/messages": ("secret", {"messages": HI, "max_tokens": 1}),
    "/v1/messages/count_tokens": ("secret", {"messages": HI}),
    "/tokenize": ("secret", {"prompt": "one"}),
    "/detokenize": ("secret", {"tokens": [5]}),
    "/v1/embeddings": ("secret-embedder", {"input": "one"}),
    **{path: ("secret", {"input": "one"}) for path in ("/v1/classify", "/classify")},
    **{path: ("secret", {"text_1": "a", "text_2": "b"}) for path in ("/v1/score", "/score")},
    **{path: ("secret", {"query": "a", "documents": ["b"]}) for path in ("/v1/rerank", "/v2/rerank", "/rerank")},
}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def graph(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tenants")
    save_checkpoint(folder / "model", tiny_model("llama"), sentencepiece_tokenizer(TEMPLATE))
    shared = {"id": str(folder / "model"), "device": "cpu"}
    models = [{"name": "open"}, {"name": "secret"}, {"name": "secret-embedder", "task": "embed", "pooling": "last"}]
    config = ServerConfig(models=[shared | each for each in models], cache_dir=str(folder / "cache"))
    with contextlib.closing(await LocalGraph.start(config, ReplicaResources(1, 1 << 26, 0))) as graph:
        yield graph


@pytest.fixture
def serve(graph, monkeypatch):
    """Makes an ingress for some tenants, and returns a client for each key. `root` is the key of the old kind."""

    def serve(limits=None, **tenants):
        for name in tenants:
            monkeypatch.setenv(f"{name.upper()}_KEY", f"{name}, {name}-rotated")
        entries = [{"name": name, "api_key_env": f"{name.upper()}_KEY", **each} for name, each in tenants.items()]
        app = create_app(graph, IngressConfig(tenants=entries, **limits or {}), ["root"])

        def client(key):
            options = {"base_url": "http://local", "headers": {"Authorization": f"Bearer {key}"}}
            return httpx.AsyncClient(transport=httpx.ASGITransport(app), **options)

        client.state = app.state.ingress
        return client

    return serve


@pytest.fixture
def stalled(graph, monkeypatch):
    """Streams wait, before their first token, for this event."""
    real, go_on = graph.stream, asyncio.Event()

    async def stream(choice):
        go_on.num_waiting += 1
        await go_on.wait()
        async for chunk in real(choice):
            yield chunk

    async def send(http, count):
        wanted = go_on.num_waiting + count
        tasks = [asyncio.create_task(http.post("/v1/completions", json=BODY)) for _ in range(count)]
        while go_on.num_waiting < wanted and not any(task.done() for task in tasks):  # noqa: ASYNC110
            await asyncio.sleep(0.001)
        return tasks

    go_on.num_waiting, go_on.send = 0, send
    monkeypatch.setattr(graph, "stream", stream)
    return go_on


@pytest.fixture
def clock(monkeypatch):
    """The buckets' clock, which moves only by hand."""
    clock = type("Clock", (), {"now": time.monotonic(), "monotonic": lambda self: self.now})()
    monkeypatch.setattr(usage_ledger, "time", clock)
    return clock


async def status_of(http, **changes):
    return (await http.post("/v1/completions", json=BODY | changes)).status_code


async def test_no_route_shows_or_runs_a_model_that_is_not_the_tenants(serve, graph):
    client = serve(a={"models": ["open"]}, b={})
    posts = {route.path for route in create_app(graph, IngressConfig()).routes if route.methods == {"POST"}}
    assert posts == MODEL_ROUTES.keys()
    for path, (model, body) in MODEL_ROUTES.items():
        hidden, absent = [await client("a").post(path, json=body | {"model": name}) for name in (model, "absent")]
        assert (hidden.status_code, hidden.text) == (404, absent.text.replace("absent", model)), path
        assert "secret" not in absent.text + (await client("a").post(path, json=body)).text, path
        assert (await client("b").post(path, json=body | {"model": model})).status_code != 404, path
    assert [each["id"] for each in (await client("a").get("/v1/models")).json()["data"]] == ["open"]
    assert [(await client(key).get("/v1/models/secret")).status_code for key in ("a", "b", "root")] == [404, 200, 200]
    assert (await client("a").post("/v1/completions", json=BODY | {"model": None})).json()["model"] == "open"


async def test_prefixes_are_a_tenants_own_whatever_salt_another_sends(serve):
    async def cached(key, salt=None):
        body = BODY | {"prompt": list(range(20, 85)), "cache_salt": salt}
        usage = (await client(key).post("/v1/completions", json=body)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    client = serve(a={}, b={})
    assert [await cached(key) for key in ("a", "b", "root", "a-rotated")] == [0, 0, 0, 64]
    assert [await cached(key, salt) for key in ("b", "root", "a") for salt in ("a", "('a', None)")] == [0] * 6


@pytest.mark.parametrize("store", [True, None])
async def test_stored_responses_are_a_tenants_own_and_outlive_its_key(serve, store):
    client, body = serve(a={}, b={"admin": True}), {"model": "open", "input": "one", "max_output_tokens": 2}
    made = (await client("a").post("/v1/responses", json=body | {"store": store})).json()
    path, reference = f"/v1/responses/{made['id']}", [{"type": "item_reference", "id": made["output"][0]["id"]}]

    async def statuses(http):
        responses = [await http.get(path), await http.get(f"{path}/input_items")]
        for fields in ({"previous_response_id": made["id"]}, {"input": reference}):
            responses.append(await http.post("/v1/responses", json=body | fields))
        return [each.status_code for each in (*responses, await http.delete(path))]

    assert await statuses(client("b")) == await statuses(client("root")) == [404, 404, 400, 400, 404]
    assert await statuses(client("a-rotated")) == [200] * 5


async def test_only_an_admin_sees_stats_and_metrics_which_count_each_tenants_tokens(serve):
    client = serve(counted={}, ops={"admin": True})
    usage = (await client("counted").post("/v1/completions", json=BODY | {"n": 2})).json()["usage"]
    for path in ("/stats", "/metrics"):
        assert [(await client(key).get(path)).status_code for key in ("counted", "ops", "root")] == [403, 200, 200]
    counts = (await client("ops").get("/stats")).json()["tenants"]["counted"]
    assert (counts["prompt_tokens"], counts["output_tokens"]) == (usage["prompt_tokens"], usage["completion_tokens"])
    lines = (await client("ops").get("/metrics")).text.splitlines()
    assert [line.split()[-1] for line in lines if 'tenant="counted"' in line] == ["4.0", "12.0"]


async def test_past_its_tokens_a_tenant_gets_a_429_until_the_time_that_it_names(serve, clock):
    client = serve(a={"tokens_per_minute": 15}, b={})
    first = await client("a").post("/v1/completions", json=BODY)
    names = [f"x-ratelimit-{what}-tokens" for what in ("limit", "remaining", "reset")]
    assert [first.headers[name] for name in names] == ["15", "5", "40s"]
    assert await status_of(client("a")) == 200  # a request that has begun may run into debt

    sdk = openai.AsyncOpenAI(base_url="http://local/v1", api_key="a", http_client=client("a"), max_retries=0)
    with pytest.raises(openai.RateLimitError, match="tokens_per_minute of 15") as refusal:
        await sdk.completions.create(model="open", prompt="one")
    headers = refusal.value.response.headers
    assert [headers[name] for name in ("retry-after", *names)] == ["24", "15", "0", "1m20s"]
    assert (refusal.value.code, await status_of(client("b"))) == ("rate_limit_exceeded", 200)
    clock.now += 23
    assert await status_of(client("a")) == 429
    clock.now += 1.01
    assert await status_of(client("a")) == 200


async def test_a_burst_cannot_slip_past_the_tokens_and_embeddings_count_too(serve, clock):
    http, body = serve(a={"tokens_per_minute": 25})("a"), {"model": "secret-embedder", "input": list(range(5, 15))}
    responses = await asyncio.gather(*(http.post("/v1/embeddings", json=body) for _ in range(10)))
    assert sorted(each.status_code for each in responses) == [200] * 3 + [429] * 7


async def test_past_its_open_requests_only_that_tenant_is_refused(serve, stalled):
    client = serve(a={"max_open_requests": 2}, b={})
    tasks = await stalled.send(client("a"), 2) + await stalled.send(client("b"), 3)
    refusal = await client("a").post("/v1/completions", json=BODY)
    names = ("retry-after", "x-ratelimit-limit-requests", "x-ratelimit-remaining-requests")
    assert (refusal.status_code, [refusal.headers[name] for name in names]) == (429, ["1", "2", "0"])
    stalled.set()
    assert [each.status_code for each in await asyncio.gather(*tasks)] == [200] * 5
    assert await status_of(client("a")) == 200


@pytest.mark.parametrize("bound", ["max_queued_requests", "max_open_requests"])
async def test_a_flood_may_fill_a_bound_but_leaves_each_other_tenant_its_share(serve, stalled, bound):
    client = serve({bound: 8}, flood={}, other={"weight": 2})  # and the root key, with a weight of 1
    tasks = await stalled.send(client("flood"), 8)
    assert await status_of(client("flood")) == 429
    tasks += await stalled.send(client("other"), 4)
    assert await status_of(client("other")) == 429
    stalled.set()
    assert [each.status_code for each in await asyncio.gather(*tasks)] == [200] * 12


async def test_limits_hold_across_ingress_replicas_and_outlive_the_ledger(serve, stalled, clock):
    async def exchange_all(ledger):
        for name, client in [*enumerate(replicas)] * 2:
            await client.state.quotas.exchange_once(lambda report, name=name: ledger.exchange(name, report))

    async def lost(report):
        raise ReplicaLostError

    async def tokens_left():
        return [(await each("a").get("/v1/models")).headers["x-ratelimit-remaining-tokens"] for each in replicas]

    replicas = [serve(a={"max_open_requests": 2, "tokens_per_minute": 100}) for _ in range(3)]
    await exchange_all(ledger := usage_ledger.UsageLedger())
    tasks = await stalled.send(replicas[0]("a"), 1) + await stalled.send(replicas[1]("a"), 1)
    await exchange_all(ledger)
    assert await status_of(replicas[2]("a")) == 429
    stalled.set()
    await asyncio.gather(*tasks)
    await exchange_all(ledger)
    assert await tokens_left() == ["80"] * 3
    await replicas[0].state.quotas.exchange_once(lost)
    assert await status_of(replicas[0]("a")) == 200
    await exchange_all(usage_ledger.UsageLedger())
    assert await tokens_left() == ["70"] * 3


async def test_every_choice_and_input_has_its_tenants_share_and_its_requests_priority(serve, graph, monkeypatch):
    shares, stream, pool = [], graph.stream, graph.pool
    monkeypatch.setattr(graph, "stream", lambda choice: shares.append(choice.generation.share) or stream(choice))
    monkeypatch.setattr(graph, "pool", lambda job: shares.append(job.request.share) or pool(job))
    http = serve(a={"weight": 2.5})("a")
    await http.post("/v1/completions", json=BODY | {"n": 2, "priority": -3})
    await http.post("/v1/embeddings", json={"input": "one", "priority": 7})
    assert [share[:3] for share in shares] == [("a", 2.5, -3), ("a", 2.5, -3), ("a", 2.5, 7)]
    assert shares[0].group == shares[1].group != shares[2].group


async def test_while_draining_health_fails_first_and_open_requests_finish(serve, stalled):
    patient, hasty = serve({"drain_delay_s": 3600}), serve()
    (task,) = await stalled.send(hasty("root"), 1)
    assert [client.state.drain() for client in (patient, hasty)] == [False, False]
    for client, status in ((patient, 200), (hasty, 503)):
        health = await client("root").get("/health")
        assert (health.status_code, health.json()["status"]) == (503, "draining")
        assert (await client("root").get("/v1/models")).status_code == status
    stalled.set()
    assert ((await task).status_code, hasty.state.drain()) == (200, True)


@pytest.mark.parametrize(
    ("tenants", "message"),
    [
        ([{"name": "a", "api_key_env": "UNSET"}], "tenant a has no key, since UNSET is empty or not set"),
        ([{"name": "a", "api_key_env": "A"}, {"name": "b", "api_key_env": "A"}], "a and b have the same key"),
        ([{"name": "a", "api_key_env": "A"}] * 2, "2 have the name a"),
        ([{"name": "default", "api_key_env": "A"}], "belongs to the keys in ENDSTOP_API_KEY"),
        ([{"name": "a", "api_key_env": "sk-hidden"}], "name of an environment variable"),
        ([{"name": "a", "api_key": "sk-hidden"}], "api_key"),
        ([{"name": "a", "api_key_env": "A", "weight": 0}], r"tenants\[0\].weight"),
        ([{"name": "a", "api_key_env": "A", "models": ["n"]}], "tenant a names 'n', but the models are m"),
    ],
)
async def test_a_bad_tenant_is_refused_with_the_cause_and_no_key(tenants, message, graph, monkeypatch):
    monkeypatch.setenv("A", "sk-hidden")
    with pytest.raises(ConfigError, match=message) as error:
        create_app(graph, parse_config({"models": [{"id": "m"}], "tenants": tenants}))
    assert "sk-hidden" not in str(error.value)
