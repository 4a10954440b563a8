"""The prefix cache of a model that has a `kv_store`."""

import asyncio
import hashlib
from array import array
from dataclasses import dataclass

from endstop.engines.native.kv import reader
from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.kv.copier import PageCopier
from endstop.engines.native.kv.radix import Node, RadixCache
from endstop.engines.native.kv.reader import Load, PageReader
from endstop.engines.native.kv.writer import HostPages, PageToSave, PageWriter
from endstop.engines.native.sequence import Sequence
from endstop.engines.page_folder import PageFolder, current_epoch, use_time

_WAIT_S = 0.005  # for a load, when there is nothing to compute. New requests are noticed in between.


@dataclass(frozen=True, slots=True)
class Tiers:
    """Where pages go beyond the pool."""

    folder: PageFolder
    host_bytes: int
    namespace: str  # names all that a page depends on, other than its sequence


class TieredCache(RadixCache):
    """A radix cache that writes each full page through to the store, and reads from there what it lacks itself.

    A page is written as soon as it is computed, and not when it is evicted, so that it outlives a replica that dies.
    While a sequence's pages are being read, it has its place in the batch but sits the steps out.
    """

    def __init__(self, allocator: PageAllocator, tiers: Tiers) -> None:
        super().__init__(allocator)
        self._tiers = tiers
        copier = PageCopier(allocator)
        host = HostPages(tiers.host_bytes // copier.page_bytes)
        self._reader = PageReader(copier, host, tiers.folder, self.page_size)
        self._writer = PageWriter(PageCopier(allocator), host, tiers.folder)  # on a GPU, with a stream of its own
        self._loads: dict[Sequence, Load] = {}
        self._epochs: dict[Sequence, int] = {}  # in which each running sequence started

    async def count_known_tokens(self, sequence: Sequence) -> int:
        """Returns how many of a new sequence's tokens are probably in the pool or the store. Any thread may ask."""
        keys = self._keys(sequence, sequence.num_skippable_tokens // self.page_size)
        num_pages = len(self._match(sequence))
        try:
            async with asyncio.timeout(reader.GRACE_S):
                num_pages += await asyncio.wrap_future(self._reader.look_up(keys[num_pages:]))
        except TimeoutError:  # if the disk has hung, a load will show it
            num_pages = len(keys)
        return num_pages * self.page_size

    async def flush(self, sequence: Sequence) -> bool:
        """Waits for the pages of a sequence that has been computed, and returns whether the folder has them all."""
        keys = self._keys(sequence, len(sequence.token_ids) // self.page_size)
        return await asyncio.wrap_future(self._writer.flush(keys))

    def start(self, sequence: Sequence) -> None:
        self._epochs[sequence] = current_epoch()
        self._save(sequence, 0)
        first = len(sequence.pages)
        end = min(sequence.num_stored_tokens, sequence.num_skippable_tokens) // self.page_size
        if first < end and self.grow(sequence, end * self.page_size):
            keys, is_handover = self._keys(sequence, end)[first:], sequence.request.handover is not None
            self._loads[sequence] = self._reader.start(keys, sequence.pages[first:], is_handover)

    def is_loading(self, sequence: Sequence) -> bool:
        if (load := self._loads.get(sequence)) is None:
            return False
        if not load.is_over:
            self._reader.stop_if_behind(load)
        if not load.is_over:
            return True
        del self._loads[sequence]
        sequence.num_computed_tokens += load.num_loaded * self.page_size
        self.commit(sequence)
        return False

    def wait_for_load(self) -> None:
        self._reader.progress.wait(_WAIT_S)
        self._reader.progress.clear()

    def record_prefill(self, num_tokens: int, seconds: float) -> None:
        self._reader.record_prefill(num_tokens, seconds)

    def commit(self, sequence: Sequence) -> None:
        num_shared = len(self._paths[sequence])
        super().commit(sequence)
        self._save(sequence, num_shared)

    def release(self, sequence: Sequence) -> None:
        if load := self._loads.pop(sequence, None):
            self._reader.stop(load)
        if self._epochs.pop(sequence, None):  # if it was preempted, the store will have what it has computed
            sequence.num_stored_tokens = max(sequence.num_stored_tokens, sequence.num_computed_tokens)
        super().release(sequence)

    def store_counts(self) -> dict[str, int]:
        return dict(self._tiers.folder.counts)

    def close(self) -> None:
        self._reader.close()
        self._writer.close()

    def _save(self, sequence: Sequence, first: int) -> None:
        """Saves the sequence's shared pages from `first` on, but for those that were saved only a moment ago."""
        path, epoch = self._paths[sequence], self._epochs[sequence]
        due: list[tuple[int, Node]] = [
            (index, node) for index, node in enumerate(path[first:], first) if node.epoch < epoch
        ]
        if due:
            keys = self._keys(sequence, len(path))
            for _, node in due:
                node.epoch = epoch
            self._writer.save([PageToSave(keys[index], node, use_time(epoch, index)) for index, node in due])

    def _keys(self, sequence: Sequence, num_pages: int) -> list[bytes]:
        """Returns the keys of a sequence's first pages. Each covers its page's tokens, and the key before it."""
        keys, request = sequence.page_keys, sequence.request
        while len(keys) < num_pages:
            if keys:
                before = keys[-1]
            else:
                scope = self._tiers.namespace, request.cache_salt, request.adapter and request.adapter.digest
                before = hashlib.sha256(ascii(scope).encode()).digest()
            start = len(keys) * self.page_size
            token_ids = array("q", sequence.token_ids[start : start + self.page_size])
            keys.append(hashlib.sha256(before + token_ids.tobytes()).digest())
        return keys[:num_pages]
