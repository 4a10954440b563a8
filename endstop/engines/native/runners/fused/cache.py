"""Keeps a model's packed weights in a file, which later starts and other replicas map in place of packing them again.

A file is the packed bytes, and then a footer: a version line, and a CRC-32 of the key and the bytes.
"""

import contextlib
import hashlib
import logging
import mmap
import os
import re
import zlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from endstop.engines.file_lock import file_lock
from endstop.engines.native.kernels.packing import Bytes
from endstop.engines.native.kernels.simd import aligned_zeros

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_VERSION_LINE = f"endstop-weights {FORMAT_VERSION}\n".encode()
_FOOTER_BYTES = len(_VERSION_LINE) + 4
_OWN_NAME = re.compile(r"[0-9a-f]{64}(\.[0-9a-f]+\.partial)?")  # the folder may hold a user's files too
_WRITE_BYTES = 8 << 20  # the kernel can back large, aligned writes with huge pages


def in_memory(num_bytes: int, pieces: Iterable[Bytes]) -> Bytes:
    """Returns the pieces joined, in memory that belongs to this process."""
    packed, end = aligned_zeros((num_bytes,), np.uint8), 0
    for piece in pieces:
        packed[end : end + piece.size] = piece.ravel()
        end += piece.size
    return packed


@dataclass(frozen=True, slots=True)
class WeightCache:
    """A bounded folder of packed models. A missing, damaged or unwritable file costs only time and private memory."""

    folder: Path
    max_bytes: int

    def get(self, key: str, num_bytes: int, make_pieces: Callable[[], Iterable[Bytes]]) -> Bytes:
        """Returns the packed weights. `key` must hold everything that they depend on."""
        if num_bytes + _FOOTER_BYTES > self.max_bytes:
            return in_memory(num_bytes, make_pieces())
        path = self.folder / hashlib.sha256(_VERSION_LINE + key.encode()).hexdigest()
        with file_lock(f"weights-{path.name}"):  # replicas that start together pack once
            try:
                if (packed := _map(path, num_bytes)) is None:
                    self._make_room(num_bytes + _FOOTER_BYTES)
                    _write(path, make_pieces())
                    packed = _map(path, num_bytes)
            except OSError as error:
                logger.warning("Cannot keep the packed weights in %s: %s", self.folder, error)
                packed = None
        return in_memory(num_bytes, make_pieces()) if packed is None else packed

    def _make_room(self, num_bytes: int) -> None:
        """Deletes the files used longest ago. A replica that has mapped one keeps it until it ends."""
        self.folder.mkdir(parents=True, exist_ok=True)
        files = []
        for path in (path for path in self.folder.iterdir() if _OWN_NAME.fullmatch(path.name)):
            with contextlib.suppress(FileNotFoundError):
                files.append((path.stat().st_mtime_ns, path.stat().st_size, path))
        total = num_bytes + sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if total > self.max_bytes:
                path.unlink(missing_ok=True)
                total -= size


def _map(path: Path, num_bytes: int) -> Bytes | None:
    """Returns the file's weights, or None if it is missing or damaged. Checking them also reads them into memory."""
    if not path.exists():
        return None
    with path.open("rb") as file:
        if os.fstat(file.fileno()).st_size == num_bytes + _FOOTER_BYTES:
            mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
            with contextlib.suppress(AttributeError, OSError):  # only Linux has it, and not every build
                mapped.madvise(mmap.MADV_HUGEPAGE)
            packed = np.frombuffer(mapped, np.uint8, num_bytes)
            if mapped[num_bytes:] == _footer(zlib.crc32(packed.data, zlib.crc32(path.name.encode()))):
                with contextlib.suppress(OSError):
                    os.utime(path)  # eviction goes by last use
                return packed
    logger.warning("The packed weights in %s are damaged, and will be packed again.", path)
    path.unlink(missing_ok=True)
    return None


def _write(path: Path, pieces: Iterable[Bytes]) -> None:
    partial, checksum = path.with_suffix(f".{os.urandom(8).hex()}.partial"), zlib.crc32(path.name.encode())
    try:
        partial.touch(0o600)  # the checkpoint may be private
        with partial.open("wb", buffering=_WRITE_BYTES) as file:
            for piece in pieces:
                checksum = zlib.crc32(piece.data, checksum)
                file.write(piece.data)
            file.write(_footer(checksum))
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _footer(checksum: int) -> bytes:
    return _VERSION_LINE + checksum.to_bytes(4, "little")
