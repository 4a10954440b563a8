"""The registry's entries about a model."""

import asyncio
import json
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from importlib.metadata import version

import msgpack

from endstop.config import ModelConfig
from endstop.models.architecture import Architecture, resolve_architecture
from endstop.models.checkpoint import Checkpoint
from endstop.models.light_imports import forgo_torch
from endstop.registry.recipe import Recipe, Resolver, T
from endstop.registry.workers import Limits, run_isolated
from endstop.text.vocabulary import Vocabulary, read_vocabulary

_READ_LIMITS = Limits(cpu_s=300)


async def _read(reader: Callable[..., T], checkpoint: Checkpoint, *args: object) -> T:
    folder = await asyncio.to_thread(checkpoint.metadata_folder)
    return await run_isolated(_run_reader, reader, (folder, *args), checkpoint.trusts_code, limits=_READ_LIMITS)


def _run_reader(reader: Callable[..., T], args: tuple[object, ...], trusts_code: bool) -> T:
    if not trusts_code:
        forgo_torch()
    return reader(*args, trusts_code)


def _sources(checkpoint: Checkpoint) -> dict[str, object]:
    # The files give every value that a config sets, nested ones too, and the versions fix the defaults of the rest.
    trust = {"trusts_code": True} if checkpoint.trusts_code else {}
    return {
        "files": checkpoint.metadata_digests(),
        "versions": [version("transformers"), version("tokenizers")],
        **trust,
    }


@dataclass(frozen=True)
class ArchitectureRecipe(Recipe[Architecture]):
    kind = "architecture"
    checkpoint: Checkpoint
    draft: Checkpoint | None = None
    task: str = "auto"
    pooling: str | None = None
    overrides: str = "{}"  # of the config, as JSON

    def inputs(self) -> object:
        sources = [_sources(each) | {"commit": each.commit()} for each in (self.checkpoint, self.draft) if each]
        return [sources, self.task, self.pooling, self.overrides]

    async def build(self, registry: Resolver) -> bytes:
        architecture = await _read(
            resolve_architecture, self.checkpoint, self.task, self.pooling, json.loads(self.overrides)
        )
        commits = {"commit": self.checkpoint.commit(), "draft_commit": self.draft and self.draft.commit()}
        return bytes(msgpack.packb(asdict(architecture) | commits))

    def load(self, data: bytes) -> Architecture:
        return Architecture.load(msgpack.unpackb(data, use_list=False))


@dataclass(frozen=True)
class VocabularyRecipe(Recipe[Vocabulary]):
    kind = "vocabulary"
    checkpoint: Checkpoint

    def inputs(self) -> object:
        return _sources(self.checkpoint)

    async def build(self, registry: Resolver) -> bytes:
        vocabulary = await _read(read_vocabulary, self.checkpoint)
        return bytes(msgpack.packb(asdict(vocabulary), default=sorted))

    def load(self, data: bytes) -> Vocabulary:
        fields = msgpack.unpackb(data, use_list=False)
        return Vocabulary(**fields | {name: frozenset(fields[name]) for name in ("special_ids", "end_ids")})


@dataclass(frozen=True)
class ModelFacts:
    """The checkpoints are pinned to the commits that the registry saw, so that every node loads the same ones."""

    checkpoint: Checkpoint
    draft: Checkpoint | None
    architecture: Architecture
    vocabulary: Vocabulary


async def model_facts(registry: Resolver, config: ModelConfig) -> ModelFacts:
    overrides = json.dumps(config.engine_args.hf_overrides, sort_keys=True)
    architecture = await registry.get(
        ArchitectureRecipe(config.checkpoint, config.draft, config.task, config.pooling, overrides)
    )
    return ModelFacts(
        checkpoint=replace(config.checkpoint, revision=architecture.commit),
        draft=config.draft and replace(config.draft, revision=architecture.draft_commit),
        architecture=architecture,
        vocabulary=await registry.get(VocabularyRecipe(config.checkpoint)),
    )
