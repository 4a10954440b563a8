"""For what a running graph does in its own time."""

import time

import httpx


def eventually(read, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while time.monotonic() < deadline:
        try:
            if value := read():
                return value
        except (httpx.HTTPError, KeyError, StopIteration, ValueError):  # the graph is mending itself
            pass
        time.sleep(0.05)
    raise AssertionError("The condition never came true.")
