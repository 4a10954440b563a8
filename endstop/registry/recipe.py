"""How something that is worth building only once describes itself to the registry."""

from abc import ABC, abstractmethod
from typing import ClassVar, Generic, Protocol, TypeVar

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
    async def build(self, registry: "Resolver") -> bytes:
        """The value as data, never as a pickle. Runs once in the cluster, on the registry's event loop."""

    @abstractmethod
    def load(self, data: bytes) -> T:
        """The live object. Runs once in each process, off the event loop."""


class Resolver(Protocol):
    async def get(self, recipe: Recipe[T]) -> T: ...
