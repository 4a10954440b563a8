"""Follows a reply through its request's `prediction`, the text that the client expects it to resemble.

The native engine drafts from the cursor's position, and postprocess counts the accepted tokens with it.
"""

import math
from collections.abc import Iterable

LONGEST_MATCH = 16

_CHANCE_SPACING = 8  # each further token makes a chance match about this many times rarer
_LEAST_SCORE = -0.5
_ANCHOR_STRENGTH = 3


class PredictionCursor:
    """The place in a prediction from which a reply is likeliest to go on. It depends only on the reply's tokens.

    An edit usually ends near where it began. So when the reply departs from the prediction, the cursor looks for the
    reply's last tokens around its anchor, the last place of which it was sure. A match farther off must be longer.
    """

    def __init__(self, prediction_ids: tuple[int, ...]) -> None:
        self.strength = LONGEST_MATCH  # the length of the match before the cursor, less a penalty for having jumped
        self._prediction_ids = prediction_ids
        self._text = "".join(map(chr, prediction_ids))  # a character for each token, so that the search is `str.find`
        self._reply_end = ""
        self._position = self._anchor = 0
        self._accepted_positions: set[int] = set()
        self._match_length = 0
        self._num_missed = 0  # the reply's tokens since the last that the cursor foresaw

    @property
    def num_accepted_tokens(self) -> int:
        """The number of the prediction's tokens that have appeared in the reply."""
        return len(self._accepted_positions)

    def next_tokens(self, limit: int) -> tuple[int, ...]:
        return self._prediction_ids[self._position : self._position + limit]

    def advance(self, token_ids: Iterable[int]) -> None:
        """Moves the cursor past the reply's new tokens."""
        for character in map(chr, token_ids):
            self._reply_end = (self._reply_end + character)[-LONGEST_MATCH:]
            self._num_missed += 1
            if self._text.startswith(character, self._position):
                self._position += 1
                self._accept()
            else:
                self._realign()
            if self.strength >= _ANCHOR_STRENGTH:
                self._anchor = self._position

    def _accept(self) -> None:
        """Counts the token before the cursor, and those of the match that led to it unless they are counted already."""
        self.strength = min(self.strength + 1, LONGEST_MATCH)
        self._match_length += 1
        count = min(self._match_length, self._num_missed)
        self._accepted_positions.update(range(self._position - count, self._position))
        self._num_missed = 0

    def _realign(self) -> None:
        # If nothing matches, the guess is that the token at the anchor has been replaced.
        self._position, self._match_length, best_score = self._anchor + 1, 0, _LEAST_SCORE
        for length in range(1, len(self._reply_end) + 1):
            matches = self._nearest_matches(self._reply_end[-length:])
            if not matches:
                break
            distance, end = min(matches)
            score = length - math.log(1 + distance, _CHANCE_SPACING)
            if score > best_score:
                self._position, self._match_length, best_score = end, length, score
        self.strength = max(0, round(best_score))

    def _nearest_matches(self, suffix: str) -> list[tuple[int, int]]:
        """Returns the distance and the end of the nearest match on each side of the anchor. Going back counts more."""
        matches = []
        if (start := self._text.find(suffix, max(0, self._anchor - len(suffix)))) >= 0:
            matches.append((start + len(suffix) - self._anchor, start + len(suffix)))
        if (start := self._text.rfind(suffix, 0, self._anchor)) >= 0:
            matches.append((_CHANCE_SPACING * (self._anchor - start - len(suffix)), start + len(suffix)))
        return matches
