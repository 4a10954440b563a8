"""Reads the server's API keys, and checks a request against them."""

import hashlib
import hmac
import os
from collections.abc import Mapping, Sequence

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


def check_key(headers: Mapping[bytes, bytes], digests: Sequence[bytes]) -> str:
    """Returns the digest of the request's key, or raises a 401. A server with no keys lets everyone in, as "".

    Digests have one length, and every one is compared, so the time taken says nothing of the keys.
    """
    if not digests:
        return ""
    scheme, _, token = headers.get(b"authorization", b"").partition(b" ")
    keys = [token.strip() if scheme.lower() == b"bearer" else b"", headers.get(b"x-api-key", b"").strip()]
    for given in (hashlib.sha256(key).digest() for key in keys):
        if sum(hmac.compare_digest(given, digest) for digest in digests):
            return given.hex()
    fault = "The API key is wrong." if any(keys) else "An API key is required."
    message = f"{fault} Send the header Authorization: Bearer KEY, or x-api-key: KEY."
    raise RequestError(message, code="invalid_api_key", status=401)
