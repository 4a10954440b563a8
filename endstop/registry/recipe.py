"""How something that is worth building only once describes itself to the registry."""

import hashlib
import json
import platform
import re
from abc import ABC, abstractmethod
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar, Generic, TypeVar

if TYPE_CHECKING:
    from endstop.registry.store import RegistryStore

T = TypeVar("T")

KINDS = ("architecture", "vocabulary", "grammar")


class Recipe(ABC, Generic[T]):
    """Names a value and knows how to build it. Subclasses are frozen dataclasses, so a recipe is its own cache key."""

    kind: ClassVar[str]  # one of `KINDS`, under which /stats counts it

    @abstractmethod
    def inputs(self) -> object:
        """Returns all that the value depends on, other than code, as JSON data. Runs in the registry, on a thread."""

    @abstractmethod
    async def build(self, registry: "RegistryStore") -> bytes:
        """Returns the value as data, never as a pickle. Runs once in the cluster, on the registry's event loop."""

    @abstractmethod
    def load(self, data: bytes) -> T:
        """Returns the live object. Runs once in each process, on a thread. If it raises, a stored entry is rebuilt."""

    def entry_key(self) -> str:
        """Returns the name under which the value is stored. It may read files."""
        description = json.dumps([code_fingerprint(), self.inputs()], sort_keys=True)
        return f"{self.kind}-{hashlib.sha256(description.encode()).hexdigest()}"


@cache
def code_fingerprint() -> str:
    """Returns a digest of all the code that may build an entry: this package's source, and its libraries' versions.

    Every key has it, so no version has to be raised by hand. The price is that any upgrade builds each entry again.
    """
    digest = hashlib.sha256(platform.python_version().encode())
    for path in sorted(Path(__file__).parents[1].rglob("*.py")):
        digest.update(hashlib.sha256(path.read_bytes()).digest())
    for requirement in metadata.requires("endstop") or ():
        if "extra ==" not in requirement:
            name = re.split(r"[^\w.-]", requirement)[0]
            with suppress(metadata.PackageNotFoundError):  # Ray, for one, need not be there in one process
                digest.update(f"{name}=={metadata.version(name)};".encode())
    return digest.hexdigest()
