"""Keys, queues, deadlines and logs, on the real stages in one process."""

import asyncio
import io
import json
import logging
from dataclasses import replace

import pytest
import pytest_asyncio

from endstop.api import transport
from endstop.api.access import keys_from_environment
from endstop.api.app import create_app
from endstop.api.completions.request import CompletionRequest
from endstop.config.server import IngressConfig
from endstop.logs import log_to
from endstop.protocol.errors import ConfigError, ReplicaLostError, ReplicaUnreadyError
from tests.local import client_for, serving

pytestmark = pytest.mark.asyncio(loop_scope="module")

BODY = {"prompt": "one two", "max_tokens": 4, "ignore_eos": True}


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def graph(tiny_folder, shared_cache):
    async with serving(tiny_folder, shared_cache, kv_cache_tokens=4096) as local:
        yield local.graph


@pytest.fixture
def stall(graph, monkeypatch):
    """Makes each stream wait, after so many chunks, for the event that is returned."""
    real, go_on = graph.stream, asyncio.Event()

    def install(after):
        async def stream(choice):
            chunks = [chunk async for chunk in real(choice)]
            for _ in range(after):
                yield replace(chunks[0], text="", token_ids=(), finish_reason=None)
            await go_on.wait()
            for chunk in chunks:
                yield chunk

        monkeypatch.setattr(graph, "stream", stream)
        return go_on

    return install


@pytest.fixture
def log(monkeypatch):
    logger = logging.getLogger("endstop")
    monkeypatch.setattr(logger, "handlers", [])
    monkeypatch.setattr(logger, "propagate", True)
    log_to(stream := io.StringIO())
    return stream


async def test_every_route_but_health_and_the_page_needs_a_key(graph):
    http = client_for(graph, ["first", "second"])
    routes = [(min(route.methods), route.path) for route in create_app(graph, IngressConfig()).routes] + [
        ("GET", "/health/")
    ]
    statuses = {path: (await http.request(method, path)).status_code for method, path in routes}
    assert [statuses.pop(path) for path in ("/health", "/", "/playground/{name:path}")] == [200, 200, 404]
    assert set(statuses.values()) == {401}
    assert {"/metrics", "/stats", "/docs", "/openapi.json", "/v2/rerank"} < statuses.keys()


@pytest.mark.parametrize(
    ("header", "status"),
    [
        *((each, 200) for each in (b"Bearer first", b"bearer  second")),
        *((each, 401) for each in (b"Bearer firs", b"Bearer ", b"first", b"Basic first", b"Bearer \xff", b"")),
    ],
)
async def test_only_a_whole_key_lets_a_request_in(graph, header, status):
    response = await client_for(graph, ["first", "second"]).get("/v1/models", headers={"Authorization": header})
    assert response.status_code == status


async def test_a_missing_secret_does_not_leave_the_server_open(monkeypatch):
    monkeypatch.setenv("ENDSTOP_API_KEY", "a, b,")
    assert keys_from_environment() == ["a", "b"]
    monkeypatch.setenv("ENDSTOP_API_KEY", " ")
    with pytest.raises(ConfigError, match="set, but empty"):
        keys_from_environment()
    monkeypatch.delenv("ENDSTOP_API_KEY")
    with pytest.raises(ConfigError, match="require_api_key is true"):
        keys_from_environment(IngressConfig(require_api_key=True))


@pytest.mark.parametrize(
    ("origins", "allowed"), [([], None), (["https://b.test"], None), (["https://a.test"], "https://a.test")]
)
async def test_only_listed_origins_may_read_replies_and_refusals(graph, origins, allowed):
    http, origin = client_for(graph, ["key"], cors_origins=origins), {"Origin": "https://a.test"}
    preflight = await http.options("/v1/completions", headers=origin | {"Access-Control-Request-Method": "POST"})
    for response in (preflight, await http.get("/v1/models", headers=origin)):
        assert response.headers.get("access-control-allow-origin") == allowed


async def test_a_salt_keeps_a_prefix_to_its_tenant(graph):
    async def cached(salt):
        body = BODY | {"prompt": list(range(10, 75)), "cache_salt": salt}
        usage = (await client_for(graph).post("/v1/completions", json=body)).json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert await asyncio.gather(cached("a"), cached("b"), cached(None)) == [0, 0, 0]
    assert [await cached(salt) for salt in ("a", "c", None, "c")] == [64, 0, 64, 64]


@pytest.mark.parametrize(("limits", "after"), [({"max_queued_requests": 4}, 0), ({"max_open_requests": 2}, 1)])
@pytest.mark.parametrize("stream", [False, True])
async def test_past_a_bound_comes_a_429_and_the_rest_are_served(graph, stall, limits, after, stream):
    http, go_on, body = client_for(graph, **limits), stall(after), BODY | {"stream": stream, "n": 2}
    requests = [asyncio.create_task(http.post("/v1/completions", json=body)) for _ in range(3)]
    refusal = await next(asyncio.as_completed(requests))
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (429, "overloaded")
    assert int(refusal.headers["retry-after"]) >= 1
    assert [(await http.get(route)).status_code for route in ("/health", "/stats", "/metrics")] == [200] * 3
    go_on.set()
    assert sorted(each.status_code for each in await asyncio.gather(*requests)) == [200, 200, 429]
    assert (await http.post("/v1/completions", json=body | {"n": 9})).status_code == 200  # alone, any size gets in


