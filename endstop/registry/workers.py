"""Runs builds in other processes, which can be stopped for real and take their imports and memory with them."""

import asyncio
import contextlib
import importlib
import os
import re
import resource
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection, Pipe
from queue import Empty, LifoQueue
from typing import Any, TypeVar

import psutil

T = TypeVar("T")

_NICENESS = 10  # the engine's threads come first
# A build that waits, or that a busy machine starves, is stopped if in so many times its limit on CPU time
# it has had less than such a share of that limit.
_WALL_TIME_FACTOR = 6
_LEAST_PROGRESS = 0.1
_NUM_KEPT = 2
_MAX_WORKERS = 8
_PATIENCE_S = 0.05  # most builds end sooner than a new process would start
_POLL_S = 0.05  # how soon a cancelled build is stopped
_MAX_KEPT_BYTES = 256 << 20
# Rust and the C library abort when an allocation fails, and only their last words tell that from any other crash.
_FAILED_ALLOCATION = re.compile(rb"memory allocation of \d+ bytes failed|[Cc]annot allocate memory|MemoryError")
_LAST_WORDS_BYTES = 4096


class LimitError(Exception):
    """A build went past a limit, and its process is gone. The message completes "it was stopped: "."""


class WorkerDiedError(Exception):
    """A build's process ended within its limits. It may have crashed, been killed, or been starved of CPU."""


class WorkerPool:
    """Runs functions in worker processes, each under a limit on CPU time and on memory.

    A slow build holds up no other until all the workers are busy.
    """

    def __init__(
        self,
        cpu_s: float,
        memory_bytes: int | None = None,
        modules: tuple[str, ...] = (),
        linger_s: float | None = None,
    ) -> None:
        """Each worker imports `modules` as it starts. Idle ones are kept warm, or with `linger_s` only for so long."""
        self._linger_s = linger_s
        self._linger_timer: threading.Timer | None = None
        self._settings = cpu_s, memory_bytes, modules
        self._idle: LifoQueue[_Worker] = LifoQueue()
        self._threads = ThreadPoolExecutor(_MAX_WORKERS, "compiler")
        self._taking = threading.Lock()
        self._is_closed = False

    def warm_up(self) -> None:
        while self._idle.qsize() < _NUM_KEPT:
            self._idle.put(_Worker(*self._settings))

    async def run(self, function: Callable[..., T], *args: Any) -> T:
        """Returns or raises what `function` does, or raises `LimitError` or `WorkerDiedError`.

        Cancelling this kills the worker.
        """
        cancelled = threading.Event()
        try:
            return await asyncio.get_running_loop().run_in_executor(
                self._threads, self._run, function, args, lambda: cancelled.is_set() or self._is_closed
            )
        finally:
            cancelled.set()

    def close(self) -> None:
        """Stops every worker, busy or not."""
        self._is_closed = True
        self._threads.shutdown(cancel_futures=True)
        self._stop_idle_workers()

    def _stop_idle_workers(self) -> None:
        with contextlib.suppress(Empty):
            while True:
                self._idle.get_nowait().stop()

    def _run(self, function: Callable[..., T], args: tuple[Any, ...], is_cancelled: Callable[[], bool]) -> T:
        worker = self._take_worker()
        try:
            return worker.run(function, args, is_cancelled)
        finally:
            self._put_back(worker)

    def _put_back(self, worker: "_Worker") -> None:
        if self._idle.qsize() >= _NUM_KEPT or self._is_closed:
            worker.stop()
        elif self._linger_s is None:
            self._idle.put(worker if worker.is_alive else _Worker(*self._settings))
        else:
            self._idle.put(worker)
            if self._linger_timer:
                self._linger_timer.cancel()
            self._linger_timer = timer = threading.Timer(self._linger_s, self._stop_idle_workers)
            timer.daemon = True
            timer.start()

    def _take_worker(self) -> "_Worker":
        with self._taking, contextlib.suppress(Empty):  # in turn, so that a burst of quick builds starts no process
            while not (worker := self._idle.get(timeout=_PATIENCE_S)).is_alive:
                worker.stop()
            return worker
        return _Worker(*self._settings)


