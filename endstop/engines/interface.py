"""What the model deployment asks of an engine."""

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import Protocol

from endstop.protocol.messages import GenerationRequest, PoolingRequest, TokenChunk, Vectors


@dataclass(frozen=True, slots=True)
class KVStats:
    """Counts of pages. `cached` ones hold a prefix that no running request uses. The last three sum to `total`."""

    total: int
    free: int
    cached: int
    used: int


@dataclass(frozen=True, slots=True)
class EngineStats:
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


class EngineBase(Protocol):
    """What generating and pooling engines have in common."""

    @property
    def max_length(self) -> int:
        """The most tokens, prompt and reply together, that one request may have."""

    @property
    def max_running(self) -> int:
        """The most requests that it works on at once."""

    def stats(self) -> EngineStats:
        """Answers at once, however busy the engine is."""

    def check_health(self) -> None:
        """Raises if the engine can no longer serve."""

    def close(self) -> None: ...


class Engine(EngineBase, Protocol):
    def generate(self, request: GenerationRequest) -> AsyncGenerator[TokenChunk, None]:
        """Yields chunks up to one with a finish reason. Closing the generator aborts the request."""


class Pooler(EngineBase, Protocol):
    async def pool(self, request: PoolingRequest) -> Vectors:
        """Cancelling this drops the inputs that have not begun."""
