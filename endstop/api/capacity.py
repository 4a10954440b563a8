"""The bounds on what one ingress replica takes in."""

import time
from collections import Counter

from endstop.errors import OverloadError

_LONGEST_WAIT_S = 30
_SMOOTHING = 0.1


class Capacity:
    """So many places under each name. A request that needs more than that gets in when it would be alone."""

    def __init__(self, limit: int, fault: str) -> None:
        self._limit = limit
        self._fault = fault
        self._taken: Counter[str | None] = Counter()
        self._usual_stay_s = 0.0

    def take(self, count: int = 1, name: str | None = None) -> "Places":
        if self._taken[name] and self._taken[name] + count > self._limit:
            # By then about half of the places have turned over, and the rest still keep the model busy.
            wait_s = min(max(1, round(self._usual_stay_s / 2)), _LONGEST_WAIT_S)
            raise OverloadError(f"The server is overloaded: {self._fault}. Try again in {wait_s} s.", wait_s)
        self._taken[name] += count
        return Places(self, count, name)

    def give_back(self, count: int, name: str | None, stay_s: float) -> None:
        self._usual_stay_s += _SMOOTHING * (stay_s - self._usual_stay_s)
        self._taken[name] -= count
        if not self._taken[name]:
            del self._taken[name]


class Places:
    def __init__(self, capacity: Capacity, count: int, name: str | None) -> None:
        self._capacity, self._count, self._name = capacity, count, name
        self._since = time.monotonic()

    def release(self, count: int | None = None) -> None:
        """By default, all that are left."""
        if count := self._count if count is None else min(count, self._count):
            self._count -= count
            self._capacity.give_back(count, self._name, time.monotonic() - self._since)
