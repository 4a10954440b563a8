"""A new config on a running server, through the routes and on the real stages in one process."""

import asyncio
import contextlib
import json

import httpx
import pytest

from endstop.api import ingress_state
from endstop.api.app import create_app
from endstop.config.server import ServerConfig
from endstop.protocol.errors import ConfigError
from endstop.stages.engine_loader import ReplicaResources
from endstop.stages.local import LocalGraph
from tests.adapters import save_adapter
from tests.tiny import reference_greedy, save_checkpoint, sentencepiece_tokenizer, tiny_model

PROMPT = [5, 6, 7]
BODY = {"prompt": PROMPT, "max_tokens": 8, "temperature": 0, "ignore_eos": True, "return_token_ids": True}
SIZE = len(sentencepiece_tokenizer())
FIRST, SECOND = tiny_model("llama", vocab_size=SIZE), tiny_model("llama", vocab_size=SIZE, num_hidden_layers=1)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    save_checkpoint(folder / "first", FIRST)
    save_checkpoint(folder / "second", SECOND)
    return folder


class Server:
    def __init__(self, folder, cache_dir):
        self._folder, self._cache_dir = folder, cache_dir

    def config(self, models, **args):
        entries = [
            {"name": name, "device": "cpu", **keys, "id": str(self._folder / keys.get("id", "first"))}
            for name, keys in models.items()
        ]
        return ServerConfig(models=entries, cache_dir=str(self._cache_dir), **args)

    async def start(self, models):
        self.graph = await LocalGraph.start(config := self.config(models), ReplicaResources(1, 1 << 26, 0))
        app = create_app(self.graph, config)
        self.state = app.state.ingress
        self.http = httpx.AsyncClient(transport=httpx.ASGITransport(app), base_url="http://local")

    async def change(self, models, **args):
        await self.graph.configure(config := self.config(models, **args))
        self.state.configure(config)

    async def ask(self, model, key="", **fields):
        body = BODY | {"model": model} | fields
        return await self.http.post("/v1/completions", json=body, headers={"x-api-key": key})

    async def tokens(self, model):
        return (await self.ask(model)).json()["choices"][0]["token_ids"]


@pytest.fixture
async def server(folder, shared_cache):
    server = Server(folder, shared_cache)
    await server.start({"a": {}, "b": {}})
    with contextlib.closing(server.graph):
        yield server


def hold_streams(server, monkeypatch, after_chunks):
    """Returns two events: a stream has reached that point, and streams may go on."""
    real, has_reached, may_go_on = server.graph.stream, asyncio.Event(), asyncio.Event()

    async def stream(choice):
        async with contextlib.aclosing(real(choice)) as chunks:
            for _ in range(after_chunks):
                yield await anext(chunks)
            has_reached.set()
            await may_go_on.wait()
            async for chunk in chunks:
                yield chunk

    monkeypatch.setattr(server.graph, "stream", stream)
    return has_reached, may_go_on


async def test_only_an_engine_whose_settings_change_is_replaced(server, folder):
    before = dict(server.graph.models)
    await server.change({"a": {"json_style": "compact"}, "b": {"id": "second"}, "c": {}}, max_queued_requests=5)
    assert (server.graph.models["a"] is before["a"], server.graph.models["b"] is before["b"]) == (True, False)
    assert await server.tokens("b") == reference_greedy(SECOND, PROMPT, 8)
    assert await server.tokens("c") == reference_greedy(FIRST, PROMPT, 8)

    await server.change({"c": {}})
    assert [each["id"] for each in (await server.http.get("/v1/models")).json()["data"]] == ["c"]
    assert (await server.ask("a")).json()["error"]["code"] == "model_not_found"


async def test_a_second_adapter_needs_no_new_engine_and_a_new_revision_reads_its_files_again(server, tmp_path):
    merged = {name: save_adapter(tmp_path / name, FIRST, seed) for seed, name in enumerate("xy")}
    x, y = ({"name": name, "id": str(tmp_path / name)} for name in merged)
    await server.change({"a": {"adapters": [x]}})
    engine = server.graph.models["a"]
    await server.change({"a": {"adapters": [x, y]}})
    assert await server.tokens("y") == reference_greedy(merged["y"], PROMPT, 8)

    retrained = save_adapter(tmp_path / "y", FIRST, seed=7)
    await server.change({"a": {"adapters": [y | {"revision": "2"}]}})
    assert reference_greedy(retrained, PROMPT, 8) != reference_greedy(merged["y"], PROMPT, 8)
    assert await server.tokens("y") == reference_greedy(retrained, PROMPT, 8)
    assert ((await server.ask("x")).status_code, server.graph.models["a"]) == (404, engine)


