"""What the model deployment asks of an engine."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from endstop.protocol.messages import GenerationRequest, Handover, PoolingRequest, TokenChunk, Vectors


@dataclass(frozen=True, slots=True)
class KVStats:
    """The KV pool's page counts. `free`, `cached` and `used` sum to `total`.

    `cached` pages hold a prefix that no running request uses.
    """

    total: int
    free: int
    cached: int
    used: int


@dataclass(frozen=True, slots=True)
class EngineStats:
    """A snapshot of an engine's queues and counters, for /stats and /metrics."""

    engine: str
    device: str
    path: str
    running: int
    waiting: int
    kv: KVStats
    page_size: int
    preemptions: int
    generated_tokens: int
    steps: int
    kv_store: dict[str, int] = field(default_factory=dict)  # pages by outcome, if it has a store


@dataclass(frozen=True, slots=True)
class KVStoreOptions:
    """A model's `kv_store`."""

    dir: Path
    max_bytes: int
    memory_bytes: int
    namespace: str  # stands for the weights, and for every setting that changes a page


class EngineBase(Protocol):
    """What generating and pooling engines have in common."""

    @property
    def max_length(self) -> int:
        """The most tokens, prompt and reply together, that one request may have."""

    @property
    def max_running(self) -> int:
        """The most requests that it works on at once."""

    def stats(self) -> EngineStats:
        """Returns the latest stats at once, however busy the engine is."""

    def check_health(self) -> None:
        """Raises if the engine can no longer serve."""

    def close(self) -> None: ...


class Engine(EngineBase, Protocol):
    """An engine that generates tokens."""

    def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenChunk, None]:
        """Yields chunks up to one with a finish reason. Closing the generator aborts the request."""

    async def count_known_tokens(self, request: GenerationRequest) -> int:
        """Returns how many of the request's first tokens it would probably not have to compute."""

    async def prefill(self, request: GenerationRequest) -> Handover:
        """Computes a prompt for another replica, and returns once that one can get the pages."""


class Pooler(EngineBase, Protocol):
    """An engine that gives one vector for each input: an embedding, or a classifier's logits."""

    async def pool(self, request: PoolingRequest) -> Vectors:
        """Returns a vector for each of the request's inputs. Cancelling the call drops those that have not begun."""
