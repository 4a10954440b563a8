"""Whose requests run first, which is the same on every engine. The engines here take 8 sequences and have 6 pages."""

import asyncio
from dataclasses import replace

import pytest

from endstop.protocol.messages import Share
from tests.engines.driving import complete, idle_stats, request

pytestmark = pytest.mark.asyncio(loop_scope="package")


async def finishing_order(engine, first, later):
    """Sends `later` once `first` fill the engine, checks every reply, and returns all the shares as they finished."""
    order = []

    async def run(index, share, count):
        prompt = [5, 10 + index % 3]
        reply = await complete(engine, replace(request(prompt, count), request_id=str(index), share=share))
        order.append(share)
        return reply.token_ids == alone[prompt[1]].token_ids[:count]

    alone = {last: await complete(engine, request([5, last], 28)) for last in (10, 11, 12)}
    tasks = [asyncio.create_task(run(index, share, 28)) for index, share in enumerate(first)]
    while engine.stats().waiting < len(first) / 2 or not engine.stats().running:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    num_before = len(order)
    tasks += [asyncio.create_task(run(100 + index, share, 2)) for index, share in enumerate(later)]
    assert all(await asyncio.gather(*tasks))
    assert (await idle_stats(engine)).kv.used == 0
    return order[num_before:]


@pytest.mark.parametrize(
    ("flood", "lone"),
    [
        ([Share("flood", group=str(index)) for index in range(48)], Share("lone")),
        ([Share(group="many choices")] * 48, Share(group="next")),
        ([Share(group=str(index)) for index in range(48)], Share(priority=-1, group="urgent")),
    ],
    ids=["tenant", "request", "priority"],
)
async def test_a_lone_request_does_not_wait_for_a_flood(engine, flood, lone):
    order = await finishing_order(engine, flood, [lone])
    assert order.index(lone) < len(order) / 2
