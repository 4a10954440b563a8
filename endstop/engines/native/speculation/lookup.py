"""Prompt lookup (n-gram speculation): drafts a sequence's next tokens from where its last ones appeared before."""

import sys
from itertools import takewhile

from endstop.engines.prediction import LONGEST_MATCH


class PromptLookup:
    """Drafts tokens for one sequence. It keeps a character for each token, so that the search is `str.rfind`."""

    def __init__(self) -> None:
        self._text = ""

    def match(self, token_ids: list[int], limit: int) -> tuple[int, list[int]]:
        """Finds the latest of the longest earlier matches of the sequence's end.

        Returns its length, and up to `limit` tokens that followed it. `token_ids` may only grow from one call to the
        next.
        """
        self._text += "".join(chr(each % sys.maxunicode) for each in token_ids[len(self._text) :])
        length, source = 0, len(token_ids) - 1
        while length < LONGEST_MATCH and (start := self._text.rfind(self._text[-length - 1 :], 0, source)) >= 0:
            length += 1
            source = start + length
        following = token_ids[source : source + limit] if length else []
        return length, list(takewhile(lambda token_id: token_id >= 0, following))  # a negative id is part of an image
