"""Copies one page of the KV pool to or from a buffer on the host, from any thread and while a step runs."""

import contextlib
from collections.abc import Iterator
from itertools import groupby
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from endstop.engines.native.kv.allocator import PageAllocator

PageBytes = NDArray[np.uint8]
Fence = torch.cuda.Event | None


class PageCopier:
    """In a buffer, a page's bytes are in the pool's own order: by layer, keys before values, and then by head."""

    def __init__(self, pool: PageAllocator) -> None:
        self.page_bytes = pool.layout.bytes_per_token * pool.page_size
        self._stream = torch.cuda.Stream(pool.device) if pool.device.type == "cuda" else None
        # Each is [heads, pages, bytes], for a run of layers with heads of one size. Most models have a single run.
        self._runs: list[Any] = []
        parts = [(layer.num_kv_heads, dim) for layer in pool.layout.layers for dim in (layer.key_dim, layer.value_dim)]
        rest = pool.storage.view(torch.uint8)
        for dim, run in groupby(parts, key=lambda part: part[1]):
            shape = sum(heads for heads, _ in run), pool.num_pages, pool.page_size * dim * pool.layout.dtype.itemsize
            size = shape[0] * shape[1] * shape[2]
            view, rest = rest[:size].view(shape), rest[size:]
            self._runs.append(view if self._stream else view.numpy())  # torch would wake its own threads to copy

    def new_buffer(self) -> PageBytes:
        return np.empty(self.page_bytes, np.uint8)

    def fence(self) -> Fence:
        """Marks the work that the engine has queued on the device so far. A copy that is given it comes after that."""
        return torch.cuda.current_stream(self._stream.device).record_event() if self._stream else None

    def to_host(self, page: int, buffer: PageBytes, fence: Fence) -> None:
        with self._after(fence):
            for in_pool, on_host in self._pairs(page, buffer):
                on_host[...] = in_pool

    def to_pool(self, page: int, buffer: PageBytes, fence: Fence) -> None:
        with self._after(fence):
            for in_pool, on_host in self._pairs(page, buffer):
                in_pool[...] = on_host

    def _pairs(self, page: int, buffer: PageBytes) -> Iterator[tuple[Any, Any]]:
        rest: Any = torch.from_numpy(buffer) if self._stream else buffer
        for run in self._runs:
            num_heads, _, num_bytes = run.shape
            yield run[:, page], rest[: num_heads * num_bytes].reshape(num_heads, num_bytes)
            rest = rest[num_heads * num_bytes :]

    @contextlib.contextmanager
    def _after(self, fence: Fence) -> Iterator[None]:
        """On a GPU, runs the block on a stream of its own, and waits for it."""
        if self._stream is None or fence is None:
            yield
            return
        self._stream.wait_event(fence)
        with torch.cuda.stream(self._stream):
            yield
        self._stream.synchronize()
