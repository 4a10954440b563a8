"""The folder of a `kv_store`: one file for each KV page, named by its key. Any number of replicas may share it.

A file is a version line, an XXH3-128 of the key and the page, the page, and zeros up to a whole disk block.
Beside the files, `usage` holds an upper bound on their total size. A writer raises it under a lock before it writes,
which is how `max_bytes` holds for all.
"""

import contextlib
import errno
import fcntl
import logging
import mmap
import os
import re
import threading
import time
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import xxhash

logger = logging.getLogger(__name__)

Page = Any  # any contiguous buffer of bytes

FORMAT_VERSION = 1
OUTCOMES = ("read", "written", "damaged", "failed")

_VERSION_LINE = f"endstop-kv {FORMAT_VERSION}\n".encode()
_HEADER_BYTES = len(_VERSION_LINE) + 16
_BLOCK_BYTES = 4096
_OWN_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]+\.partial)?")
_KEPT_SHARE = 0.9  # of `max_bytes`, after making room. Finding the oldest files takes a pass over all of them.
_EPOCH_NS = 10 * 10**9
_PERIOD_S = 60


def current_epoch() -> int:
    """Returns the time in nanoseconds, but in steps of some seconds. Within one step, a page is marked as used once."""
    return time.time_ns() // _EPOCH_NS * _EPOCH_NS


def use_time(epoch: int, page_index: int) -> int:
    """Returns a page's time of last use. Later pages seem older, as they are no use without the earlier ones."""
    return epoch - 1000 * page_index


