"""Notices a model that has got stuck repeating itself, so that it need not spend a large budget first."""

from endstop.guidance.source_text import SourceText

MIN_BUDGET = 1024  # a reply with less is left to its budget

_MIN_TOKENS = 256  # in a run, and
_MIN_REPEATS = 8  # rounds of it
_ASKED_MARGIN = 1.25  # a model that was asked for some number of rounds counts badly
_CHECK_INTERVAL = 16  # tokens
_MATCHED_TOKENS = 64  # the end of the reply that is searched for, to find a period
_MAX_OWED = 0xFFFF


class RunOnDetector:
    """A reply's history, as strings with a character for each token, so that searching it is quick."""

    def __init__(self, sources: tuple[SourceText, ...], content: list[bytes]) -> None:
        """`sources` are the texts that may have asked for repetition. `content` has each token's bytes."""
        self._sources = sources
        self._content = content
        self._tokens = ""
        self._owed = ""  # the length of the ending after each token
        self._new_tokens = self._new_owed = ""  # since the last check, so that a token copies no long string

    def add(self, token_id: int, num_owed: int) -> bytes:
        """Notes the next token. Returns the text that the model is stuck on, or none."""
        self._new_tokens += chr(token_id)
        self._new_owed += chr(num_owed if num_owed < _MAX_OWED else _MAX_OWED)
        if len(self._new_tokens) < _CHECK_INTERVAL:
            return b""
        self._tokens, self._owed = self._tokens + self._new_tokens, self._owed + self._new_owed
        self._new_tokens = self._new_owed = ""
        return self._repeated_text() if len(self._tokens) >= _MIN_TOKENS else b""

    def _repeated_text(self) -> bytes:
        tokens, content = self._tokens, self._content
        earliest = len(tokens) - _MATCHED_TOKENS - len(tokens) // _MIN_REPEATS
        if (start := tokens.rfind(tokens[-_MATCHED_TOKENS:], earliest, -1)) < 0:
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
        num_asked = _ASKED_MARGIN * max(source.repeats_asked_for(unit) for source in self._sources)
        return text if text and self._repeats_over(int(num_asked * period * len(unit) / len(text)), period) else b""

    def _repeats_over(self, length: int, period: int) -> bool:
        """Whether the last `length` tokens have this period."""
        run = self._tokens[len(self._tokens) - length :]
        return len(self._tokens) >= length and run[period:] == run[:-period]
