"""The registry's entries on disk. Each file is a version line, a SHA-256 of the key and the data, and the data."""

import contextlib
import hashlib
import logging
import os
import threading
import uuid
from pathlib import Path

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
_HEADER = f"endstop-registry {FORMAT_VERSION}\n".encode()
_DIGEST_SIZE = hashlib.sha256().digest_size


class DiskCache:
    """A bounded folder of entries, which processes may share. A missing, damaged or unwritable one costs a rebuild."""

    def __init__(self, folder: Path, max_bytes: int) -> None:
        self._folder = folder
        self._max_bytes = max_bytes
        self._lock = threading.Lock()
        self._num_bytes: int | None = None  # as of the last scan, plus what this process has written since

    def read(self, key: str) -> bytes | None:
        path = self._folder / key
        try:
            content = path.read_bytes()
        except OSError:
            return None
        data = content[len(_HEADER) + _DIGEST_SIZE :]
        if not content.startswith(_HEADER + _checksum(key, data)):
            logger.warning("The cache entry %s is damaged, and will be rebuilt.", path)
            return None
        with contextlib.suppress(OSError):
            os.utime(path)  # eviction goes by last use
        return data

    def write(self, key: str, data: bytes) -> None:
        content = _HEADER + _checksum(key, data) + data
        partial = self._folder / f"{uuid.uuid4().hex}.partial"
        try:
            self._folder.mkdir(parents=True, exist_ok=True)
            partial.touch(0o600)  # an entry holds a client's schema
            partial.write_bytes(content)
            partial.replace(self._folder / key)
            with self._lock:
                if self._num_bytes is None or self._num_bytes + len(content) > self._max_bytes:
                    self._num_bytes = self._trim()
                else:
                    self._num_bytes += len(content)
        except OSError as error:
            logger.warning("Cannot write to the cache in %s: %s", self._folder, error)
            with contextlib.suppress(OSError):
                partial.unlink()

    def _trim(self) -> int:
        """Deletes the files used longest ago, until a tenth of the room is free. Returns the bytes left."""
        files = []
        for path in self._folder.iterdir():
            with contextlib.suppress(FileNotFoundError):
                status = path.stat()
                files.append((status.st_mtime_ns, status.st_size, path))
        total = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if total <= 0.9 * self._max_bytes:
                break
            path.unlink(missing_ok=True)
            total -= size
        return total


def _checksum(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()
