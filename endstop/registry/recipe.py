"""How something that is worth building only once describes itself to the registry."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, ClassVar, Generic, Protocol, TypeVar

T = TypeVar("T")

KINDS = ("architecture", "vocabulary", "grammar")


class Recipe(ABC, Generic[T]):
    """Subclasses are frozen dataclasses: a recipe travels to the registry, and is its own key in a local cache."""

    kind: ClassVar[str]
    version: ClassVar[int] = 1  # raise it when `build` would give other bytes for the same inputs

    @abstractmethod
    def inputs(self) -> object:
        """Everything that the value depends on, as JSON data. Runs in the registry, off the event loop."""

    @abstractmethod
    async def build(self, registry: "Builder") -> bytes:
        """The value as data, never as a pickle. Runs once in the cluster, on the registry's event loop."""

    @abstractmethod
    def load(self, data: bytes) -> T:
        """The live object. Runs once in each process, off the event loop."""


class Resolver(Protocol):
    async def get(self, recipe: Recipe[T]) -> T: ...


class Builder(Resolver, Protocol):
    async def compile(self, function: Callable[..., T], *args: Any) -> T:
        """Runs the function in a worker process, under the limits for what clients send. May raise `LimitError`."""
