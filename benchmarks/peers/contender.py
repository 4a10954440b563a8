"""What the benchmark asks of each side."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass

from benchmarks.load import Body, Run
from benchmarks.peers.workloads import CONCURRENCIES

POOL_TOKENS = 20480  # for both servers: sixteen long prompts and their replies


@dataclass(frozen=True)
class Turn:
    run: Callable[[list[Body], int], Awaitable[Run]]  # given the concurrency
    memory_gib: Callable[[], float | None] = lambda: None


@dataclass(frozen=True)
class Contender:
    name: str
    start: Callable[[str], AbstractAsyncContextManager[Turn]]  # given the model
    only: tuple[str, ...] = ()  # the workloads that it runs, if not all
    concurrencies: tuple[int, ...] = CONCURRENCIES
