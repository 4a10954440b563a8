"""For what a running graph does in its own time."""

import time

import httpx


def eventually(read, timeout_s=90):
    start = time.monotonic()
    while (waited_s := time.monotonic() - start) < timeout_s:
        try:
            if value := read():
                return value
        except (httpx.HTTPError, KeyError, StopIteration, ValueError):  # the graph is mending itself
            pass
        time.sleep(min(0.05 + waited_s / 10, 0.5))  # each poll takes time from what it waits for
    raise AssertionError("The condition never came true.")
