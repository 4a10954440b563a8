"""Bounds what one ingress replica takes in: open requests, queued choices, and bytes of large bodies."""

import time
from collections import Counter

from endstop.config.server import TenantConfig
from endstop.protocol.errors import OverloadError

_LONGEST_WAIT_S = 30
_SMOOTHING = 0.1


class Limiter:
    """Limits the units in use under each name, such as a model's. It never waits: past the limit, it raises a 429.

    One tenant may fill the limit, but each other can still have its weight's share of it. A request that exceeds that
    by itself is admitted when its tenant holds no units.
    """

    def __init__(self, fault: str) -> None:
        """`fault` tells the client what is full. Call `set_limit` before it is used."""
        self._limit, self._total_weight = 0, 1.0
        self._fault = fault
        self._taken: dict[str | None, Counter[str]] = {}  # by name, and then by tenant
        self._usual_hold_s = 0.0

    @property
    def is_idle(self) -> bool:
        return not self._taken

    def set_limit(self, limit: int, total_weight: float) -> None:
        """Units that are held stay held, even past a lower limit."""
        self._limit, self._total_weight = limit, total_weight

    def acquire(self, tenant: TenantConfig, count: int = 1, name: str | None = None) -> "Permit":
        taken, share = self._taken.get(name, Counter()), self._limit * tenant.weight / self._total_weight
        if taken[tenant.name] and taken[tenant.name] + count > share and taken.total() + count > self._limit:
            # By then about half of the units have turned over, and the rest still keep the model busy.
            wait_s = min(max(1, round(self._usual_hold_s / 2)), _LONGEST_WAIT_S)
            raise OverloadError(f"The server is overloaded: {self._fault}. Try again in {wait_s} s.", wait_s)
        if count:
            self._taken.setdefault(name, taken)[tenant.name] += count
        return Permit(self, tenant.name, count, name)

    def _release(self, tenant: str, count: int, name: str | None, hold_s: float) -> None:
        self._usual_hold_s += _SMOOTHING * (hold_s - self._usual_hold_s)
        self._taken[name][tenant] -= count
        if not self._taken[name].total():
            del self._taken[name]


class Permit:
    """The units of a `Limiter` that one request holds."""

    def __init__(self, limiter: Limiter, tenant: str, count: int, name: str | None) -> None:
        self._limiter, self._tenant, self._count, self._name = limiter, tenant, count, name
        self._since = time.monotonic()

    def release(self, count: int | None = None) -> None:
        """Gives back `count` units, or by default all that are left."""
        count = self._count if count is None else min(count, self._count)
        if count:
            self._count -= count
            self._limiter._release(self._tenant, count, self._name, time.monotonic() - self._since)
