"""The registry's entries about a constraint."""

from dataclasses import asdict, dataclass, field
from functools import cache
from importlib.metadata import version
from typing import Self

from endstop.errors import bad_constraint
from endstop.guidance.compiled import Compiled
from endstop.guidance.compiler import compile_constraint
from endstop.messages import Constraint
from endstop.models.checkpoint import Checkpoint
from endstop.models.recipes import VocabularyRecipe
from endstop.registry.recipe import Builder, Recipe, T
from endstop.registry.workers import LimitError
from endstop.text.vocabulary import Vocabulary


@dataclass(frozen=True)
class _ConstraintEntry(Recipe[T]):
    kind = "grammar"
    constraint: Constraint
    vocabulary_digest: str | None  # None where every model can share the entry
    checkpoint: Checkpoint = field(compare=False)

    @classmethod
    def of(cls, constraint: Constraint, checkpoint: Checkpoint, vocabulary: Vocabulary) -> Self:
        return cls(constraint, vocabulary.digest if constraint.kind in ("regex", "choice") else None, checkpoint)

    def inputs(self) -> object:
        return [asdict(self.constraint), self.vocabulary_digest, _versions()]

    async def build(self, registry: Builder) -> bytes:
        vocabulary = await registry.get(VocabularyRecipe(self.checkpoint)) if self.vocabulary_digest else None
        try:
            return await registry.compile(
                compile_constraint, self.constraint, vocabulary.content_bytes if vocabulary else []
            )
        except LimitError as error:
            raise bad_constraint(f"Compiling the {self.constraint.kind} was stopped: {error} Simplify it.") from None


class ConstraintRecipe(_ConstraintEntry[Compiled]):
    def load(self, data: bytes) -> Compiled:
        return Compiled.load(data)


class PackedConstraintRecipe(_ConstraintEntry[bytes]):
    """The same entry, for a process that only passes it on."""

    def load(self, data: bytes) -> bytes:
        return data


@cache
def _versions() -> list[str]:
    return [version(name) for name in ("llguidance", "outlines_core", "jsonschema-rs")]
