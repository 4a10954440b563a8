"""Tracks which of a batch's input lines have a row in the output, so that an interrupted run can go on.

The output file is the only record, so there is no other state for a kill to lose. A row's id is `batch_req_v1_`, a
digest of its line, and a number that tells identical lines apart. So a later run matches each row to its line, however
the input was re-encoded, reordered or added to.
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
_PEEK_BYTES = 64  # this much of an output line is checked before the rest is read: another file may have no line ends
_SYNC_PERIOD_S = 1.0


class Line(NamedTuple):
    """One line of the input, with the id that its row will have."""

    id: str
    number: int
    text: bytes
    first_number: int  # the line that owns this custom_id; if it is another line, this one is a duplicate


class BatchJournal:
    """Yields a batch's unanswered lines, and appends their rows to the output.

    It keeps the input in a temporary database on disk, so memory does not grow with the file.
    """

    def __init__(self, database: sqlite3.Connection, output: BinaryIO) -> None:
        self._database, self._output = database, output
        self._last_sync = time.monotonic()
        self.total = self.num_done = self.num_failed = 0

    def pending(self) -> Iterator[Line]:
        """Yields the lines that have no row yet, in order.

        A custom_id belongs to the first line that has it, unless another line's row has taken it already.
        """
        query = """
            SELECT id, number, text, coalesce((
                SELECT number FROM lines WHERE custom_id = line.custom_id ORDER BY has_claim DESC, number LIMIT 1
            ), number) FROM lines AS line WHERE number > ? AND NOT is_done ORDER BY number LIMIT 1"""
        number = 0
        while row := self._database.execute(query, (number,)).fetchone():
            yield (line := Line(*row))
            number = line.number

    def models(self, limit: int) -> list[str]:
        """Returns up to `limit` of the models that the lines ask for, the most frequent first."""
        query = "SELECT model FROM lines WHERE model NOT NULL GROUP BY model ORDER BY count(*) DESC LIMIT ?"
        return [model for (model,) in self._database.execute(query, (limit,))]

    def record(self, line: Line, custom_id: Any, response: Any, error: Any) -> None:
        """Appends a line's row to the output, and syncs the file at most once a second."""
        row = {"id": line.id, "custom_id": custom_id, "response": response, "error": error}
        self._output.write(to_json(row) + b"\n")
        self._output.flush()
        self.num_done += 1
        if error is not None:
            self.num_failed += 1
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
            digest, (custom_id, model) = hashlib.sha256(text).hexdigest()[:32], _custom_id_and_model(text)
            (last,) = self._database.execute("SELECT max(copy) FROM lines WHERE digest = ?", (digest,)).fetchone()
            copy = (last or 0) + 1
            values = number, f"{_ID_PREFIX}{digest}_{copy}", digest, copy, custom_id, model, text
            self._database.execute("INSERT INTO lines VALUES (?, ?, ?, ?, ?, ?, 0, 0, ?)", values)
            self.total += 1

    def read_output(self, path: Path) -> None:
        """Marks the lines that an earlier run answered. Raises `ConfigError` if a row answers none of the input's.

        It changes the file only to drop or end a half-written last row, and only once all the others are known to be
        ours.
        """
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
        """Returns whether `text` is the start of a row for an unanswered line.

        After a power cut that may be only zeros, which the caller strips, so empty text counts.
        """
        if not (named := re.match(re.escape(_ROW_START) + rb"([0-9a-f_]+)", text)):
            return _ROW_START.startswith(text)
        query = "SELECT 1 FROM lines WHERE id GLOB ? AND NOT is_done"
        return bool(self._database.execute(query, (f"{_ID_PREFIX}{named[1].decode()}*",)).fetchone())

    def _mark_done(self, text: bytes) -> bool:
        """Marks the line that an output row answers as done. Returns False if it answers no pending line."""
        try:
            row = from_json(text)
            query = "UPDATE lines SET is_done = 1, has_claim = ? WHERE id = ? AND NOT is_done"
            is_ours = bool(self._database.execute(query, (row["custom_id"] is not None, str(row["id"]))).rowcount)
            if row["error"] is not None:
                self.num_failed += 1
            if is_ours:
                self.num_done += 1
        except (KeyError, TypeError, ValueError):
            return False
        return is_ours


@contextlib.contextmanager
def open_journal(input_path: Path, output_path: Path) -> Iterator[BatchJournal]:
    """Locks the output, reads the input and any earlier rows, and yields the journal."""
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


def _custom_id_and_model(text: bytes) -> tuple[bytes | None, str | None]:
    """Returns a line's custom_id, as JSON, and its model. Either is None if it cannot be read."""
    try:
        fields = parse_line(text)
    except BadLineError:
        return None, None
    model = fields["body"].get("model") if isinstance(fields.get("body"), dict) else None
    return to_json(fields["custom_id"]), model if isinstance(model, str) else None
