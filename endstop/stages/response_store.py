"""Keeps the responses that later requests may name. There is one store for the cluster, beside the registry."""

import asyncio
import logging
import sqlite3
import threading
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

from endstop.config.server import ServerConfig
from endstop.models.checkpoint import local_path
from endstop.protocol.errors import RequestError

T = TypeVar("T")

logger = logging.getLogger(__name__)

FORMAT_VERSION = 1
FILE_NAME = "responses.sqlite3"

_EXPIRY_INTERVAL_S = 600
_TABLES = f"""
PRAGMA auto_vacuum = FULL;
BEGIN IMMEDIATE;
CREATE TABLE IF NOT EXISTS responses (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, owner TEXT NOT NULL, created REAL NOT NULL, json TEXT NOT NULL
);
CREATE TABLE IF NOT EXISTS items (
    response INTEGER NOT NULL REFERENCES responses ON DELETE CASCADE,
    id TEXT NOT NULL, is_output INTEGER NOT NULL, json TEXT NOT NULL
);
CREATE INDEX IF NOT EXISTS responses_by_age ON responses (created);
CREATE INDEX IF NOT EXISTS items_by_response ON items (response);
CREATE INDEX IF NOT EXISTS items_by_id ON items (id);
PRAGMA user_version = {FORMAT_VERSION};
COMMIT;
"""


class StoredItem(NamedTuple):
    id: str
    is_output: bool
    json: str


class StoredResponse(NamedTuple):
    """A response with its whole conversation, so that it does not depend on the responses before it."""

    id: str
    json: str
    items: Sequence[StoredItem]


class ResponseStore:
    """Has a tier in memory and one on disk. Each `owner`, a tenant or a key's digest, sees only its own responses."""

    def __init__(self, config: ServerConfig) -> None:
        limits = config.responses
        self._memory = _Tier(None, limits.memory_bytes, limits.memory_ttl_s)
        self._disk = _Tier(local_path(config.cache_dir) / FILE_NAME, limits.disk_bytes, limits.disk_ttl_s)
        self._is_closed = threading.Event()
        threading.Thread(target=self._keep_expiring, name="expire-responses", daemon=True).start()

    async def save(self, owner: str, response: StoredResponse, is_durable: bool) -> None:
        tier = self._disk if is_durable else self._memory
        await asyncio.to_thread(tier.run, lambda database: tier.save(database, owner, response), creates=True)

    async def get(self, owner: str, response_id: str) -> StoredResponse | None:
        def read(database: sqlite3.Connection) -> StoredResponse | None:
            query = "SELECT number, json FROM responses WHERE id = ? AND owner = ?"
            if (row := database.execute(query, (response_id, owner)).fetchone()) is None:
                return None
            items = database.execute("SELECT id, is_output, json FROM items WHERE response = ? ORDER BY rowid", row[:1])
            return StoredResponse(response_id, row[1], [StoredItem(*item) for item in items])

        return await self._first(read)

    async def items(self, owner: str, item_ids: Sequence[str], max_bytes: int) -> dict[str, str]:
        """Returns the JSON of those items that exist. It stops looking once they come to more than `max_bytes`."""
        query = (
            "SELECT items.json FROM items JOIN responses ON response = number WHERE items.id = ? AND owner = ? "
            "ORDER BY items.rowid DESC LIMIT 1"
        )
        found: dict[str, str] = {}

        def read(database: sqlite3.Connection) -> bool:
            size = sum(map(len, found.values()))
            for item_id in item_ids:
                if item_id not in found and (row := database.execute(query, (item_id, owner)).fetchone()):
                    found[item_id], size = row[0], size + len(row[0])
                if size > max_bytes:
                    return True
            return found.keys() >= set(item_ids)

        await self._first(read)
        return found

    async def delete(self, owner: str, response_id: str) -> bool:
        """Returns whether there was such a response."""
        query = "DELETE FROM responses WHERE id = ? AND owner = ?"
        return bool(await self._first(lambda database: database.execute(query, (response_id, owner)).rowcount))

    def close(self) -> None:
        self._is_closed.set()
        self._memory.close()
        self._disk.close()

    def _keep_expiring(self) -> None:
        """Deletes what has expired, until closed. Every other method does too, but a server may get no requests."""
        while not self._is_closed.is_set():
            try:
                for tier in (self._memory, self._disk):
                    tier.run(lambda database: None)
            except RequestError as error:
                logger.warning("%s", error)
            self._is_closed.wait(_EXPIRY_INTERVAL_S)

    async def _first(self, work: Callable[[sqlite3.Connection], T]) -> T | None:
        return await asyncio.to_thread(lambda: self._memory.run(work) or self._disk.run(work))


class _Tier:
    """An SQLite database that forgets its oldest responses when it is full. It is made only when one is saved."""

    def __init__(self, path: Path | None, max_bytes: int, ttl_s: float) -> None:
        self._path, self._max_bytes, self._ttl_s = path, max_bytes, ttl_s
        self._database: sqlite3.Connection | None = None
        self._lock = threading.Lock()

    def run(self, work: Callable[[sqlite3.Connection], T], creates: bool = False) -> T | None:
        """Does the work in one transaction. Returns None if the tier is off or there is no database yet."""
        with self._lock:
            exists = self._database or (self._path and self._path.exists())
            if not self._max_bytes or not (exists or creates):
                return None
            try:
                self._database = self._database or self._open()
                with self._database as database:
                    database.execute("DELETE FROM responses WHERE created < ?", (time.time() - self._ttl_s,))
                    return work(database)
            except (sqlite3.Error, OSError) as error:
                message = f"The server cannot use its {FILE_NAME}: {getattr(error, 'strerror', error)}."
                raise RequestError(message, code="unavailable", status=503) from error

    def save(self, database: sqlite3.Connection, owner: str, response: StoredResponse) -> None:
        query = "INSERT INTO responses (id, owner, created, json) VALUES (?, ?, ?, ?)"
        number = database.execute(query, (response.id, owner, time.time(), response.json)).lastrowid
        database.executemany("INSERT INTO items VALUES (?, ?, ?, ?)", ((number, *item) for item in response.items))
        oldest = "DELETE FROM responses WHERE number = (SELECT min(number) FROM responses WHERE number != ?)"
        while self._size(database) > self._max_bytes:
            if not database.execute(oldest, (number,)).rowcount:  # the rollback brings the others back
                message = f"The response is too large for this server's store of {self._max_bytes} bytes."
                raise RequestError(f"{message} Set store to false.", "store", "response_too_large")

    def close(self) -> None:
        with self._lock:
            if self._database:
                self._database.close()
            self._database = None

    def _open(self) -> sqlite3.Connection:
        if self._path:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(0o600)
        database = sqlite3.connect(self._path or ":memory:", check_same_thread=False)
        try:
            (version,) = database.execute("PRAGMA user_version").fetchone()
            if version not in (0, FORMAT_VERSION):
                raise sqlite3.DatabaseError(f"it has format {version}, and this release reads {FORMAT_VERSION}")
            database.executescript("PRAGMA foreign_keys = ON; PRAGMA secure_delete = ON; PRAGMA temp_store = MEMORY;")
            if version == 0:
                database.executescript(_TABLES)
        except sqlite3.Error:
            database.close()
            raise
        return database

    @staticmethod
    def _size(database: sqlite3.Connection) -> int:
        names = ("page_count", "freelist_count", "page_size")
        num_pages, num_free, page_bytes = (database.execute(f"PRAGMA {name}").fetchone()[0] for name in names)
        return int((num_pages - num_free) * page_bytes)
