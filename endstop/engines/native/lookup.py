"""Guesses a sequence's next tokens from where its last ones appeared before."""

import sys

_LONGEST_MATCH = 16
_LONGEST_DRAFT = 15
_DOUBT = 1.5  # a match of n tokens goes on with a chance of about n / (n + this)


class PromptLookup:
    """Keeps a character for each token, so that the search is `str.rfind`."""

    def __init__(self) -> None:
        self._text = ""

    def draft(self, token_ids: list[int], least_chance: float) -> list[int]:
        """The tokens that followed the latest of the longest matches, while the chance that all are right is enough.

        `token_ids` may only grow from one call to the next.
        """
        self._text += "".join(chr(each % sys.maxunicode) for each in token_ids[len(self._text) :])
        length, source = 0, len(token_ids) - 1
        while length < _LONGEST_MATCH and (start := self._text.rfind(self._text[-length - 1 :], 0, source)) >= 0:
            length += 1
            source = start + length

        draft: list[int] = []
        chance = length / (length + _DOUBT)
        for token_id in token_ids[source : source + _LONGEST_DRAFT]:
            if chance < least_chance or token_id < 0:  # a negative id is part of an image
                break
            draft.append(token_id)
            length += 1
            chance *= length / (length + _DOUBT)
        return draft
