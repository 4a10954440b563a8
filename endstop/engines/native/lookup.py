"""Prompt lookup (n-gram speculation): drafts a sequence's next tokens from where its last ones appeared before."""

import sys

_LONGEST_MATCH = 16


def _continuation_probability(length: int) -> float:
    """Returns the probability that a match of `length` tokens goes on for one more.

    The curve is fitted to SmolLM2's free text: 0.22, 0.52, 0.67, 0.74...
    """
    return max(0.0, 1 - 1 / (length + 0.3))


class PromptLookup:
    """Drafts tokens for one sequence. It keeps a character for each token, so that the search is `str.rfind`."""

    def __init__(self) -> None:
        self._text = ""

    def draft(self, token_ids: list[int], limit: int, min_probability: float) -> list[int]:
        """Returns up to `limit` tokens that followed the latest of the longest earlier matches of the sequence's end.

        The draft stops where the probability that all of it is right falls below `min_probability`. `token_ids` may
        only grow from one call to the next.
        """
        self._text += "".join(chr(each % sys.maxunicode) for each in token_ids[len(self._text) :])
        length, source = 0, len(token_ids) - 1
        while length < _LONGEST_MATCH and (start := self._text.rfind(self._text[-length - 1 :], 0, source)) >= 0:
            length += 1
            source = start + length

        draft: list[int] = []
        probability = _continuation_probability(length)
        for token_id in token_ids[source : source + limit]:
            if probability < min_probability or token_id < 0:  # a negative id is part of an image
                break
            draft.append(token_id)
            length += 1
            probability *= _continuation_probability(length)
        return draft
