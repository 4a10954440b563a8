"""What the engine asks of a runner."""

from typing import Protocol

from endstop.engines.native.batch import Batch, Floats
from endstop.engines.native.kv.allocator import KVLayout, PageAllocator


class Runner(Protocol):
    path: str
    kv_layout: KVLayout

    def run(self, batch: Batch, pool: PageAllocator) -> Floats:
        """Writes the batch's keys and values to the pool, and gives logits as [logit rows, vocabulary]."""

    def close(self) -> None: ...
