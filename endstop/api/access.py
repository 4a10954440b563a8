"""Reads the server's API keys, and tells from a request's key who is calling."""

import hashlib
import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from endstop.config.server import IngressConfig, TenantConfig
from endstop.models.checkpoint import local_path
from endstop.protocol.errors import ConfigError, RequestError
from endstop.protocol.messages import DEFAULT_TENANT

KEY_VARIABLE = "ENDSTOP_API_KEY"

# Whoever has a key from `KEY_VARIABLE`, or calls a server that has no keys.
_DEFAULT = TenantConfig.model_construct(name=DEFAULT_TENANT, api_key_env=KEY_VARIABLE, admin=True)


class Caller(NamedTuple):
    tenant: TenantConfig
    owner: str  # of stored responses. A named tenant's keys share one, so that they can be rotated.


def keys_from_environment(config: IngressConfig | None = None) -> list[str]:
    """Returns the keys in `KEY_VARIABLE`. Raises `ConfigError` if it is empty, or if the config needs it in vain."""
    keys = _split(os.environ.get(KEY_VARIABLE, ""))
    if not keys and KEY_VARIABLE in os.environ:  # most often a secret that was not filled in
        raise ConfigError(f"{KEY_VARIABLE} is set, but empty. Give it a key, or unset it to serve without one.")
    if not keys and config and config.require_api_key and not config.tenants:
        raise ConfigError(f"require_api_key is true, but {KEY_VARIABLE} is not set. On a cluster, set it on the head.")
    return keys


class Keyring:
    """Knows the caller for each key. It holds only their digests, so a lookup's time says nothing of the keys."""

    def __init__(self, keys: Sequence[str], tenants: Sequence[TenantConfig], previous: "Keyring | None" = None) -> None:
        """Reads the tenants' keys. Raises `ConfigError` if one has another's, or has none, even in `previous`."""
        self._callers = {digest: Caller(_DEFAULT, digest) for digest in map(_digest, keys)}
        self.operator = next(iter(self._callers.values()), Caller(_DEFAULT, ""))  # for calls from inside the cluster
        self.faults: list[str] = []  # of the tenants that have kept their previous keys
        for tenant in tenants:
            for digest in self._digests_of(tenant, previous):
                other = self._callers.setdefault(digest, Caller(tenant, f"tenant:{tenant.name}")).tenant
                if other is not tenant:
                    raise ConfigError(
                        f"The tenants {other.name} and {tenant.name} have the same key, in {other.key_source} and "
                        f"{tenant.key_source}. Give each its own."
                    )

    def identify(self, headers: Mapping[bytes, bytes]) -> Caller:
        """Returns who sent a request, or raises a 401. A server with no keys lets everyone in."""
        if not self._callers:
            return self.operator
        scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
        keys = [token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"").strip()]
        for key in keys:
            if caller := self._callers.get(_digest(key)):
                return caller
        fault = "The API key is wrong." if any(keys) else "An API key is required."
        message = f"{fault} Send the header Authorization: Bearer KEY, or x-api-key: KEY."
        raise RequestError(message, code="invalid_api_key", status=401)

    def _digests_of(self, tenant: TenantConfig, previous: "Keyring | None") -> list[str]:
        try:
            return list(map(_digest, _keys_of(tenant)))
        except ConfigError as error:
            callers = previous._callers if previous else {}
            if not (kept := [digest for digest, caller in callers.items() if caller.tenant.name == tenant.name]):
                raise
            self.faults.append(f"{error} It keeps the keys that it had.")
            return kept


def check_stays_closed(old: IngressConfig, new: IngressConfig, has_own_keys: bool) -> None:
    """Raises `ConfigError` if a new config would let everyone in, and does not say that it means to."""
    if old.tenants and not (new.tenants or has_own_keys or "require_api_key" in new.model_fields_set):
        raise ConfigError("With no tenant left, anyone could call the server. If so, set require_api_key to false.")


def _keys_of(tenant: TenantConfig) -> list[str]:
    fault = "is empty or not set. On a cluster, set it on the head" if tenant.api_key_env else "is empty"
    if tenant.api_key_file:
        try:
            text = local_path(tenant.api_key_file).read_text("utf-8-sig")
        except OSError as error:
            text, fault = "", f"cannot be read ({error.strerror}). On a cluster, it must be on the head"
        except UnicodeError:
            text, fault = "", "is not UTF-8 text"
    else:
        text = os.environ.get(tenant.key_source, "")
    if not (keys := _split(text)):
        raise ConfigError(f"The tenant {tenant.name} has no key, since {tenant.key_source} {fault}.")
    return keys


def _split(text: str) -> list[str]:
    """A variable or a file holds one key, or several with commas or line breaks between them."""
    return [key for part in re.split("[,\n]", text) if (key := part.strip())]


def _digest(key: str | bytes) -> str:
    return hashlib.sha256(os.fsencode(key)).hexdigest()
