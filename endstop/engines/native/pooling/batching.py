"""Decides which waiting inputs run together."""

from collections.abc import Sequence

# A batch may have this many tokens of padding, which cost about as much as another step, plus this share of its size.
_FREE_PADDING = 48
_PADDING_SHARE = 0.04


def choose_batch(lengths: Sequence[int], max_tokens: int) -> list[int]:
    """Returns the indices of the next batch: the first input, whose turn it is, and those nearest in length.

    The batch is padded to its longest, and stays within `max_tokens` unless the first input alone is longer.
    """
    chosen, longest, num_real = [0], lengths[0], lengths[0]
    for index in sorted(range(1, len(lengths)), key=lambda index: abs(lengths[index] - lengths[0])):
        size, real = max(longest, lengths[index]) * (len(chosen) + 1), num_real + lengths[index]
        if size > max_tokens or size - real > _FREE_PADDING + _PADDING_SHARE * size:
            break
        chosen.append(index)
        longest, num_real = max(longest, lengths[index]), real
    return chosen
