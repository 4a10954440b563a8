"""Responses that later requests name, through OpenAI's SDK."""

import contextlib
import sqlite3
import time

import httpx
import openai
import pytest

from endstop.api.app import create_app
from endstop.config.server import parse_config
from endstop.stages.response_store import FILE_NAME, ResponseStore

pytestmark = pytest.mark.asyncio(loop_scope="package")


@contextlib.contextmanager
def server(stage, folder, key="mine", **limits):
    """Yields a client, whose `prompts` are those that the model has been given."""
    config = parse_config(
        {"models": [{"id": "m"}], "cache_dir": str(folder), "responses": limits, "max_body_bytes": 99_000}
    )
    graph, prompts = stage.on("hermes", "Noted."), []
    stream = graph.stream
    graph.stream = lambda choice: prompts.append(stage.tokenizer.decode(choice.generation.prompt_ids)) or stream(choice)
    with contextlib.closing(ResponseStore(config)) as graph.responses:
        http = httpx.AsyncClient(transport=httpx.ASGITransport(create_app(graph, config, ["mine", "theirs"])))
        options = {"base_url": "http://local/v1", "max_retries": 0, "_strict_response_validation": True}
        client = openai.AsyncOpenAI(api_key=key, http_client=http, **options)
        client.prompts = prompts
        yield client


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("store", [None, True])
async def test_a_conversation_goes_on_by_id_or_by_reference(stage, tmp_path, store, stream):
    with server(stage, tmp_path) as client:
        first = await client.responses.create(input="One", instructions="Old", store=store, stream=stream)
        first = [event async for event in first][-1].response if stream else first
        second = await client.responses.create(input="Two", previous_response_id=first.id, store=store)
        items = [{"role": "user", "content": "One"}, {"id": first.output[0].id}, {"role": "user", "content": "Two"}]
        await client.responses.create(input=items, store=False)
        assert client.prompts[1:] == ["user:One<|im_end|>assistant:Noted.<|im_end|>user:Two<|im_end|>assistant:"] * 2
        assert (await client.responses.retrieve(first.id), second.previous_response_id) == (first, first.id)

        await client.responses.delete(first.id)
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(first.id)
        listed = [item async for item in client.responses.input_items.list(second.id, limit=2)]
        assert [item.content[0].text for item in listed] == ["Two", "Noted.", "One"]


async def test_only_store_true_reaches_the_disk_and_outlives_a_restart(stage, tmp_path):
    with server(stage, tmp_path) as client:
        unasked, refused = [await client.responses.create(input="secret", store=each) for each in (None, False)]
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(refused.id)
        assert not (path := tmp_path / FILE_NAME).exists()
        kept = await client.responses.create(input="lasting", store=True)
    assert (b"lasting" in path.read_bytes(), b"secret" in path.read_bytes(), path.stat().st_mode & 0o77) == (1, 0, 0)
    with server(stage, tmp_path) as client:
        assert await client.responses.retrieve(kept.id) == kept
        with pytest.raises(openai.BadRequestError, match="no stored response"):
            await client.responses.create(input="a", previous_response_id=unasked.id)
        await client.responses.delete(kept.id)
    assert b"lasting" not in path.read_bytes()


async def test_a_key_sees_only_its_own_though_the_request_id_is_the_same(stage, tmp_path):
    with server(stage, tmp_path) as client:
        other, options = client.with_options(api_key="theirs"), {"extra_headers": {"X-Request-ID": "same"}}
        mine, theirs = [await each.responses.create(input="a", **options) for each in (client, other)]
        for attempt in (
            other.responses.retrieve(mine.id),
            other.responses.delete(mine.id),
            other.responses.create(input="a", previous_response_id=mine.id),
            other.responses.create(input=[{"type": "item_reference", "id": mine.output[0].id}]),
        ):
            with pytest.raises(openai.APIStatusError, match="no stored"):
                await attempt
        assert (await client.responses.retrieve(mine.id), await other.responses.retrieve(theirs.id)) == (mine, theirs)


async def test_the_oldest_go_when_the_store_is_full_and_all_expire(stage, tmp_path, monkeypatch):
    with server(stage, tmp_path, disk_bytes=70_000, disk_ttl_s=1000) as client:
        made = [await client.responses.create(input="a", metadata={"a": "b" * 9000}, store=True) for _ in range(9)]
        with pytest.raises(openai.BadRequestError, match="too large"):
            await client.responses.create(input="a", metadata={"a": "b" * 90_000}, store=True)
        assert (tmp_path / FILE_NAME).stat().st_size <= 70_000
        assert await client.responses.retrieve(made[-1].id) == made[-1]
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(made[0].id)
        later = time.time() + 1001
        monkeypatch.setattr(time, "time", lambda: later)
        with pytest.raises(openai.NotFoundError):
            await client.responses.retrieve(made[-1].id)


async def test_references_cannot_make_a_conversation_larger_than_a_body(stage, tmp_path):
    with server(stage, tmp_path) as client:
        (item,) = (await client.responses.create(input="a")).output
        with pytest.raises(openai.APIStatusError, match="over the limit of 99000"):
            await client.responses.create(input=[{"id": item.id}] * 1000)


async def test_an_operator_can_turn_both_tiers_off(stage, tmp_path):
    with server(stage, tmp_path, disk_bytes=0, memory_bytes=0) as client:
        with pytest.raises(openai.BadRequestError, match="no responses on disk"):
            await client.responses.create(input="a", store=True)
        with pytest.raises(openai.NotFoundError, match="store nothing"):
            await client.responses.retrieve((await client.responses.create(input="a")).id)


async def test_a_file_of_a_later_format_is_neither_read_nor_changed(stage, tmp_path):
    with contextlib.closing(sqlite3.connect(path := tmp_path / FILE_NAME)) as database:
        database.execute("PRAGMA user_version = 2")
    before = path.read_bytes()
    with server(stage, tmp_path) as client:
        with pytest.raises(openai.InternalServerError, match="it has format 2"):
            await client.responses.create(input="a", store=True)
        assert await client.responses.retrieve((await client.responses.create(input="a")).id)
    assert path.read_bytes() == before
