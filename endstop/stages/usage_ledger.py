"""Adds up what each tenant uses through all ingress replicas. There is one ledger, beside the registry."""

import time
from collections.abc import Mapping
from typing import NamedTuple

from cachetools import TTLCache

_SILENCE_S = 5.0  # after which an ingress replica counts as gone, and its requests with it
_MAX_REPLICAS = 4096


class TokenBucket:
    """Holds up to a minute's tokens, and fills at an even pace. Spending may leave it in debt."""

    def __init__(self, tokens_per_minute: int) -> None:
        self.capacity = tokens_per_minute
        self.level = tokens_per_minute

    @property
    def level(self) -> float:
        return min(self.capacity, self._level + (time.monotonic() - self._level_time) * self.capacity / 60)

    @level.setter
    def level(self, level: float) -> None:
        self._level, self._level_time = level, time.monotonic()

    def seconds_until(self, level: float) -> float:
        return max(0, level - self.level) * 60 / self.capacity


class Usage(NamedTuple):
    """What one ingress replica reports of one tenant."""

    num_open: int
    num_new_tokens: int  # since its last report
    tokens_per_minute: int | None
    level: float  # of its own bucket, from which a ledger that has restarted goes on


class Standing(NamedTuple):
    """What the ledger answers."""

    num_open_elsewhere: int
    level: float


class UsageLedger:
    def __init__(self) -> None:
        self._buckets: dict[str, TokenBucket] = {}
        self._reports: TTLCache[str, Mapping[str, Usage]] = TTLCache(_MAX_REPLICAS, _SILENCE_S)

    async def exchange(self, replica: str, report: Mapping[str, Usage]) -> dict[str, Standing]:
        """Takes an ingress replica's report, by tenant, and returns where those tenants stand."""
        self._reports[replica] = report
        others = [each for name, each in self._reports.items() if name != replica]
        standings = {}
        for tenant, usage in report.items():
            num_open = sum(each[tenant].num_open for each in others if tenant in each)
            standings[tenant] = Standing(num_open, self._spend(tenant, usage))
        return standings

    def _spend(self, tenant: str, usage: Usage) -> float:
        if usage.tokens_per_minute is None:
            return 0
        bucket = self._buckets.get(tenant)
        if bucket and bucket.capacity == usage.tokens_per_minute:
            bucket.level -= usage.num_new_tokens
        else:
            bucket = self._buckets[tenant] = TokenBucket(usage.tokens_per_minute)
            bucket.level = usage.level
        return bucket.level
