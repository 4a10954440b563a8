"""Reads the server's API keys, and checks a request against them."""

import hashlib
import hmac
import os
from collections.abc import Sequence

from endstop.protocol.errors import ConfigError, RequestError

KEY_VARIABLE = "ENDSTOP_API_KEY"


def keys_from_environment(is_required: bool = False) -> list[str]:
    """Returns the keys in the variable, which holds one, or several with commas between them."""
    setting = os.environ.get(KEY_VARIABLE)
    keys = [key for part in (setting or "").split(",") if (key := part.strip())]
    if not keys and setting is not None:  # most often a secret that was not filled in
        raise ConfigError(f"{KEY_VARIABLE} is set, but empty. Give it a key, or unset it to serve without one.")
    if not keys and is_required:
        raise ConfigError(f"require_api_key is true, but {KEY_VARIABLE} is not set. On a cluster, set it on the head.")
    return keys


def key_digests(keys: Sequence[str]) -> list[bytes]:
    return [hashlib.sha256(os.fsencode(key)).digest() for key in keys]


def check_key(authorization: bytes, digests: Sequence[bytes]) -> None:
    """Raises a 401 unless the header has one of the keys. A server with no keys lets everyone in.

    Digests have one length, and every one is compared, so the time taken says nothing of the keys.
    """
    if not digests:
        return
    scheme, _, key = authorization.partition(b" ")
    given = hashlib.sha256(key.strip()).digest()
    if sum(hmac.compare_digest(given, digest) for digest in digests) and scheme.lower() == b"bearer":
        return
    fault = "The API key is wrong." if key.strip() and scheme.lower() == b"bearer" else "An API key is required."
    raise RequestError(f"{fault} Send the header Authorization: Bearer KEY.", code="invalid_api_key", status=401)
