"""Copies computed pages to the store's tiers, behind the engine's back."""

import threading
from concurrent.futures import Future
from functools import partial
from typing import NamedTuple

from cachetools import LRUCache

from endstop.engines.native.kv.copier import Fence, PageBytes, PageCopier
from endstop.engines.native.kv.radix import Node
from endstop.engines.native.kv.workers import Workers
from endstop.engines.page_folder import PageFolder

_MAX_WAITING_JOBS = 4096  # past this, a disk that has hung is given no more
_CLOSE_TIMEOUT_S = 10.0


class HostPages:
    """The tier in host memory: the pages that were used last."""

    def __init__(self, num_pages: int) -> None:
        self.has_room = num_pages > 0
        self._pages: LRUCache[bytes, PageBytes] = LRUCache(num_pages)
        self._lock = threading.Lock()

    def get(self, key: bytes) -> PageBytes | None:
        with self._lock:
            return self._pages.get(key)

    def put(self, key: bytes, page: PageBytes) -> None:
        with self._lock:
            self._pages[key] = page


class PageToSave(NamedTuple):
    key: bytes
    node: Node
    used_ns: int


class PageWriter:
    """No page is held back for the writer. It copies the page, and then checks that the page was not evicted meanwhile.

    So a slow disk loses pages, and never takes room in the pool. Each tier has a thread, so it holds up no other.
    """

    def __init__(self, copier: PageCopier, host: HostPages, folder: PageFolder) -> None:
        self._copier = copier
        self._host = host
        self._folder = folder
        self._buffer = copier.new_buffer()
        self._host_thread = Workers(1 if host.has_room else 0, "kv-host")
        self._disk_thread = Workers(1, "kv-write")
        self._disk_thread.submit(folder.trim)

    def save(self, pages: list[PageToSave]) -> None:
        """Has the pages written, or marked as used if they are stored already. Call it on the engine's thread."""
        fence = self._copier.fence()
        if self._host.has_room:
            self._host_thread.submit(partial(self._save_to_host, pages, fence))
        if self._disk_thread.num_waiting < _MAX_WAITING_JOBS:
            self._disk_thread.submit(partial(self._save_to_disk, pages, fence))

    def flush(self, keys: list[bytes]) -> Future[bool]:
        """Gives, once all that was saved so far has been written, whether the folder has these pages."""
        return self._disk_thread.submit(lambda: all(map(self._folder.has, keys)))

    def close(self) -> None:
        self._host_thread.close(_CLOSE_TIMEOUT_S)
        self._disk_thread.close(_CLOSE_TIMEOUT_S)

    def _save_to_host(self, pages: list[PageToSave], fence: Fence) -> None:
        for key, node, _ in reversed(pages):  # so that the far end is the first to go
            if self._host.get(key) is None and self._copy(node, buffer := self._copier.new_buffer(), fence):
                self._host.put(key, buffer)

    def _save_to_disk(self, pages: list[PageToSave], fence: Fence) -> None:
        for key, node, used_ns in pages:
            if self._folder.touch(key, used_ns):
                continue
            page = self._host.get(key)
            if page is None and self._copy(node, self._buffer, fence):
                page = self._buffer
            if page is None or not self._folder.write(key, page, used_ns):
                node.epoch = 0  # it is tried again when it is next used

    def _copy(self, node: Node, buffer: PageBytes, fence: Fence) -> bool:
        if not node.is_evicted:
            self._copier.to_host(node.page, buffer, fence)
        return not node.is_evicted
