"""Notices a model that has got stuck repeating itself, so that it need not spend a large budget first."""

from dataclasses import dataclass, replace
from typing import Self

from endstop.guidance.source_text import SourceText

MIN_BUDGET = 1024  # a reply with less is left to its budget

_MIN_TOKENS = 256  # in a run, and
_MIN_REPEATS = 8  # rounds of it
_ASKED_MARGIN = 1.25  # a model that was asked for some number of rounds counts badly
_CHECK_INTERVAL = 16  # tokens
_MATCHED_TOKENS = 64  # the end of the reply that is searched for, to find a period
_MAX_OWED = 0xFFFF


@dataclass(frozen=True, slots=True)
class RunOnDetector:
    """A reply's history, as strings with a character for each token, so that searching it is quick."""

    sources: tuple[SourceText, ...]  # the texts that may have asked for repetition
    _tokens: str = ""
    _owed: str = ""  # the length of the shortest ending after each token

    def after(self, token_id: int, num_owed: int) -> Self:
        return replace(self, _tokens=self._tokens + chr(token_id), _owed=self._owed + chr(min(num_owed, _MAX_OWED)))

    def repeated_text(self, content: list[bytes]) -> bytes:
        """Returns the text that the model is stuck on, or none. `content` has each token's bytes."""
        tokens = self._tokens
        if len(tokens) < _MIN_TOKENS or len(tokens) % _CHECK_INTERVAL:
            return b""
        if (start := tokens.rfind(tokens[-_MATCHED_TOKENS:], 0, -1)) < 0:
            return b""
        period = len(tokens) - _MATCHED_TOKENS - start
        length = max(_MIN_TOKENS, _MIN_REPEATS * period)
        if not self._repeats_over(length, period):
            return b""
        # Rounds that bring the ending nearer are the constraint's own doing, as with `minItems`.
        same_place_in_last_round = -length % period - period
        if self._owed[-length] > self._owed[same_place_in_last_round]:
            return b""
        text = b"".join(content[ord(each)] for each in tokens[-period:])
        unit = text[: (text + text).find(text, 1)]  # the token `000` is three rounds
        num_asked = _ASKED_MARGIN * max(source.repeats_asked_for(unit) for source in self.sources)
        return text if text and self._repeats_over(int(num_asked * period * len(unit) / len(text)), period) else b""

    def _repeats_over(self, length: int, period: int) -> bool:
        """Whether the last `length` tokens have this period."""
        run = self._tokens[len(self._tokens) - length :]
        return len(self._tokens) >= length and run[period:] == run[:-period]