async def test_refused_requests_give_their_places_back(graph):
    http = client_for(graph, max_queued_requests=1, max_open_requests=1)
    for fault in ({"prompt": [1] * 9999}, {"guided_regex": "("}, {"top_p": 2}):
        assert (await http.post("/v1/completions", json=BODY | fault)).status_code == 400
    assert (await http.post("/v1/completions", json=BODY)).status_code == 200


@pytest.mark.parametrize(("stream", "after", "status"), [(False, 1, 504), (True, 0, 504), (True, 1, 200)])
async def test_the_deadline_ends_a_request_with_an_error(graph, stall, monkeypatch, stream, after, status):
    stall(after)
    monkeypatch.setattr(transport, "KEEP_ALIVE_S", 0.05)
    response = await client_for(graph, request_timeout_s=1).post("/v1/completions", json=BODY | {"stream": stream})
    assert response.status_code == status
    assert '"code":"request_timeout"' in response.text
    assert (": keep-alive\n\n" in response.text, response.text.endswith("[DONE]\n\n")) == (status == 200,) * 2


async def test_a_reader_that_stops_is_dropped_and_holds_no_page(graph, log):
    body = json.dumps(BODY | {"stream": True, "max_tokens": 250, "n": 8}).encode()
    incoming = asyncio.Queue()
    incoming.put_nowait({"type": "http.request", "body": body})

    async def never_read(message):
        if message["type"] == "http.response.body":
            await asyncio.Event().wait()

    scope = {"type": "http", "method": "POST", "path": "/v1/completions", "headers": [], "query_string": b""}
    await create_app(graph, IngressConfig(reader_timeout_s=0.05))(scope, incoming.get, never_read)
    assert "The client read nothing" in log.getvalue()
    async with asyncio.timeout(30):
        while graph.models["model"].report()["kv"]["used"] or graph.models["model"].demand()["requests"]:  # noqa: ASYNC110
            await asyncio.sleep(0.01)


async def test_a_large_reply_that_is_not_read_is_dropped_too(graph, log):
    incoming, sent = asyncio.Queue(), []
    incoming.put_nowait({"type": "http.request", "body": json.dumps({"tokens": [290] * 500_000}).encode()})

    async def read_one_piece(message):
        if sent and "body" in sent[-1]:
            await asyncio.Event().wait()
        sent.append(message)

    scope = {"type": "http", "method": "POST", "path": "/detokenize", "headers": [], "query_string": b""}
    await create_app(graph, IngressConfig(reader_timeout_s=0.05))(scope, incoming.get, read_one_piece)
    assert (len(sent[-1]["body"]), "The client read nothing" in log.getvalue()) == (256 << 10, True)


async def test_leaving_the_model_out_gets_no_second_queue(graph, stall):
    http, go_on, name = client_for(graph, max_queued_requests=1), stall(0), "model"
    requests = [asyncio.create_task(http.post("/v1/completions", json=BODY | {"model": it})) for it in (name, None)]
    assert (await next(asyncio.as_completed(requests))).status_code == 429
    go_on.set()
    assert [each.status_code for each in await asyncio.gather(*requests)] == [200, 429]


async def test_the_first_token_waits_for_no_batching_timer(graph):
    (choice,) = await graph.preprocessor.prepare(CompletionRequest(**BODY | {"max_tokens": 200}).lower(), "id")
    chunks = graph.stream(replace(choice, generation=replace(choice.generation, chunk_interval_s=3600)))
    assert (await anext(chunks)).finish_reason is None
    await chunks.aclose()


async def test_a_request_is_named_in_its_reply_and_its_log_lines_but_never_quoted(graph, monkeypatch, log):
    http = client_for(graph, log_requests=True)
    response = await http.post("/v1/completions", json=BODY)
    assert response.json()["id"] == f"cmpl-{response.headers['x-request-id']}"
    assert f"[{response.headers['x-request-id']}] /v1/completions 200" in log.getvalue()

    async def fail(given, request_id):
        raise ValueError(given.source)

    monkeypatch.setattr(graph.preprocessor, "prepare", fail)
    response = await http.post("/v1/completions", json=BODY, headers={"X-Request-ID": "mine"})
    assert (response.status_code, response.headers["x-request-id"]) == (500, "mine")
    assert "[mine] The request failed with builtins.ValueError" in log.getvalue()
    assert BODY["prompt"] not in log.getvalue()


@pytest.mark.parametrize(("loss", "status", "waits"), [(ReplicaUnreadyError, 200, []), (ReplicaLostError, 503, [1, 2])])
async def test_only_losses_that_a_request_may_have_caused_count_against_it(graph, monkeypatch, loss, status, waits):
    real, losses, awaited = graph.stream, [loss()] * 5, []

    def stream(choice):
        if losses:
            raise losses.pop()
        return real(choice)

    async def await_replacements(count, since, path):
        awaited.append(count)

    monkeypatch.setattr(graph, "stream", stream)
    monkeypatch.setattr(graph, "await_replacements", await_replacements)
    assert ((await client_for(graph).post("/v1/completions", json=BODY)).status_code, awaited) == (status, waits)
