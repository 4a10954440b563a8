import asyncio
import os
import re
import time

import psutil
import pytest

from endstop.registry.workers import LimitError, Limits, WorkerPool, run_isolated


async def test_an_isolated_build_returns_and_raises_as_a_local_one_would():
    assert await run_isolated(divmod, 7, 2, limits=Limits(60)) == (3, 1)
    with pytest.raises(ZeroDivisionError):
        await run_isolated(divmod, 7, 0, limits=Limits(60))


@pytest.mark.parametrize(
    ("build", "cause"),
    [
        ((re.match, "(a*)*b", "a" * 99), "over 0.5 s"),
        ((time.sleep, 600), "over 0.5 s"),
        ((bytearray, 1 << 30), "memory"),
        ((os.abort,), "memory"),
    ],
)
async def test_a_build_past_a_limit_is_really_stopped(build, cause):
    before = set(psutil.Process().children())
    with pytest.raises(LimitError, match=cause):
        await run_isolated(*build, limits=Limits(0.5, 1 << 29))
    assert set(psutil.Process().children()) <= before


async def test_slow_builds_hold_up_no_other():
    pool = WorkerPool(Limits(60))
    slow = [asyncio.ensure_future(pool.run(time.sleep, 5)) for _ in range(3)]
    await asyncio.sleep(0)
    assert await pool.run(abs, -1) == 1
    assert not any(build.done() for build in slow)
    await asyncio.gather(*slow)


async def test_a_worker_is_reused_and_a_dead_one_is_replaced():
    pool = WorkerPool(Limits(60))
    pid = await pool.run(os.getpid)
    assert await pool.run(os.getpid) == pid
    psutil.Process(pid).kill()
    while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert await pool.run(os.getpid) != pid
