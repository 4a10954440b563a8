"""What one request's compiles may cost the others."""

import asyncio
import contextlib

import psutil
import pytest

from endstop.config.model import ModelConfig
from endstop.config.server import ServerConfig
from endstop.stages.local import LocalGraph
from tests.local import client_for
from tests.toolbox import slow_schema


@pytest.fixture
async def graph(tiny_folder, shared_cache, request):
    model = ModelConfig(id=str(tiny_folder), device="cpu", chat_template="{{ messages[-1].content[-9:] }}")
    config = ServerConfig(models=[model], cache_dir=str(shared_cache), compile_timeout_s=request.param)
    with contextlib.closing(await LocalGraph.start(config)) as graph:
        yield graph


@pytest.fixture
def compiles(graph, monkeypatch):
    """The task of each compile that has begun."""
    tasks, run = [], graph.registry.compilers.run
    monkeypatch.setattr(graph.registry.compilers, "run", lambda *a: tasks.append(asyncio.current_task()) or run(*a))
    return tasks


def ask(graph, *schemas):
    tools = [{"function": {"name": f"f{n}", "parameters": it, "strict": True}} for n, it in enumerate(schemas)]
    body = {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, "max_tokens": 2}
    return asyncio.ensure_future(client_for(graph).post("/v1/chat/completions", json=body))


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.01)


@pytest.mark.parametrize("graph", [600], indirect=True)
async def test_eight_slow_tools_take_two_workers_and_their_builds_end_with_the_request(graph, compiles):
    slow = ask(graph, *map(slow_schema, range(8)))
    await until(lambda: len(compiles) == 2)
    assert (await ask(graph, {"properties": {"cheap": {}}})).status_code == 200
    assert [task.done() for task in compiles] == [False, False, True]
    slow.cancel()
    await until(lambda: all(task.cancelled() for task in compiles[:2]))
    assert len(compiles) == 3


@pytest.mark.parametrize("graph", [0.3], indirect=True)
@pytest.mark.parametrize(
    ("schema", "cause"), [(slow_schema(), "over 0.3 s"), ({"$ref": "#/none"}, "points to nothing")]
)
async def test_a_refused_compile_is_paid_for_once(graph, compiles, schema, cause):
    first, second = [(await ask(graph, schema)).json()["error"] for _ in range(2)]
    assert (first, len(compiles)) == (second, 1)
    assert cause in first["message"]


@pytest.mark.parametrize("graph", [600], indirect=True)
async def test_a_killed_worker_is_not_blamed_on_the_schema_nor_remembered(graph, compiles):
    reply = ask(graph, slow_schema())
    await until(lambda: compiles and graph.registry.compilers._idle.qsize() < 2)
    idle = {worker._process.pid for worker in graph.registry.compilers._idle.queue}
    while not reply.done():
        for child in psutil.Process().children():
            if child.pid not in idle and child.status() == psutil.STATUS_RUNNING and "_serve" in child.cmdline()[-1]:
                child.kill()
        await asyncio.sleep(0.05)
    error = reply.result().json()["error"]
    assert (reply.result().status_code, error["code"]) == (500, "compiler_failed")
    assert "signal 9" in error["message"]
    again = ask(graph, slow_schema())
    await until(lambda: len(compiles) == 2)
    again.cancel()
