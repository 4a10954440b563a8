"""Fills a sequence's pages from the store's tiers, for as long as that is faster than computing them."""

import threading
import time
from bisect import bisect_left
from concurrent.futures import Future
from functools import partial
from itertools import islice, takewhile

from endstop.engines.native.kv.copier import Fence, PageBytes, PageCopier
from endstop.engines.native.kv.workers import Workers
from endstop.engines.native.kv.writer import HostPages
from endstop.engines.page_folder import PageFolder

GRACE_S = 0.25  # by which reading may lag behind computing before it is given up

_NUM_THREADS = 4
_HANDOVER_PATIENCE = 8  # pages from the prefill pool may take so much longer, since computing them stalls other streams
_LEAST_PAGES_TO_JUDGE = 8
_DISTRUST_S = 10.0  # for which a disk that was too slow is not read
_FIRST_GUESS_S = 0.002  # to compute a token, until that has been timed
_SMOOTHING = 0.2


class Load:
    """The pages that one sequence is waiting for. Threads take them in turn, up to the first that is missing."""

    def __init__(self, keys: list[bytes], pages: list[int], fence: Fence, is_handover: bool) -> None:
        self.keys, self.pages, self.fence, self.is_handover = keys, pages, fence, is_handover
        self.lock = threading.Lock()  # held while a page is copied into the pool
        self.indices = iter(range(len(keys)))
        self.end = len(keys)  # no page from here on will be written to
        self.num_loaded = 0  # from the first, with no gap
        self._loaded: set[int] = set()

    @property
    def is_over(self) -> bool:
        return self.num_loaded >= self.end

    def record(self, index: int) -> None:
        self._loaded.add(index)
        while self.num_loaded in self._loaded:
            self.num_loaded += 1


class PageReader:
    """It times the disk over each stretch with any load under way, against the time to compute the same pages."""

    def __init__(self, copier: PageCopier, host: HostPages, folder: PageFolder, page_size: int) -> None:
        self.progress = threading.Event()  # set when a load ends
        self._copier = copier
        self._host = host
        self._folder = folder
        self._page_size = page_size
        self._threads = Workers(_NUM_THREADS, "kv-read")
        self._lookups = Workers(1, "kv-look-up")
        self._token_s: float | None = None
        self._distrusted_until = 0.0
        self._lock = threading.Lock()
        self._loads: set[Load] = set()
        self._stretch_start, self._num_stretch_pages, self._num_stretch_reads = 0.0, 0, 0

    def record_prefill(self, num_tokens: int, seconds: float) -> None:
        latest = seconds / num_tokens
        self._token_s = latest if self._token_s is None else self._token_s + _SMOOTHING * (latest - self._token_s)

    def _distrust_disk(self) -> None:
        self._distrusted_until = time.monotonic() + _DISTRUST_S

    def look_up(self, keys: list[bytes]) -> Future[int]:
        """Gives how many of a sequence's next pages seem to be stored. Only reading them makes that sure."""
        num_on_host = bisect_left(keys, True, key=lambda key: self._host.get(key) is None)
        if num_on_host < len(keys) and self._trusts_disk:
            return self._lookups.submit(lambda: bisect_left(keys, True, num_on_host, key=self._is_off_disk))
        (known := Future[int]()).set_result(num_on_host)
        return known

    def start(self, keys: list[bytes], pages: list[int], is_handover: bool) -> Load:
        load = Load(keys, pages, self._copier.fence(), is_handover)
        with self._lock:
            if not self._loads:
                self._stretch_start, self._num_stretch_pages, self._num_stretch_reads = time.monotonic(), 0, 0
            self._loads.add(load)
        for _ in range(min(_NUM_THREADS, len(keys))):
            self._threads.submit(partial(self._read_pages, load, is_handover or self._trusts_disk))
        return load

    def stop_if_behind(self, load: Load) -> None:
        allowed_s = GRACE_S + self._computing_s()
        if time.monotonic() - self._stretch_start > allowed_s * (_HANDOVER_PATIENCE if load.is_handover else 1):
            self._distrust_disk()
            self.stop(load)

    def stop(self, load: Load) -> None:
        """Ends a load where it is. Once this returns, its pages are not written to."""
        with load.lock:
            load.end = load.num_loaded
        self._forget(load)

    def close(self) -> None:
        self._threads.close(GRACE_S)
        self._lookups.close(GRACE_S)

    @property
    def _trusts_disk(self) -> bool:
        return time.monotonic() >= self._distrusted_until

    def _is_off_disk(self, key: bytes) -> bool:
        return not self._folder.has(key)

    def _computing_s(self) -> float:
        """Returns the time that it would have taken to compute the pages that this stretch has brought."""
        return self._num_stretch_pages * self._page_size * (self._token_s or _FIRST_GUESS_S)

    def _read_pages(self, load: Load, may_read_disk: bool) -> None:
        buffer = self._copier.new_buffer()
        for index in load.indices:
            if index >= load.end:
                break
            page = self._host.get(load.keys[index])
            if page is None and may_read_disk:
                self._num_stretch_reads += 1
                # Once the load is over, those pages are being written again, and must not be deleted as damaged.
                later_keys = takewhile(lambda _: not load.is_over, islice(load.keys, index + 1, None))
                page = buffer if self._folder.read(load.keys[index], buffer, later_keys) else None
            self._deliver(load, index, page)
        if load.is_over:
            self._forget(load)

    def _deliver(self, load: Load, index: int, page: PageBytes | None) -> None:
        with load.lock:
            if page is None:
                load.end = min(load.end, index)
            elif index < load.end:
                self._copier.to_pool(load.pages[index], page, load.fence)
                load.record(index)
                self._num_stretch_pages += 1

    def _forget(self, load: Load) -> None:
        with self._lock:
            is_last = self._loads == {load}
            self._loads.discard(load)
            is_judged = is_last and min(self._num_stretch_pages, self._num_stretch_reads) >= _LEAST_PAGES_TO_JUDGE
            if is_judged and time.monotonic() - self._stretch_start > self._computing_s():
                self._distrust_disk()
        self.progress.set()
