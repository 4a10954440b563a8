"""What one ingress replica keeps between requests, and what its owner can ask of it."""

import asyncio
import logging
import time
from collections.abc import Callable, Sequence
from functools import partial

from endstop import tracing
from endstop.api.access import Keyring, check_stays_closed
from endstop.api.limiter import Limiter
from endstop.api.quotas import Quotas
from endstop.config.server import IngressConfig
from endstop.protocol.errors import ConfigError, RequestError

logger = logging.getLogger(__name__)

_LARGEST_BODIES_AT_ONCE = 32
_KEY_FILE_PERIOD_S = 2.0


class IngressState:
    config: IngressConfig
    keyring: Keyring

    def __init__(self, config: IngressConfig, api_keys: Sequence[str]) -> None:
        """Raises `ConfigError` if a tenant's keys are missing."""
        tracing.get_tracer()  # a bad variable is reported now, and not at the first request
        self.quotas = Quotas()
        self.open_requests = Limiter("too many requests are open")
        self.body_bytes = Limiter("too many large requests are open")
        # A choice is queued until its first token. So the bound holds whatever the replicas can take, or if none is up.
        self.queues = Limiter("the queue for this model is full")
        self._api_keys = api_keys
        self._drain_time: float | None = None
        self._apply(config, Keyring(api_keys, config.tenants))

    def configure(self, config: IngressConfig) -> None:
        """Applies a config to every later request. If it raises `ConfigError`, nothing has changed."""
        self.prepare(config)()

    def prepare(self, config: IngressConfig) -> Callable[[], None]:
        """Raises `ConfigError` for a config that cannot be applied. Else returns what applies it, which cannot fail."""
        check_stays_closed(self.config, config, has_own_keys=bool(self._api_keys))
        return partial(self._apply, config, Keyring(self._api_keys, config.tenants, self.keyring))

    async def follow_key_files(self) -> None:
        """Reads the tenants' key files again and again, so that a key can be rotated with no new config."""
        known_faults: list[str] = []
        while True:
            await asyncio.sleep(_KEY_FILE_PERIOD_S)
            if not any(tenant.api_key_file for tenant in self.config.tenants):
                continue
            try:
                self.keyring = Keyring(self._api_keys, self.config.tenants, self.keyring)
                faults = self.keyring.faults
            except ConfigError as error:
                faults = [f"{error} All keys stay as they were."]
            for fault in set(faults) - set(known_faults):
                logger.warning(fault)
            known_faults = faults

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

    def _apply(self, config: IngressConfig, keyring: Keyring) -> None:
        self.keyring = keyring
        self.config = config
        self.quotas.configure(config.tenants)
        has_default_tenant = bool(self._api_keys) or not config.tenants
        total_weight = sum(tenant.weight for tenant in config.tenants) + (1 if has_default_tenant else 0)
        self.open_requests.set_limit(config.max_open_requests, total_weight)
        self.body_bytes.set_limit(_LARGEST_BODIES_AT_ONCE * config.max_body_bytes, total_weight)
        self.queues.set_limit(config.max_queued_requests, total_weight)

    @property
    def _is_closed(self) -> bool:
        """/health fails at once, and a load balancer then has `drain_delay_s` in which to notice."""
        return self._drain_time is not None and time.monotonic() >= self._drain_time + self.config.drain_delay_s
