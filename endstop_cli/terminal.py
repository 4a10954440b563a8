"""What `endstop serve` tells the person who started it, kept apart from the log of Ray and its replicas."""

import contextlib
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from rich.console import Console
from rich.live import Live
from rich.spinner import Spinner
from rich.text import Text

from endstop.protocol.errors import ConfigError

_console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def say(text: str | Text) -> None:
    _console.print(text)


@contextlib.contextmanager
def step(doing: str, is_live: bool = False) -> Iterator[Callable[[str], None]]:
    """Shows one step of the start, and how long it took. Yields a function that says how far it has come.

    A live step keeps to one line of a terminal, so nothing else may write there meanwhile.
    """
    start, last_said = time.monotonic(), ""

    def report(progress: str) -> None:
        nonlocal last_said
        if is_live:
            spinner.update(text=Text(f"{doing}: {progress} ({time.monotonic() - start:.0f} s)"))
        elif progress != last_said:
            last_said = progress
            say(f"  {progress}")

    is_live, spinner = is_live and _console.is_terminal, Spinner("dots", Text(doing))
    if is_live:
        with Live(spinner, console=_console, transient=True, redirect_stdout=False, redirect_stderr=False):
            yield report
    else:
        say(f"{doing} ...")
        yield report
    say(Text.assemble(("Done: ", "green"), f"{doing} ({time.monotonic() - start:.0f} s)"))


@contextlib.contextmanager
def logging_to(path: Path) -> Iterator[None]:
    """Sends all output of this process and of those that it starts to a file, but for this module's own."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        log = path.open("wb")
    except OSError as error:
        raise ConfigError(f"Cannot write the log {path}: {error.strerror}. Choose another --cache-dir.") from None
    with log, open(os.dup(1), "w") as stdout, open(os.dup(2), "w") as stderr:  # noqa: PTH123
        _redirect(log.fileno(), log.fileno())
        _console.file = stdout
        try:
            yield
        finally:
            _redirect(stdout.fileno(), stderr.fileno())
            _console.file = sys.stdout


def _redirect(stdout: int, stderr: int) -> None:
    sys.stdout.flush()
    sys.stderr.flush()
    os.dup2(stdout, 1)
    os.dup2(stderr, 2)
