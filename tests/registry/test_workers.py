import asyncio
import contextlib
import os
import re
import signal
import time

import psutil
import pytest
from outlines_core import Index, Vocabulary

from endstop.registry.workers import LimitError, WorkerDiedError, WorkerPool


@pytest.fixture
def pool():
    with contextlib.closing(WorkerPool(60)) as pool:
        yield pool


def exhaust_memory_in_rust():
    Index("[ab]*a[ab]{26}", Vocabulary(2, {"a": [0], "b": [1]}))  # its automaton has 2^26 states


async def gone(pid):
    async with asyncio.timeout(30):
        while psutil.pid_exists(pid):  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return True


async def test_a_build_returns_and_raises_as_a_local_one_would(pool):
    assert await pool.run(divmod, 7, 2) == (3, 1)
    with pytest.raises(ZeroDivisionError):
        await pool.run(divmod, 7, 0)


@pytest.mark.parametrize(
    ("build", "cpu_s", "error", "cause"),
    [
        ((re.match, "(a*)*b", "a" * 99), 0.5, LimitError, "over 0.5 s"),
        ((time.sleep, 600), 0.2, WorkerDiedError, "after 1.2 s. The machine may be too busy"),
        ((bytearray, 1 << 30), 60, LimitError, "memory"),
        ((exhaust_memory_in_rust,), 60, LimitError, "memory"),
        ((os.abort,), 60, WorkerDiedError, r"signal 6 \(Abort"),
        ((signal.raise_signal, signal.SIGKILL), 60, WorkerDiedError, r"signal 9 \(Killed"),
        ((os._exit, 3), 60, WorkerDiedError, "status 3"),
    ],
)
async def test_a_build_that_fails_is_really_stopped_and_gets_its_own_cause(build, cpu_s, error, cause):
    before = set(psutil.Process().children())
    with contextlib.closing(WorkerPool(cpu_s, 1 << 28)) as pool, pytest.raises(error, match=cause):
        await pool.run(*build)
    assert set(psutil.Process().children()) <= before


async def test_slow_builds_hold_up_no_other(pool):
    slow = [asyncio.ensure_future(pool.run(time.sleep, 600)) for _ in range(3)]
    await asyncio.sleep(0)
    assert await pool.run(abs, -1) == 1
    assert all(build.cancel() for build in slow)


async def test_a_cancelled_build_takes_its_process_with_it(pool):
    pid = await pool.run(os.getpid)
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(pool.run(time.sleep, 600), 0.2)
    assert await gone(pid)


async def test_a_worker_is_reused_and_a_dead_one_is_replaced(pool):
    pid = await pool.run(os.getpid)
    assert await pool.run(os.getpid) == pid
    psutil.Process(pid).kill()
    while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert await pool.run(os.getpid) != pid


async def test_a_pool_that_only_lingers_ends_its_idle_workers():
    assert await gone(await WorkerPool(60, linger_s=0.05).run(os.getpid))
