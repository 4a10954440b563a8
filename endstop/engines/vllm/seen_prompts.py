"""Guesses how much of a prompt is in vLLM's prefix cache. A wrong guess costs only time."""

from collections.abc import Iterator
from itertools import takewhile

from cachetools import LRUCache

from endstop.protocol.messages import GenerationRequest

_BLOCK_TOKENS = 32


class SeenPrompts:
    """Remembers the latest prompts, block by block, as far as a pool of that size could hold them."""

    def __init__(self, num_tokens: int) -> None:
        self._blocks: LRUCache[int, None] = LRUCache(max(1, num_tokens // _BLOCK_TOKENS))

    def add(self, request: GenerationRequest) -> None:
        for key in reversed(list(_keys(request))):  # a pool too gives up the far end first
            self._blocks[key] = None

    def count_known_tokens(self, request: GenerationRequest) -> int:
        return _BLOCK_TOKENS * sum(1 for _ in takewhile(self._blocks.__contains__, _keys(request)))


def _keys(request: GenerationRequest) -> Iterator[int]:
    key = hash(request.cache_salt)
    for end in range(_BLOCK_TOKENS, len(request.prompt_ids) + 1, _BLOCK_TOKENS):
        images = tuple(each.image.digest for each in request.images if end - _BLOCK_TOKENS <= each.start < end)
        key = hash((key, request.prompt_ids[end - _BLOCK_TOKENS : end], images))
        yield key