class PageFolder:
    """Keys are 32 bytes. No method raises: a fault of the disk is logged, and the page is then simply not there."""

    def __init__(self, parent: Path, max_bytes: int) -> None:
        self.root = parent / "endstop-kv"
        self.counts = Counter(dict.fromkeys(OUTCOMES, 0))
        self._max_bytes = max_bytes
        self._has_counted = False  # `usage` may be too low after a power cut, so each writer counts once for itself
        self._next_times: dict[str, float] = {}
        self._local = threading.local()

    def path(self, key: bytes) -> Path:
        return self.root.joinpath(key[:1].hex(), key.hex())

    def has(self, key: bytes) -> bool:
        return os.access(self.path(key), os.R_OK)

    def touch(self, key: bytes, used_ns: int) -> bool:
        """Marks a page as used, and returns whether it is there."""
        try:
            os.utime(self.path(key), ns=(used_ns, used_ns))
        except OSError:
            return False
        return True

    def read(self, key: bytes, page: Page, later_keys: Iterable[bytes] = ()) -> bool:
        """Fills `page`, and returns whether it is sound.

        If the file is not, it is deleted, so that it is written again. So are those of the sequence's `later_keys`,
        which nobody could reach to check.
        """
        header, rest = bytearray(_HEADER_BYTES), bytearray(_BLOCK_BYTES)
        with self._surviving("read"), contextlib.suppress(FileNotFoundError):
            with self.path(key).open("rb", buffering=0) as file:
                num_bytes = os.readv(file.fileno(), [header, page, rest])
                if num_bytes == _file_bytes(page) and header == _header(key, page):
                    self.counts["read"] += 1
                    return True
                self.counts["damaged"] += 1
                # Another reader may have deleted it meanwhile, and the page may even have been written again.
                if os.path.samestat(os.fstat(file.fileno()), self.path(key).stat()):
                    for each in chain([key], later_keys):
                        self.path(each).unlink(missing_ok=True)
            if self._is_due("damage"):
                logger.warning("The page %s is damaged, and will be computed again.", self.path(key))
        return False

    def write(self, key: bytes, page: Page, used_ns: int) -> bool:
        """Returns whether the page is now in the folder."""
        path, num_bytes = self.path(key), _file_bytes(page)
        partial = path.with_suffix(f".{os.urandom(8).hex()}.partial")
        with self._surviving("write to"):
            if num_bytes > self._max_bytes:
                raise OSError(f"one page takes {num_bytes} bytes, which is more than max_bytes")
            try:
                self._reserve(partial, num_bytes)
                self._fill(partial, _header(key, page), page)
                os.utime(partial, ns=(used_ns, used_ns))
                partial.replace(path)
            except OSError as error:
                partial.unlink(missing_ok=True)
                if error.errno in (errno.ENOSPC, errno.EDQUOT) and self._is_due("making room"):
                    self._evict(int(_KEPT_SHARE * self._evict(self._max_bytes)))  # or it would keep old pages for ever
                raise
            self.counts["written"] += 1
            return True
        return False

    def trim(self) -> None:
        """Applies `max_bytes` now, and not at the next write."""
        with self._surviving("write to"):
            self._evict(self._max_bytes)

    def _reserve(self, partial: Path, num_bytes: int) -> None:
        """Makes room, and creates the file at its full size, so that whoever counts the folder next counts it too."""
        if not partial.parent.is_dir():
            self.root.mkdir(0o700, parents=True, exist_ok=True)
            partial.parent.mkdir(0o700, exist_ok=True)
        with open(self.root / "usage", "r+b", buffering=0, opener=_open_private) as usage:
            fcntl.flock(usage, fcntl.LOCK_EX)
            text = usage.read()
            total = int(text) if text.isdigit() and self._has_counted else self._evict(self._max_bytes)
            self._has_counted = True
            if total + num_bytes > self._max_bytes:
                total = self._evict(min(int(_KEPT_SHARE * self._max_bytes), self._max_bytes - num_bytes))
            os.pwrite(usage.fileno(), b"%020d" % (total + num_bytes), 0)
            with open(partial, "wb", buffering=0, opener=_open_private) as file:
                file.truncate(num_bytes)

    def _fill(self, path: Path, header: bytes, page: Page) -> None:
        """Writes past the system's cache. Most pages are never read, and caching one costs several times the CPU."""
        if len(getattr(self._local, "blocks", b"")) != _file_bytes(page):
            self._local.blocks = mmap.mmap(-1, _file_bytes(page))  # aligned, as such a write must be
        blocks = self._local.blocks
        blocks[:_HEADER_BYTES], blocks[_HEADER_BYTES : _HEADER_BYTES + len(page)] = header, page
        with path.open("r+b", buffering=0) as file:
            with contextlib.suppress(AttributeError, OSError):  # only some systems and filesystems have it
                fcntl.fcntl(file, fcntl.F_SETFL, os.O_DIRECT)
            if file.write(blocks) < len(blocks):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    def _evict(self, max_bytes: int) -> int:
        """Deletes the files used longest ago until the rest fit, and returns their size."""
        files = sorted(self._files())
        total = sum(size for _, size, _ in files)
        for _, size, path in files:
            if total <= max_bytes:
                break
            Path(path).unlink(missing_ok=True)
            total -= size
        return total

    def _files(self) -> Iterator[tuple[int, int, str]]:
        """Yields each file's last use, size and path. Other writers may rename theirs meanwhile."""
        for folder in self.root.glob("[0-9a-f][0-9a-f]/"):
            names = filter(_OWN_NAME.fullmatch, os.listdir(folder))  # noqa: PTH208
            for name in names:
                for path in (f"{folder}/{name}", f"{folder}/{name[:64]}"):  # a partial file, or what it has become
                    with contextlib.suppress(FileNotFoundError):
                        status = os.stat(path)  # noqa: PTH116
                        yield status.st_mtime_ns, status.st_size, path
                        break

    @contextlib.contextmanager
    def _surviving(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.counts["failed"] += 1
            if self._is_due(action):
                cause = error.strerror or error
                logger.warning("Cannot %s the KV store in %s: %s. That costs only speed.", action, self.root, cause)

    def _is_due(self, event: str) -> bool:
        """Returns True at most once in a period, for each kind of event."""
        if is_due := time.monotonic() >= self._next_times.get(event, 0):
            self._next_times[event] = time.monotonic() + _PERIOD_S
        return is_due


def _file_bytes(page: Page) -> int:
    return -(-(_HEADER_BYTES + len(page)) // _BLOCK_BYTES) * _BLOCK_BYTES


def _header(key: bytes, page: Page) -> bytes:
    checksum = xxhash.xxh3_128(key)
    checksum.update(page)
    return _VERSION_LINE + checksum.digest()


def _open_private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_CREAT, 0o600)
