"""Finds stop strings in text that arrives in pieces."""

from collections.abc import Sequence

from endstop.formats.markers import partial_match


class StopMatcher:
    """Ends at the stop string that is completed first, wherever the pieces happen to be cut.

    Text that may turn out to begin a stop string is held back, so what has been released is never retracted.
    """

    def __init__(self, stops: Sequence[str], include_stop: bool) -> None:
        self._stops = stops
        self._include_stop = include_stop
        self._held = ""
        self.has_stopped = False
        self.stop_string: str | None = None

    def add(self, piece: str, may_stop: bool = True) -> str:
        """Returns the text that can now be released. With `may_stop` off, a stop string that ends here is ignored."""
        text = self._held + piece
        matches = [
            (start + len(stop), start)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if matches:
            end, start = min(matches)
            self._held, self.has_stopped = "", True
            self.stop_string = text[start:end]
            return text[: end if self._include_stop else start]
        cut = min((partial_match(text, stop) for stop in self._stops), default=len(text))
        self._held = text[cut:]
        return text[:cut]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