class _Worker:
    """One child process, which runs one function at a time."""

    def __init__(self, cpu_s: float, memory_bytes: int | None, modules: tuple[str, ...]) -> None:
        self._cpu_s = cpu_s
        self._connection, theirs = Pipe()
        self._stderr = tempfile.TemporaryFile()  # noqa: SIM115 - `stop` closes it
        environment = os.environ | {
            "PYTHONPATH": os.pathsep.join(sys.path),
            "OPENBLAS_NUM_THREADS": "1",  # each thread reserves address space, which is what the cap counts
            "TRANSFORMERS_VERBOSITY": "error",
        }
        with theirs:
            command = [sys.executable, "-P", "-c", f"import {__name__} as w; w._serve({theirs.fileno()})"]
            self._process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stderr=self._stderr, pass_fds=[theirs.fileno()], env=environment
            )
        self._connection.send((cpu_s, memory_bytes, modules))

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def run(self, function: Callable[..., T], args: tuple[Any, ...], is_cancelled: Callable[[], bool]) -> T:
        wall_s = _WALL_TIME_FACTOR * self._cpu_s
        deadline, spent_s = time.monotonic() + wall_s, self._spent_s()
        try:
            self._connection.send((function, args))
            while not self._connection.poll(_POLL_S):
                if is_cancelled():
                    self.stop()
                    raise WorkerDiedError("it was cancelled.")
                if time.monotonic() > deadline:  # with CPU time to spare, so the build itself may not be at fault
                    if self._spent_s() - spent_s < _LEAST_PROGRESS * self._cpu_s:
                        self.stop()
                        raise WorkerDiedError(f"it had not ended after {wall_s:g} s. The machine may be too busy.")
                    deadline, spent_s = time.monotonic() + wall_s, self._spent_s()
            result, num_bytes = self._connection.recv()
        except (EOFError, OSError):
            raise self._cause_of_death() from None
        if isinstance(result, MemoryError) or num_bytes > _MAX_KEPT_BYTES:
            self.stop()
        if isinstance(result, MemoryError):
            raise _out_of_memory()
        if isinstance(result, Exception):
            raise result
        return result  # type: ignore[no-any-return]

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._stderr.close()

    def _spent_s(self) -> float:
        return float(sum(psutil.Process(self._process.pid).cpu_times()[:2]))

    def _cause_of_death(self) -> Exception:
        with contextlib.suppress(subprocess.TimeoutExpired):  # its connection closes a moment before it exits
            self._process.wait(timeout=5)
        self._stderr.seek(max(0, self._stderr.seek(0, os.SEEK_END) - _LAST_WORDS_BYTES))
        last_words = self._stderr.read()
        self.stop()
        status = self._process.returncode
        if status == -signal.SIGPROF:
            return self._too_slow()
        if _FAILED_ALLOCATION.search(last_words):
            return _out_of_memory()
        if status < 0:
            return WorkerDiedError(f"its process was ended by signal {-status} ({signal.strsignal(-status)}).")
        exception = re.findall(rb"^([\w.]+(?:Error|Exception))\b", last_words, re.MULTILINE)  # the name, and no text
        return WorkerDiedError(
            f"its process exited with status {status}{f' ({exception[-1].decode()})' if exception else ''}."
        )

    def _too_slow(self) -> LimitError:
        return LimitError(f"it took over {self._cpu_s:g} s.")


def _out_of_memory() -> LimitError:
    return LimitError("it ran out of the memory that it is allowed.")


def _serve(descriptor: int) -> None:
    """The worker's main loop. It ends when the parent does, which closes the connection."""
    connection = Connection(descriptor)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    with contextlib.suppress(EOFError, ConnectionError):
        cpu_s, memory_bytes, modules = connection.recv()
        for module in modules:
            importlib.import_module(module)
        os.nice(_NICENESS)
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if memory_bytes and sys.platform == "linux":
            resource.setrlimit(resource.RLIMIT_AS, (memory_bytes, memory_bytes))
        while True:
            function, args = connection.recv()
            signal.setitimer(signal.ITIMER_PROF, cpu_s)  # unhandled, its signal ends even native code
            try:
                result = function(*args)
            except Exception as error:
                result = error.with_traceback(None)  # whose frames would keep the build's memory
            signal.setitimer(signal.ITIMER_PROF, 0)
            connection.send((result, psutil.Process().memory_info().rss))
