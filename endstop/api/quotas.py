"""Holds each tenant to its `tokens_per_minute` and its `max_open_requests`."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Literal

from prometheus_client import Counter

from endstop import metrics
from endstop.config.server import TenantConfig
from endstop.protocol.errors import OverloadError, ReplicaLostError, RequestError
from endstop.stages.usage_ledger import Standing, TokenBucket, Usage

Exchange = Callable[[Mapping[str, Usage]], Awaitable[Mapping[str, Standing]]]

HEADERS = [f"x-ratelimit-{what}-{unit}" for what in ("limit", "remaining", "reset") for unit in ("requests", "tokens")]
_EXCHANGE_PERIOD_S = 0.25
_EXCHANGE_TIMEOUT_S = 5.0
_RETRY_OPEN_S = 1


class Quota:
    """One tenant's limits and use, as one ingress replica knows them."""

    def __init__(self, tenant: TenantConfig) -> None:
        self._bucket: TokenBucket | None = None
        self._num_open = self._num_open_elsewhere = 0
        self._num_unreported_tokens = 0
        self._counters: dict[tuple[str, str], Counter] = {}  # by model and kind
        self.configure(tenant)

    def configure(self, tenant: TenantConfig) -> None:
        """Applies new limits. Open requests still count, and so do the tokens that are missing from the bucket."""
        self._tenant, old = tenant, self._bucket
        self._bucket = TokenBucket(tenant.tokens_per_minute) if tenant.tokens_per_minute else None
        if old and self._bucket:
            self._bucket.level -= old.capacity - old.level

    @property
    def is_limited(self) -> bool:
        return bool(self._bucket or self._tenant.max_open_requests)

    @contextlib.contextmanager
    def opened(self) -> Iterator[None]:
        """Counts a request as open, or raises a 429."""
        limit = self._tenant.max_open_requests
        if limit and self._num_open + self._num_open_elsewhere >= limit:
            raise self._refusal(f"has reached its max_open_requests of {limit}", _RETRY_OPEN_S)
        self._num_open += 1
        try:
            yield
        finally:
            self._num_open -= 1

    def check_tokens(self) -> None:
        """Raises a 429 if the tenant has no tokens left."""
        if self._bucket and (wait_s := self._bucket.seconds_until(1)):
            raise self._refusal(f"has used up its tokens_per_minute of {self._bucket.capacity}", math.ceil(wait_s))

    def spend(self, num_tokens: int, model: str, kind: Literal["prompt", "output"]) -> None:
        """A request that has begun is never cut off. What it takes beyond the limit delays the tenant's next ones."""
        if (model, kind) not in self._counters:
            self._counters[model, kind] = metrics.TENANT_TOKENS.labels(self._tenant.name, model, kind)
        self._counters[model, kind].inc(num_tokens)
        if self._bucket:
            self._bucket.level -= num_tokens
            self._num_unreported_tokens += num_tokens

    def headers(self) -> dict[str, str]:
        """Returns OpenAI's headers for the limits that the tenant has."""
        headers: dict[str, str] = {}
        if limit := self._tenant.max_open_requests:
            num_left = max(0, limit - self._num_open - self._num_open_elsewhere)
            headers |= _limit_headers("requests", limit, num_left, 0 if num_left else _RETRY_OPEN_S)
        if bucket := self._bucket:
            reset_s = bucket.seconds_until(bucket.capacity)
            headers |= _limit_headers("tokens", bucket.capacity, max(0, int(bucket.level)), reset_s)
        return headers

    def report(self) -> Usage:
        level = self._bucket.level if self._bucket else 0
        return Usage(self._num_open, self._num_unreported_tokens, self._tenant.tokens_per_minute, level)

    def settle(self, reported: Usage, standing: Standing) -> None:
        """Takes in the ledger's answer to a report."""
        self._num_open_elsewhere = standing.num_open_elsewhere
        self._num_unreported_tokens -= reported.num_new_tokens
        if self._bucket:
            self._bucket.level = standing.level - self._num_unreported_tokens

    def _refusal(self, fault: str, wait_s: int) -> RequestError:
        message = f"The tenant {self._tenant.name} {fault}. Try again in {wait_s} s."
        return OverloadError(message, wait_s, "rate_limit_exceeded")


class Quotas:
    """Every tenant's `Quota`."""

    def __init__(self) -> None:
        self._quotas: dict[str, Quota] = {}

    def configure(self, tenants: list[TenantConfig]) -> None:
        self._quotas = {tenant.name: self.of(tenant) for tenant in tenants}
        for tenant in tenants:
            self.of(tenant).configure(tenant)

    def of(self, tenant: TenantConfig) -> Quota:
        if tenant.name not in self._quotas:
            self._quotas[tenant.name] = Quota(tenant)
        return self._quotas[tenant.name]

    async def keep_in_step(self, exchange: Exchange) -> None:
        """Trades figures with the other ingress replicas, through the ledger. No request ever waits for that."""
        while True:
            if any(quota.is_limited for quota in self._quotas.values()):
                await self.exchange_once(exchange)
            await asyncio.sleep(_EXCHANGE_PERIOD_S)

    async def exchange_once(self, exchange: Exchange) -> None:
        """While the ledger is away, this replica holds each tenant to the whole of its limits by itself."""
        limited = {name: quota for name, quota in self._quotas.items() if quota.is_limited}
        report = {name: quota.report() for name, quota in limited.items()}
        try:
            standings = await asyncio.wait_for(exchange(report), _EXCHANGE_TIMEOUT_S)
        except (ReplicaLostError, RequestError, TimeoutError):
            report = {name: quota.report() for name, quota in limited.items()}
            standings = {name: Standing(0, usage.level) for name, usage in report.items()}
        for name, standing in standings.items():
            limited[name].settle(report[name], standing)


def _limit_headers(unit: str, limit: int, num_left: int, reset_s: float) -> dict[str, str]:
    minutes, seconds = divmod(math.ceil(reset_s), 60)
    return {
        f"x-ratelimit-limit-{unit}": str(limit),
        f"x-ratelimit-remaining-{unit}": str(num_left),
        f"x-ratelimit-reset-{unit}": f"{minutes}m{seconds}s" if minutes else f"{seconds}s",
    }
