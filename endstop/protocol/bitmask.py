"""The two forms of a set of tokens: a boolean for each, or a bit for each as llguidance, xgrammar and vLLM have it."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

Mask = NDArray[np.bool_]  # [vocabulary]; True where a token may be sampled
Bitmask = NDArray[np.int32]  # token `i` is bit `i % 32` of word `i // 32`
WORD_WITH_BIT = [*(1 << bit for bit in range(31)), -(1 << 31)]  # as signed words


def num_words(vocab_size: int) -> int:
    return -(-vocab_size // 32)


def pack(mask: Mask) -> Bitmask:
    words = np.zeros(num_words(len(mask)), "<i4")
    bits = np.packbits(mask, bitorder="little")
    words.view(np.uint8)[: len(bits)] = bits
    return words


def unpack(words: Bitmask, vocab_size: int) -> Mask:
    return np.unpackbits(words.view(np.uint8), count=vocab_size, bitorder="little").view(np.bool_)


def has_bits(words: Bitmask, token_ids: NDArray[np.intp]) -> NDArray[np.bool_]:
    return np.asarray(words[token_ids >> 5] >> (token_ids & 31) & 1, np.bool_)


def set_bits(words: Bitmask, token_ids: Iterable[int]) -> None:
    for token_id in token_ids:
        words[token_id >> 5] |= WORD_WITH_BIT[token_id & 31]
