"""Runs builds in other processes, which can be stopped for real and take their imports and memory with them."""

import asyncio
import contextlib
import importlib
import os
import resource
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from queue import Empty, LifoQueue
from typing import Any, NamedTuple, TypeVar

import psutil

T = TypeVar("T")

_NICENESS = 10  # the engine's threads come first
_WALL_TIME_FACTOR = 6  # for a build that waits, or that a busy machine starves
_NUM_KEPT = 2
_MAX_WORKERS = 8
_PATIENCE_S = 0.05  # most builds end sooner than a new process would start
_MAX_KEPT_BYTES = 256 << 20


class Limits(NamedTuple):
    cpu_s: float
    memory_bytes: int | None = None


COMPILE_LIMITS = Limits(cpu_s=10, memory_bytes=2 << 30)


class LimitError(Exception):
    """A build went past a limit, and its process is gone."""


class _Worker:
    def __init__(self, limits: Limits, modules: tuple[str, ...] = ()) -> None:
        self._limits = limits
        self._connection, theirs = Pipe()
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OPENBLAS_NUM_THREADS": "1",  # each thread reserves address space, which is what the cap counts
            "TRANSFORMERS_VERBOSITY": "error",
        }
        with theirs:
            command = [sys.executable, "-P", "-c", f"import {__name__} as w; w._serve({theirs.fileno()})"]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, pass_fds=[theirs.fileno()], env=environment
            )
        self._connection.send((limits, modules))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        too_slow = LimitError(f"it took over {self._limits.cpu_s:g} s.")
        try:
            self._connection.send((function, args))
            if not self._connection.poll(_WALL_TIME_FACTOR * self._limits.cpu_s):
                self.stop()
                raise too_slow
            result, num_bytes = self._connection.recv()
        except (EOFError, OSError):
            self.stop()
            if self._process.returncode == -signal.SIGPROF:
                raise too_slow from None
            result, num_bytes = MemoryError(), 0  # Rust aborts when an allocation fails
        if isinstance(result, MemoryError) or num_bytes > _MAX_KEPT_BYTES:
            self.stop()
        if isinstance(result, MemoryError):
            raise LimitError("it ran out of the memory that it is allowed.")
        if isinstance(result, Exception):
            raise result
        return result  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()


async def run_isolated(function: Callable[..., T], *args: Any, limits: Limits) -> T:
    """In a process of its own. Gives what `function` returns, or raises what it raises, or `LimitError`."""
    worker = _Worker(limits)
    try:
        return await asyncio.to_thread(worker.run, function, args)
    finally:
        worker.stop()


class WorkerPool:
    """Like `run_isolated`, but keeps processes warm. A slow build holds up no other until all the workers are busy."""

    def __init__(self, limits: Limits, modules: tuple[str, ...] = ()) -> None:
        """Each worker imports `modules` as it starts."""
        self._new_worker = lambda: _Worker(limits, modules)
        self._idle: LifoQueue[_Worker] = LifoQueue()
        self._threads = ThreadPoolExecutor(_MAX_WORKERS, "compiler")
        self._hiring = threading.Lock()

    def warm_up(self) -> None:
        while self._idle.qsize() < _NUM_KEPT:
            self._idle.put(self._new_worker())

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        return await asyncio.get_running_loop().run_in_executor(self._threads, self._run, function, args)

    def close(self) -> None:
        self._threads.shutdown(cancel_futures=True)
        while not self._idle.empty():
            self._idle.get().stop()

    def _run(self, function: Callable[..., T], args: tuple[Any, ...]) -> T:
        worker = self._hire()
        try:
            return worker.run(function, args)
        finally:
            if self._idle.qsize() >= _NUM_KEPT:
                worker.stop()
            else:
                self._idle.put(worker if worker.is_alive else self._new_worker())

    def _hire(self) -> _Worker:
        with self._hiring, contextlib.suppress(Empty):  # in turn, so that a burst of quick builds starts no process
            while not (worker := self._idle.get(timeout=_PATIENCE_S)).is_alive:
                worker.stop()
            return worker
        return self._new_worker()


def _serve(descriptor: int) -> None:
    """Ends when the parent does, which closes the connection."""
    connection = Connection(descriptor)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        limits, modules = connection.recv()
        for module in modules:
            importlib.import_module(module)
        os.nice(_NICENESS)
        if limits.memory_bytes and sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            resource.setrlimit(resource.RLIMIT_AS, (limits.memory_bytes, limits.memory_bytes))
        while True:
            function, args = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, limits.cpu_s)  # unhandled, its signal ends even native code
            try:
                result = function(*args)
            except Exception as error:
                result = error.with_traceback(None)  # whose frames would keep the build's memory
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send((result, psutil.Process().memory_info().rss))
