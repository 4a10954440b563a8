"""Loads a model's architecture and vocabulary through the registry, the cluster's shared cache.

Each `Recipe` says what one kind of entry depends on, how to build it, and how to load it from bytes.
"""

import asyncio
import json
from collections.abc import Callable
from contextlib import closing, nullcontext
from dataclasses import asdict, dataclass, replace

import msgpack

from endstop.config.model import AdapterConfig, ModelConfig
from endstop.guidance.vocabulary import Vocabulary
from endstop.models import adapters
from endstop.models.architecture import Architecture, resolve_architecture
from endstop.models.checkpoint import Checkpoint
from endstop.models.light_imports import block_torch_import
from endstop.models.tokenizers.loading import read_vocabulary
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import Adapter
from endstop.registry.client import RegistryClient
from endstop.registry.recipe import Recipe, T
from endstop.registry.store import READ_CPU_S, RegistryStore
from endstop.registry.workers import LimitError, WorkerDiedError, WorkerPool


@dataclass(frozen=True)
class ModelInfo:
    """A model's checkpoints, architecture and vocabulary, which every stage needs.

    The checkpoints are pinned to one commit, so that all nodes load the same files.
    """

    checkpoint: Checkpoint
    draft: Checkpoint | None
    architecture: Architecture
    vocabulary: Vocabulary
    adapters: tuple[Adapter, ...] = ()


async def load_model_info(registry: RegistryClient, config: ModelConfig) -> ModelInfo:
    """Returns the model's `ModelInfo`. The registry builds any part of it that is not cached."""
    checkpoint, draft = Checkpoint.of(config), Checkpoint.of_draft(config)
    overrides = json.dumps(config.engine_args.hf_overrides, sort_keys=True)
    architecture = await registry.get(ArchitectureRecipe(checkpoint, draft, config.task, config.pooling, overrides))
    if config.adapters and (architecture.task != "generate" or architecture.takes_images):
        raise ConfigError(f"{config.name} has adapters, but those are only for models that generate from text alone.")
    if (config.kv_store or config.prefill) and architecture.task != "generate":
        raise ConfigError(f"{config.name} has kv_store or prefill, but those are only for models that generate.")
    return ModelInfo(
        checkpoint=replace(checkpoint, revision=architecture.commit),
        draft=draft and replace(draft, revision=architecture.draft_commit),
        architecture=architecture,
        vocabulary=await registry.get(VocabularyRecipe(checkpoint)),
        adapters=tuple([await registry.get(AdapterRecipe(each, checkpoint)) for each in config.adapters]),
    )


@dataclass(frozen=True)
class ArchitectureRecipe(Recipe[Architecture]):
    """The registry entry for a checkpoint's `Architecture`, under a model's task, pooling and overrides."""

    kind = "architecture"
    checkpoint: Checkpoint
    draft: Checkpoint | None = None
    task: str = "auto"
    pooling: str | None = None
    overrides: str = "{}"  # `hf_overrides`, as JSON

    def inputs(self) -> object:
        sources = [[_sources(each), each.commit()] for each in (self.checkpoint, self.draft) if each]
        return [sources, self.task, self.pooling, self.overrides]

    async def build(self, registry: RegistryStore) -> bytes:
        architecture = await _read(
            registry, resolve_architecture, self.checkpoint, self.task, self.pooling, json.loads(self.overrides)
        )
        commits = {"commit": self.checkpoint.commit(), "draft_commit": self.draft and self.draft.commit()}
        return bytes(msgpack.packb(asdict(architecture) | commits))

    def load(self, data: bytes) -> Architecture:
        return Architecture.load(msgpack.unpackb(data, use_list=False))


@dataclass(frozen=True)
class VocabularyRecipe(Recipe[Vocabulary]):
    """The registry entry for a checkpoint's `Vocabulary`."""

    kind = "vocabulary"
    checkpoint: Checkpoint

    def inputs(self) -> object:
        return _sources(self.checkpoint)

    async def build(self, registry: RegistryStore) -> bytes:
        return bytes(msgpack.packb(vars(await _read(registry, read_vocabulary, self.checkpoint)), default=sorted))

    def load(self, data: bytes) -> Vocabulary:
        fields = msgpack.unpackb(data, use_list=False)
        return Vocabulary(**fields | {name: frozenset(fields[name]) for name in ("special_ids", "end_ids")})


@dataclass(frozen=True)
class AdapterRecipe(Recipe[Adapter]):
    """The registry entry for an `Adapter`, which is there only if it suits its base."""

    kind = "architecture"
    config: AdapterConfig
    base: Checkpoint

    def inputs(self) -> object:
        folder = adapters.adapter_folder(self.config.id, self.config.revision)
        files = [(folder / name).stat() for name in (adapters.CONFIG_FILE, adapters.WEIGHTS_FILE)]
        identity = [str(folder), *((each.st_size, each.st_mtime_ns, each.st_ctime_ns) for each in files)]
        return [self.config.model_dump(), identity, self.base.id, _sources(self.base)]

    async def build(self, registry: RegistryStore) -> bytes:
        layers = await registry.client.get(LinearLayersRecipe(self.base))
        return bytes(msgpack.packb(await asyncio.to_thread(adapters.read_adapter, self.config, self.base.id, layers)))

    def load(self, data: bytes) -> Adapter:
        return Adapter(*msgpack.unpackb(data))


@dataclass(frozen=True)
class LinearLayersRecipe(Recipe[adapters.LinearLayers]):
    """The registry entry for the layers of a checkpoint that an adapter may change."""

    kind = "architecture"
    checkpoint: Checkpoint

    def inputs(self) -> object:
        return ["linear layers", _sources(self.checkpoint)]

    async def build(self, registry: RegistryStore) -> bytes:
        layers = await _read(registry, adapters.read_linear_layers, self.checkpoint, needs_torch=True)
        return bytes(msgpack.packb(layers))

    def load(self, data: bytes) -> adapters.LinearLayers:
        return dict(msgpack.unpackb(data, use_list=False))


def _sources(checkpoint: Checkpoint) -> object:
    """Returns the part of a cache key that stands for a checkpoint.

    The files' digests cover every value that a config sets. The libraries' versions, in every key, cover the defaults.
    """
    return [checkpoint.metadata_digests(), checkpoint.trusts_code]


async def _read(
    registry: RegistryStore, reader: Callable[..., T], checkpoint: Checkpoint, *args: object, needs_torch: bool = False
) -> T:
    """Calls `reader(folder, *args, trusts_code)` in another process, to keep transformers out of the registry."""
    folder = await asyncio.to_thread(checkpoint.metadata_folder)
    # The shared processes do without torch. Code that comes with a model may import it, so that gets one to itself too.
    is_apart = needs_torch or checkpoint.trusts_code
    with closing(WorkerPool(READ_CPU_S)) if is_apart else nullcontext(registry.readers) as pool:
        try:
            return await pool.run(_run_reader, reader, (folder, *args, checkpoint.trusts_code), is_apart)
        except (LimitError, WorkerDiedError) as error:
            raise ConfigError(f"Reading the model {checkpoint.id} failed: {error}") from None


def _run_reader(reader: Callable[..., T], args: tuple[object, ...], may_import_torch: bool) -> T:
    if not may_import_torch:
        block_torch_import()
    return reader(*args)
