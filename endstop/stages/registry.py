"""Opens the registry that a config describes, and has the recipe by which it compiles clients' constraints."""

from dataclasses import asdict, dataclass, field
from typing import Self

from endstop.config.server import ServerConfig
from endstop.guidance import compiler
from endstop.guidance.compiler import CompilerOutput
from endstop.models.checkpoint import Checkpoint, local_path
from endstop.models.recipes import ModelInfo, VocabularyRecipe
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import RequestError, bad_constraint
from endstop.registry.recipe import Recipe
from endstop.registry.store import RegistryStore
from endstop.registry.workers import LimitError, WorkerDiedError, WorkerPool


def open_registry(config: ServerConfig) -> RegistryStore:
    compilers = WorkerPool(config.compile_timeout_s, config.compile_memory_bytes, (compiler.__name__,))
    compilers.warm_up()
    return RegistryStore(local_path(config.cache_dir), compilers)


@dataclass(frozen=True)
class ConstraintRecipe(Recipe[CompilerOutput]):
    kind = "grammar"
    constraint: Constraint
    vocabulary_digest: str | None  # None for a schema, whose entry serves every model
    checkpoint: Checkpoint = field(compare=False)  # where to find that vocabulary

    @classmethod
    def of(cls, constraint: Constraint, model: ModelInfo) -> Self:
        digest = None if constraint.kind == "schema" else model.vocabulary.digest
        return cls(constraint, digest, model.checkpoint)

    def inputs(self) -> object:
        return [asdict(self.constraint), self.vocabulary_digest]

    async def build(self, registry: RegistryStore) -> bytes:
        vocabulary = await registry.client.get(VocabularyRecipe(self.checkpoint)) if self.vocabulary_digest else None
        subject = f"Compiling the {self.constraint.kind}"
        try:
            return (await registry.compilers.run(compiler.run_compiler, self.constraint, vocabulary)).dump()
        except LimitError as error:
            raise bad_constraint(f"{subject} was stopped: {error} Simplify it.") from None
        except WorkerDiedError as error:
            raise RequestError(f"{subject} failed: {error} Try again.", code="compiler_failed", status=500) from None

    def load(self, data: bytes) -> CompilerOutput:
        return CompilerOutput.load(data)
