"""What one ingress replica keeps between requests, and what its owner can ask of it."""

import time
from collections.abc import Sequence

from endstop import tracing
from endstop.api.access import Keyring
from endstop.api.limiter import Limiter
from endstop.api.quotas import Quotas
from endstop.config import IngressConfig
from endstop.protocol.errors import RequestError

_LARGEST_BODIES_AT_ONCE = 32


class IngressState:
    def __init__(self, config: IngressConfig, api_keys: Sequence[str]) -> None:
        """Raises `ConfigError` if a tenant's keys are missing from the environment."""
        tracing.get_tracer()  # a bad variable is reported now, and not at the first request
        self.config = config
        self.keyring = Keyring(api_keys, config.tenants)
        self.quotas = Quotas(config.tenants)
        total_weight = sum(tenant.weight for tenant in config.tenants) + (1 if api_keys or not config.tenants else 0)
        self.open_requests = Limiter(config.max_open_requests, total_weight, "too many requests are open")
        max_bytes = _LARGEST_BODIES_AT_ONCE * config.max_body_bytes
        self.body_bytes = Limiter(max_bytes, total_weight, "too many large requests are open")
        # A choice is queued until its first token. So the bound holds whatever the replicas can take, or if none is up.
        self.queues = Limiter(config.max_queued_requests, total_weight, "the queue for this model is full")
        self._drain_time: float | None = None

    @property
    def is_draining(self) -> bool:
        return self._drain_time is not None

    def drain(self) -> bool:
        """Begins to shut down, or goes on with that. Returns whether no request is open and none will be let in."""
        self._drain_time = self._drain_time or time.monotonic()
        return self._is_closed and self.open_requests.is_idle

    def check_open(self) -> None:
        if self._is_closed:
            raise RequestError("The server is shutting down.", code="unavailable", status=503)

    @property
    def _is_closed(self) -> bool:
        """/health fails at once, and a load balancer then has `drain_delay_s` in which to notice."""
        return self._drain_time is not None and time.monotonic() >= self._drain_time + self.config.drain_delay_s
