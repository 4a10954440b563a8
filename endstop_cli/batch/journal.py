"""Which of a batch's lines have their row. The output file is the only record, so a kill can lose nothing else.

A row's id is `batch_req_v1_`, a digest of its line, and which of the equal lines it is. So a later run knows each row
for its own, however the input was re-encoded, reordered or added to.
"""

import codecs
import contextlib
import fcntl
import hashlib
import os
import re
import sqlite3
import stat
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple

from pydantic_core import from_json, to_json

from endstop.protocol.errors import ConfigError
from endstop_cli.batch.lines import BadLineError, parse_line, read_lines

_ID_PREFIX = "batch_req_v1_"
_ROW_START = b'{"id":"' + _ID_PREFIX.encode()
_PEEK_BYTES = 64  # of a line, before the rest is read: an unrelated file may have no line ends
_SYNC_PERIOD_S = 1.0


class Line(NamedTuple):
    id: str
    number: int
    text: bytes
    first_number: int  # of the line that has the right to its custom_id


class BatchJournal:
    """Keeps the input in a temporary database on disk, so memory does not grow with the file."""

    def __init__(self, database: sqlite3.Connection, output: BinaryIO) -> None:
        self._database, self._output = database, output
        self._last_sync = time.monotonic()
        self.total = self.num_done = self.num_failed = 0

    def pending(self) -> Iterator[Line]:
        """Of lines with one custom_id, the first has it, unless another's row has taken it already."""
        query = """
            SELECT id, number, text, coalesce((
                SELECT number FROM lines WHERE custom_id = line.custom_id ORDER BY has_claim DESC, number LIMIT 1
            ), number) FROM lines AS line WHERE number > ? AND NOT is_done ORDER BY number LIMIT 1"""
        number = 0
        while row := self._database.execute(query, (number,)).fetchone():
            yield (line := Line(*row))
            number = line.number

    def models(self, limit: int) -> list[str]:
        """Those that the lines ask for most."""
        query = "SELECT model FROM lines WHERE model NOT NULL GROUP BY model ORDER BY count(*) DESC LIMIT ?"
        return [model for (model,) in self._database.execute(query, (limit,))]

    def record(self, line: Line, custom_id: Any, response: Any, error: Any) -> None:
        row = {"id": line.id, "custom_id": custom_id, "response": response, "error": error}
        self._output.write(to_json(row) + b"\n")
        self._output.flush()
        self.num_done, self.num_failed = self.num_done + 1, self.num_failed + (error is not None)
        if time.monotonic() - self._last_sync > _SYNC_PERIOD_S:
            os.fsync(self._output.fileno())
            self._last_sync = time.monotonic()

    def read_input(self, file: BinaryIO) -> None:
        self._database.executescript("""
            CREATE TABLE lines (
                number INTEGER PRIMARY KEY, id TEXT UNIQUE, digest TEXT, copy INTEGER, custom_id BLOB, model TEXT,
                is_done INTEGER DEFAULT 0, has_claim INTEGER DEFAULT 0, text BLOB);
            CREATE INDEX by_digest ON lines (digest, copy);
            CREATE INDEX by_custom_id ON lines (custom_id, has_claim DESC, number);""")
        for number, text in read_lines(file):
            digest, (custom_id, model) = hashlib.sha256(text).hexdigest()[:32], _names(text)
            (last,) = self._database.execute("SELECT max(copy) FROM lines WHERE digest = ?", (digest,)).fetchone()
            values = number, f"{_ID_PREFIX}{digest}_{(last or 0) + 1}", digest, (last or 0) + 1, custom_id, model, text
            self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, 0, 0, ?)", values)
            self.total += 1

    def read_output(self, path: Path) -> None:
        """Changes the file only to drop a torn last row, and only once all the others are known to be ours."""
        self._output.seek(0)
        end = 0
        for number, start in enumerate(iter(lambda: self._output.readline(_PEEK_BYTES), b""), 1):
            is_object = start.removeprefix(codecs.BOM_UTF8).lstrip().startswith(b"{")
            row = start + self._output.readline() if is_object and not start.endswith(b"\n") else start
            if self._mark_done(row.removeprefix(codecs.BOM_UTF8)) or (end and not row.strip()):
                end += len(row)
            elif row.endswith(b"\n") or not self._is_torn(row.rstrip(b"\0") if end else row):
                raise ConfigError(
                    f"{path} is not this input's output: its line {number} answers none of the input's lines. It is "
                    "unchanged. Choose another file, or if you have edited a request since, delete that line."
                )
        self._output.truncate(end)
        if end and os.pread(self._output.fileno(), 1, end - 1) != b"\n":
            self._output.write(b"\n")

    def _is_torn(self, text: bytes) -> bool:
        """Whether it is the beginning of a row for a line that has none. After a power cut, that may be only zeros."""
        if not (named := re.match(re.escape(_ROW_START) + rb"([0-9a-f_]+)", text)):
            return _ROW_START.startswith(text)
        query = "SELECT 1 FROM lines WHERE id GLOB ? AND NOT is_done"
        return bool(self._database.execute(query, (f"{_ID_PREFIX}{named[1].decode()}*",)).fetchone())

    def _mark_done(self, text: bytes) -> bool:
        try:
            row = from_json(text)
            query = "UPDATE lines SET is_done = 1, has_claim = ? WHERE id = ? AND NOT is_done"
            is_ours = bool(self._database.execute(query, (row["custom_id"] is not None, str(row["id"]))).rowcount)
            self.num_done, self.num_failed = self.num_done + is_ours, self.num_failed + (row["error"] is not None)
        except (KeyError, TypeError, ValueError):
            return False
        return is_ours


@contextlib.contextmanager
def open_journal(input_path: Path, output_path: Path) -> Iterator[BatchJournal]:
    with contextlib.ExitStack() as stack:
        try:
            file = stack.enter_context(input_path.open("rb", buffering=0))
            if output_path.exists() and not stat.S_ISREG(output_path.stat().st_mode):
                raise ConfigError(f"{output_path} is not a regular file, so a later run could not go on from it.")
            if output_path.exists() and output_path.samefile(input_path):
                raise ConfigError(f"{output_path} is the input. Choose another file for the output.")
            output = stack.enter_context(output_path.open("a+b"))
            fcntl.flock(output, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise ConfigError(f"Another batch is writing to {output_path}.") from None
        except OSError as error:
            raise ConfigError(f"Cannot open {error.filename}: {error.strerror}.") from None
        journal = BatchJournal(stack.enter_context(contextlib.closing(sqlite3.connect(""))), output)
        journal.read_input(file)
        journal.read_output(output_path)
        yield journal
        os.fsync(output.fileno())


def _names(text: bytes) -> tuple[bytes | None, str | None]:
    """A line's custom_id and its model."""
    try:
        fields = parse_line(text)
    except BadLineError:
        return None, None
    model = fields["body"].get("model") if isinstance(fields.get("body"), dict) else None
    return to_json(fields["custom_id"]), model if isinstance(model, str) else None
