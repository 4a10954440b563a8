"""The interface through which the scheduler gets pages."""

from abc import ABC, abstractmethod

import torch

from endstop.engines.interface import KVStats
from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.sequence import Sequence


class KVCache(ABC):
    """Lends an allocator's pages to sequences. Implementations differ in what they keep and share."""

    def __init__(self, allocator: PageAllocator) -> None:
        self._allocator = allocator

    @property
    def device(self) -> torch.device:
        return self._allocator.device

    @property
    def page_size(self) -> int:
        return self._allocator.page_size

    @property
    def num_available_pages(self) -> int:
        return self._allocator.num_free_pages + self.num_cached_pages

    def stats(self) -> KVStats:
        total, free, cached = self._allocator.num_pages, self._allocator.num_free_pages, self.num_cached_pages
        return KVStats(total=total, free=free, cached=cached, used=total - free - cached)

    def num_missing_pages(self, sequence: Sequence, num_tokens: int) -> int:
        """Returns how many more pages the sequence needs in order to hold `num_tokens` in all."""
        return max(0, -(-num_tokens // self.page_size) - len(sequence.pages))

    def grow(self, sequence: Sequence, num_tokens: int) -> bool:
        """Gives the sequence pages for `num_tokens` in all, or changes nothing and returns False."""
        num_missing = self.num_missing_pages(sequence, num_tokens)
        if num_missing > self.num_available_pages:
            return False
        self._evict(max(0, num_missing - self._allocator.num_free_pages))
        sequence.pages += self._allocator.allocate(num_missing)
        return True

    def shrink(self, sequence: Sequence, num_tokens: int) -> None:
        """Takes back the sequence's pages past `num_tokens`, which must be at least its `num_computed_tokens`."""
        num_kept = -(-num_tokens // self.page_size)
        self._allocator.free(reversed(sequence.pages[num_kept:]))
        del sequence.pages[num_kept:]

    def release(self, sequence: Sequence) -> None:
        """Takes back all of the sequence's pages."""
        num_shared = self._unshare(sequence)
        self._allocator.free(reversed(sequence.pages[num_shared:]))
        sequence.pages = []
        sequence.num_computed_tokens = 0

    def start(self, sequence: Sequence) -> None:  # noqa: B027
        """Records that a sequence that was just attached joins the batch. A store may begin to load its next pages."""

    def is_loading(self, sequence: Sequence) -> bool:
        """Returns whether the sequence must sit this step out. Once it need not, what was loaded counts as computed."""
        return False

    @property
    @abstractmethod
    def num_cached_pages(self) -> int:
        """The number of pages that no sequence holds, but that are kept in case their tokens come again."""

    @abstractmethod
    def attach(self, sequence: Sequence) -> None:
        """Gives a sequence that has no pages those of its longest cached prefix, whose tokens count as computed."""

    @abstractmethod
    def commit(self, sequence: Sequence) -> None:
        """Records that more of the sequence's tokens are computed, so that its full pages can be shared."""

    @abstractmethod
    def will_provide(self, leader: Sequence, follower: Sequence) -> bool:
        """Returns whether `leader` is going to compute and share the very page that `follower` needs next."""

    @abstractmethod
    def _unshare(self, sequence: Sequence) -> int:
        """Ends the sequence's hold on shared pages, and returns how many of its first pages those were."""

    @abstractmethod
    def _evict(self, count: int) -> None:
        """Returns `count` cached pages to the allocator."""
