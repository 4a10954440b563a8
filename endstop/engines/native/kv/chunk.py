"""The cache for `prefix_cache: false`."""

from endstop.engines.native.kv.cache import KVCache
from endstop.engines.native.sequence import Sequence


class ChunkCache(KVCache):
    """Keeps a sequence's pages from one step to the next. No page outlives its sequence or serves a second one."""

    @property
    def num_cached_pages(self) -> int:
        return 0

    def attach(self, sequence: Sequence) -> None:
        pass

    def commit(self, sequence: Sequence) -> None:
        pass

    def will_provide(self, leader: Sequence, follower: Sequence) -> bool:
        return False

    def _unshare(self, sequence: Sequence) -> int:
        return 0

    def _evict(self, count: int) -> None:
        pass
