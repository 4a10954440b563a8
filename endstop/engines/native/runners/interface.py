"""What the engine asks of a runner."""

from typing import Protocol, runtime_checkable

from torch import Tensor

from endstop.engines.native.adapters import Factors, LoadedAdapter
from endstop.engines.native.batch import Batch, Floats
from endstop.engines.native.kv.allocator import KVLayout, PageAllocator
from endstop.engines.native.lazy_logits import LazyLogits
from endstop.engines.native.runners.cuda.tables import StepTables


class Runner(Protocol):
    """Runs a model's forward pass over a packed batch."""

    path: str  # "general" or "fused", for logs and stats
    kv_layout: KVLayout

    def run(self, batch: Batch, pool: PageAllocator) -> Floats:
        """Writes the batch's keys and values to the KV pool, and returns logits as [logit rows, vocabulary]."""

    def close(self) -> None: ...


class AdaptableRunner(Runner, Protocol):
    """A runner whose batches may have LoRA adapters."""

    def load_adapter(self, factors: Factors) -> LoadedAdapter:
        """Another thread may call it during a step."""


@runtime_checkable
class LazyRunner(Runner, Protocol):
    """A runner that can put off the LM head."""

    def run_lazily(self, batch: Batch, pool: PageAllocator) -> LazyLogits: ...


class DeviceRunner(Runner, Protocol):
    """A runner that can leave its logits where they were computed."""

    takes_kernel: bool  # whether its attention is the Triton kernel

    def run_on_device(self, batch: Batch, pool: PageAllocator) -> Tensor:
        """Does as `run`, but returns the logits on the pool's device, in the model's dtype."""

    def run_tables(self, tables: StepTables, pool: PageAllocator) -> Tensor:
        """Does as `run_on_device` for a batch that is on the device already, with no images or adapters."""
