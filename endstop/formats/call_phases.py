"""The phases that only tool calls have."""

from dataclasses import dataclass, replace

from endstop.formats.literals import FormatSpeller
from endstop.formats.markers import SPACE
from endstop.formats.patterns import consume
from endstop.formats.phases import Document, Phase, TokenEffects, Transition, Unmasked, after, choose
from endstop.guidance.arguments.guide import TranslatingGuide
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.bitmask import Bitmask, Mask

_LONGEST_PAUSE = 64  # bytes of white space between two calls


@dataclass(frozen=True)
class BetweenCalls(Unmasked):
    """Follows a call. The model is free, so that no mask pushes it into another call. Any other text ends the reply."""

    speller: FormatSpeller
    markers: list[tuple[bytes, list[Transition]]]  # what is left of each, without its white space, and where it leads
    num_spaces: int = 0
    is_final = False

    def step(self, token_id: int, left: float, effects: TokenEffects) -> Phase:
        return self.follow(self.speller.text_of(token_id), left - 1)

    def follow(self, data: bytes, left: float) -> Phase:
        markers, num_spaces = self.markers, self.num_spaces
        for index, byte in enumerate(data):
            if byte in SPACE:
                num_spaces += 1
                continue
            rests = ((consume(marker, bytes([byte])), transitions) for marker, transitions in markers)
            markers = [(rest[0], transitions) for rest, transitions in rests if rest]
            if reached := [each for marker, transitions in markers if not marker for each in transitions]:
                return choose(self.speller, after(data[index + 1 :], reached), left) or Phase()
        is_alive = markers and num_spaces < _LONGEST_PAUSE
        return replace(self, markers=markers, num_spaces=num_spaces) if is_alive else Phase()


@dataclass(frozen=True)
class EmptyCall(Phase):
    """A call whose format has said that it has no arguments."""

    tool: str
    following: Phase

    def entered(self, effects: TokenEffects) -> Phase:
        effects.emit("arguments", b"{}", self.tool, ends_call=True)
        return self.following


@dataclass
class TranslatedDocument(Document):
    """A call's arguments under a `TranslatingGuide`. A token may lie partly within them, at either end."""

    guide: TranslatingGuide

    def mask(self, info: TokenizerInfo, left: float, has_refused: bool) -> Mask:
        return self.guide.mask().copy()

    def write_mask(self, words: Bitmask, info: TokenizerInfo, left: float) -> None:
        self.guide.write_mask(words)

    def step(self, token_id: int, left: float, effects: TokenEffects) -> Phase | None:
        data = self.speller.text_of(token_id)
        if self.guide.length_within(data) < len(data):
            return self.fork().read(data, left - 1, effects)
        is_taken = self._take(token_id, effects)
        self._report(token_id if is_taken else None, effects)
        return self._following(b"", left - 1) if is_taken else None

    def read(self, data: bytes, left: float, effects: TokenEffects) -> Phase | None:
        length = self.guide.length_within(data)
        if not self.guide.take_part(data[:length]):
            return None
        self._report(0, effects)
        return self._following(data[length:], left)

    def _following(self, rest: bytes, left: float) -> Phase:
        return self.then(rest, left) if self.then and self.guide.is_finished else self

    def _text_of(self, taken_id: int) -> bytes:
        return self.guide.pop_written()
