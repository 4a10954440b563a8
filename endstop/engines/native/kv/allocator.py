"""The KV pool's layout, and the allocator of its pages. A page is what vLLM calls a block."""

from collections.abc import Iterable
from dataclasses import dataclass

import torch


@dataclass(frozen=True, slots=True)
class LayerShape:
    num_kv_heads: int
    key_dim: int
    value_dim: int


@dataclass(frozen=True, slots=True)
class KVLayout:
    """The shapes and the dtype of the keys and values that a model stores for each token."""

    layers: tuple[LayerShape, ...]
    dtype: torch.dtype

    @property
    def max_dim(self) -> int:
        return max(max(layer.key_dim, layer.value_dim) for layer in self.layers)

    @property
    def values_per_token(self) -> int:
        return sum(layer.num_kv_heads * (layer.key_dim + layer.value_dim) for layer in self.layers)

    @property
    def bytes_per_token(self) -> int:
        return self.values_per_token * self.dtype.itemsize


class PageAllocator:
    """Owns the pool's memory and its device, and hands out each page to one holder at a time.

    Page `p` is the slots from `p * page_size` on. `storage` holds each layer's keys and then its values, both as
    [kv heads, slots, dim], so that one head's share of a page is contiguous.
    """

    def __init__(self, layout: KVLayout, num_pages: int, page_size: int, device: torch.device) -> None:
        self.layout = layout
        self.num_pages = num_pages
        self.page_size = page_size
        self.num_slots = num_pages * page_size
        self.storage = torch.empty(layout.values_per_token * self.num_slots, dtype=layout.dtype, device=device)

        shapes = [
            (layer.num_kv_heads, self.num_slots, dim)
            for layer in layout.layers
            for dim in (layer.key_dim, layer.value_dim)
        ]
        parts = self.storage.split([heads * slots * dim for heads, slots, dim in shapes])
        views = [part.view(shape) for part, shape in zip(parts, shapes, strict=True)]
        self.keys, self.values = views[0::2], views[1::2]

        self._held: set[int] = set()
        # Returned pages go out again before untouched ones, which the system has not yet had to back with memory.
        self._returned: list[int] = []

    @property
    def device(self) -> torch.device:
        return self.storage.device

    @property
    def num_free_pages(self) -> int:
        return self.num_pages - len(self._held)

    def allocate(self, count: int) -> list[int]:
        if count > self.num_free_pages:
            raise MemoryError(f"{count} pages were asked for, but {self.num_free_pages} are free")
        pages = []
        for _ in range(count):
            page = self._returned.pop() if self._returned else len(self._held)
            self._held.add(page)
            pages.append(page)
        return pages

    def free(self, pages: Iterable[int]) -> None:
        for page in pages:
            self._held.remove(page)
            self._returned.append(page)
