"""A thread pool that divides the tasks of a forward pass among its threads.

A step has hundreds of phases (parallel loops) of some tens of microseconds each, and waking a sleeping thread takes as
long as one of them. So every thread runs the whole step, and each kernel is a loop over `parallel_for`. A thread waits
only for tasks that another has begun, never for another thread to arrive, so the result is correct however many of them
take part.
"""

import threading
from collections.abc import Callable, Iterator
from queue import SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from endstop.engines.native.batch import Indices
from endstop.engines.native.kernels.simd import IS_ARM, IS_X86, call_llvm, element_address, kernel

_CACHE_LINE = 8  # int64s in a cache line; counters that different threads write are this far apart
_SPINS_BEFORE_SLEEP = 4000  # some 100 microseconds
_SLEEP_MICROSECONDS = 20

_JobQueue = SimpleQueue[Callable[[int], object] | None]

_usleep = types.ExternalFunction("usleep", types.int32(types.uint32))


class ThreadContext(NamedTuple):
    """A thread's rank, and the counters through which the threads of one step coordinate.

    `counters` has a row for each phase. The row counts the tasks claimed from each thread's range, and then the tasks
    done. The last row holds the phase that each thread has reached.
    """

    counters: Indices  # [phases + 1, threads + 1, cache line]
    rank: int


class ThreadPool:
    """Runs a step on the calling thread and on `num_threads - 1` workers, which sleep between steps."""

    def __init__(self, num_threads: int) -> None:
        self.num_threads = num_threads
        self._queues: list[_JobQueue] = [SimpleQueue() for _ in range(1, num_threads)]
        self._workers = [
            threading.Thread(target=_work, args=(queue, rank), name=f"kernels-{rank}", daemon=True)
            for rank, queue in enumerate(self._queues, 1)
        ]
        for worker in self._workers:
            worker.start()

    def run(self, step: Callable[..., object], num_phases: int, *args: object) -> None:
        """Calls `step(counters, rank, *args)` on every thread, and returns when its work is done.

        A worker that arrives after that finds every task taken, and touches nothing but the counters.
        """
        counters = np.zeros((num_phases + 1, self.num_threads + 1, _CACHE_LINE), np.int64)
        for queue in self._queues:
            queue.put(lambda rank: step(counters, rank, *args))
        step(counters, 0, *args)

    def close(self) -> None:
        """Stops and joins the workers. One that freed a tensor while Python was exiting would abort the process."""
        for queue, worker in zip(self._queues, self._workers, strict=True):
            queue.put(None)
            worker.join()


def _work(queue: _JobQueue, rank: int) -> None:
    while job := queue.get():
        job(rank)


@intrinsic
def _fetch_add(typing: Any, array: Any, offset: Any, amount: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.atomic_rmw("add", element_address(context, builder, array, *args[:2]), args[2], "acq_rel")

    return types.int64(array, types.int64, types.int64), generate


@intrinsic
def _atomic_load(typing: Any, array: Any, offset: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.load_atomic(element_address(context, builder, array, *args), "acquire", 8)

    return types.int64(array, types.int64), generate


@intrinsic
def _pause(typing: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        if IS_X86:
            call_llvm(builder, "llvm.x86.sse2.pause", ir.VoidType())
        elif IS_ARM:  # Arm's `yield` instruction takes no time, so the spinning would be over too soon
            call_llvm(builder, "llvm.aarch64.isb", ir.VoidType(), ir.IntType(32)(15))

    return types.void(), generate


@kernel
def parallel_for(thread: ThreadContext, num_tasks: int) -> Iterator[int]:
    """Yields the tasks that this thread claims in the next phase. The loop ends once all the tasks are done."""
    counters, rank = thread
    num_threads = counters.shape[1] - 1
    row = counters[-1, rank, 0] * counters.shape[1] * _CACHE_LINE
    counters[-1, rank, 0] += 1

    # A thread starts on its own range of tasks, so that it streams through memory. Then it steals from the others'.
    num_claimed = 0
    for offset in range(num_threads):
        owner = (rank + offset) % num_threads
        start, end = num_tasks * owner // num_threads, num_tasks * (owner + 1) // num_threads
        while start + _atomic_load(counters, row + owner * _CACHE_LINE) < end:
            task = start + _fetch_add(counters, row + owner * _CACHE_LINE, 1)
            if task < end:
                num_claimed += 1
                yield task

    done = row + num_threads * _CACHE_LINE
    if num_claimed:
        _fetch_add(counters, done, num_claimed)
    num_spins = 0
    while _atomic_load(counters, done) < num_tasks:
        num_spins += 1
        if num_spins < _SPINS_BEFORE_SLEEP:
            _pause()
        else:  # the thread that we wait for has probably lost its core, so offer it this one
            _usleep(_SLEEP_MICROSECONDS)
