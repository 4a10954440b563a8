"""Lets the replicas on one machine do something one at a time."""

import contextlib
import fcntl
import os
import re
import tempfile
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def file_lock(name: str) -> Iterator[None]:
    """Holds an exclusive lock on `name` among this user's processes. The OS releases it if the holder dies."""
    safe_name = re.sub(r"\W", "-", name)
    with (Path(tempfile.gettempdir()) / f"endstop-{os.getuid()}-{safe_name}.lock").open("a") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield
