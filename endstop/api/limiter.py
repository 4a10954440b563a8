"""Bounds what one ingress replica takes in: open requests, queued choices, and bytes of large bodies."""

import time
from collections import Counter

from endstop.protocol.errors import OverloadError

_LONGEST_WAIT_S = 30
_SMOOTHING = 0.1


class Limiter:
    """Limits the units in use under each name, such as a model's. It never waits: past the limit, it raises a 429.

    A request that exceeds the limit by itself is admitted when no other holds any units.
    """

    def __init__(self, limit: int, fault: str) -> None:
        """`fault` tells the client what is full."""
        self._limit = limit
        self._fault = fault
        self._taken: Counter[str | None] = Counter()
        self._usual_hold_s = 0.0

    def acquire(self, count: int = 1, name: str | None = None) -> "Permit":
        if self._taken[name] and self._taken[name] + count > self._limit:
            # By then about half of the units have turned over, and the rest still keep the model busy.
            wait_s = min(max(1, round(self._usual_hold_s / 2)), _LONGEST_WAIT_S)
            raise OverloadError(f"The server is overloaded: {self._fault}. Try again in {wait_s} s.", wait_s)
        self._taken[name] += count
        return Permit(self, count, name)

    def _release(self, count: int, name: str | None, hold_s: float) -> None:
        self._usual_hold_s += _SMOOTHING * (hold_s - self._usual_hold_s)
        self._taken[name] -= count
        if not self._taken[name]:
            del self._taken[name]


class Permit:
    """The units of a `Limiter` that one request holds."""

    def __init__(self, limiter: Limiter, count: int, name: str | None) -> None:
        self._limiter, self._count, self._name = limiter, count, name
        self._since = time.monotonic()

    def release(self, count: int | None = None) -> None:
        """Gives back `count` units, or by default all that are left."""
        count = self._count if count is None else min(count, self._count)
        if count:
            self._count -= count
            self._limiter._release(count, self._name, time.monotonic() - self._since)