@pytest.mark.parametrize("models", [{"a": {"id": "second"}}, {"b": {}}], ids=["changed", "removed"])
async def test_a_stream_that_has_begun_ends_on_its_old_engine_which_is_then_closed(server, monkeypatch, models):
    has_begun, may_go_on = hold_streams(server, monkeypatch, after_chunks=1)
    old, reply = server.graph.models["a"], asyncio.create_task(server.ask("a", stream=True, max_tokens=200))
    await has_begun.wait()
    await server.change(models)
    may_go_on.set()
    events = [json.loads(line[5:]) for line in (await reply).text.splitlines() if line.startswith("data: {")]
    token_ids = [each for event in events for each in event["choices"][0]["token_ids"]]
    assert token_ids == reference_greedy(FIRST, PROMPT, 200)
    async with asyncio.timeout(30):
        while old.engine._thread.is_alive():  # noqa: ASYNC110
            await asyncio.sleep(0.1)


@pytest.mark.parametrize("stream", [False, True])
async def test_a_request_that_was_prepared_for_the_old_model_is_prepared_again(server, monkeypatch, stream):
    is_prepared, may_go_on = hold_streams(server, monkeypatch, after_chunks=0)
    reply = asyncio.create_task(server.ask("a", stream=stream, max_tokens=1))
    await is_prepared.wait()
    await server.change({"a": {"id": "second"}})
    may_go_on.set()
    first_event = (await reply).text.splitlines()[0].removeprefix("data:")
    assert json.loads(first_event)["choices"][0]["token_ids"] == reference_greedy(SECOND, PROMPT, 1)
    assert server.state.queues.is_idle


@pytest.mark.parametrize(
    ("models", "args", "cause"),
    [
        ({"a": {"id": "missing"}}, {}, "no such folder"),
        ({"new": {}, "a": {"kv_cache_tokens": 1 << 40}}, {}, "cannot make a pool"),
        ({"a": {}}, {"compile_timeout_s": 5}, "compile_timeout_s changes only at a restart"),
    ],
)
async def test_a_config_that_fails_changes_nothing(server, models, args, cause):
    before = dict(server.graph.models)
    with pytest.raises(ConfigError, match=cause):
        await server.change(models, **args)
    assert server.graph.models == before
    assert await server.tokens("b") == reference_greedy(FIRST, PROMPT, 8)


async def test_tenants_limits_and_origins_apply_at_once_and_key_files_are_followed(server, tmp_path, monkeypatch):
    monkeypatch.setattr(ingress_state, "_KEY_FILE_PERIOD_S", 0.01)
    (keys := tmp_path / "keys").write_text("\ufeffone\r\ntwo, three\n")
    team = {"name": "team", "api_key_file": str(keys), "tokens_per_minute": 1000}
    await server.change({"a": {}}, tenants=[team], cors_origins=["https://example.com"])
    assert [(await server.ask("a", key)).status_code for key in ("", "one", "two", "three")] == [401, 200, 200, 200]
    allowed = (await server.http.get("/health", headers={"Origin": "https://example.com"})).headers
    assert allowed["access-control-allow-origin"] == "https://example.com"

    await server.ask("a", "one", max_tokens=200)
    await server.change({"a": {}}, tenants=[team | {"tokens_per_minute": 6}])
    assert (await server.ask("a", "one")).status_code == 429, "what it has spent still counts"

    following = asyncio.create_task(server.state.follow_key_files())
    for text in ("four", ""):  # a file that is empty, as in the middle of a write, changes nothing
        keys.write_text(text)
        await asyncio.sleep(0.2)
        assert [(await server.ask("a", key)).status_code for key in ("one", "four")] == [401, 429]
    following.cancel()
    with pytest.raises(ConfigError, match="The tenant new has no key, since its api_key_file is empty"):
        await server.change({"a": {}}, tenants=[team | {"name": "new"}])
    with pytest.raises(ConfigError, match="anyone could call the server"):
        await server.change({"a": {}})
    await server.change({"a": {}}, require_api_key=False)
    assert (await server.ask("a")).status_code == 200


async def test_the_page_can_be_turned_off(server):
    assert (await server.http.get("/")).status_code == 200
    await server.change({"a": {}}, playground=False)
    assert [(await server.http.get(path)).status_code for path in ("/", "/playground/main.js")] == [404, 404]
