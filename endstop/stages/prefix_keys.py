"""Names for the beginnings of a prompt, by which a router finds the replica that has them cached."""

import hashlib
from array import array
from collections.abc import Sequence

from cachetools import LRUCache

from endstop.protocol.messages import DEFAULT_TENANT, Adapter, PlacedImage

# Where each key's prefix ends: 32, 48, 64, 96, 128... So even the longest prompt has only a few dozen keys.
PREFIX_LENGTHS = tuple(step << power for power in range(4, 26) for step in (2, 3))
_MAX_KEYS = 1024  # that a replica tells every router of


def scoped_salt(tenant: str, client_salt: str | None, adapter: Adapter | None = None) -> str | None:
    """Returns the salt under which a request's prefixes are cached. No client can choose one that is another's."""
    if tenant == DEFAULT_TENANT and client_salt is None and adapter is None:
        return None
    return hashlib.sha256(ascii((tenant, client_salt, adapter and adapter.digest)).encode()).hexdigest()


def prefix_keys(prompt_ids: Sequence[int], images: Sequence[PlacedImage], salt: str | None) -> tuple[int, ...]:
    """One for each of `PREFIX_LENGTHS` that the prompt reaches."""
    digest, start, keys = hashlib.blake2b(repr(salt).encode(), digest_size=6), 0, []
    for end in PREFIX_LENGTHS:
        if end > len(prompt_ids):
            break
        digest.update(array("q", prompt_ids[start:end]))
        digest.update(b"".join(placed.image.digest for placed in images if start <= placed.start < end))
        keys.append(int.from_bytes(digest.digest()))
        start = end
    return tuple(keys)


class RecentPrefixes:
    """What a pool of that size probably holds. It is a guess that suits any engine, and a wrong one costs only time."""

    def __init__(self, num_tokens: int) -> None:
        self._least_size = -(-num_tokens // _MAX_KEYS)
        self._sizes: LRUCache[int, int] = LRUCache(num_tokens, getsizeof=lambda size: size)

    def add(self, keys: Sequence[int]) -> None:
        # The longest first, since a pool also gives up the far end of a prefix before the rest.
        for index in reversed(range(len(keys))):
            size = max(self._least_size, PREFIX_LENGTHS[index] - (index and PREFIX_LENGTHS[index - 1]))
            if size <= self._sizes.maxsize:
                self._sizes[keys[index]] = size

    def keys(self) -> list[int]:
        return sorted(self._sizes)
