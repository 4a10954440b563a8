"""Clears up after a local Ray once its launcher has ended, however that happened. Its argument is Ray's home folder.

Ray's own processes end with the launcher, but HAProxy would hold the port for ever.
"""

import contextlib
import os
import shutil
import sys

import psutil


def _clear_up(home: str) -> None:
    shutil.rmtree(home, ignore_errors=True)  # first, so that Ray has no config to start another HAProxy with
    for process in psutil.process_iter(["name", "cmdline"]):
        is_ours = f"{home}{os.sep}" in " ".join(process.info["cmdline"] or ())
        if process.info["name"] == "haproxy" and is_ours:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


if __name__ == "__main__":
    sys.stdin.read()  # the launcher holds the other end, and writes nothing
    _clear_up(sys.argv[1])
