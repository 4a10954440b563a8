"""The reply state machine: a guide that takes a reply through its phases, and says which part each byte is in."""

from typing import Self

from endstop.formats.call_phases import BetweenCalls
from endstop.formats.phase_graph import PhaseGraph
from endstop.formats.phases import Document, FreeText, TokenEffects
from endstop.guidance.guide import Guide
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.bitmask import Bitmask, Mask
from endstop.protocol.messages import Segment

_FEW_REFUSALS = 4  # in free text. After more, tokens that begin as a refused one did are left out too.


class ReplyGuide(Guide):
    """Guides a reply that may have thinking or tool calls, all within one budget."""

    def __init__(self, info: TokenizerInfo, budget: float, graph: PhaseGraph) -> None:
        super().__init__(info, budget)
        self._phase = graph.start.begin(budget)
        self._position = 0
        self._refused: tuple[int, ...] = ()  # at this position
        self._segments: list[Segment] = []
        self._fallback: str | None = None

    @property
    def is_complete(self) -> bool:
        return self._phase.may_end

    @property
    def is_finished(self) -> bool:
        return self._has_ended or self._phase.is_final or (self._num_left == 0 and self._phase.is_whole)

    @property
    def may_be_prolonged(self) -> bool:
        return not isinstance(self._phase, BetweenCalls)

    @property
    def fallback(self) -> str | None:
        return self._fallback

    @property
    def required_tokens(self) -> float:
        return self._phase.required_tokens()

    def set_budget(self, num_left: float) -> float:
        granted = super().set_budget(num_left)
        self._phase = self._phase.with_budget(granted, self._position)
        return granted

    def pop_segments(self) -> list[Segment]:
        """Returns the segments that have been settled since the last call."""
        segments, self._segments = self._segments, []
        return segments

    def flush(self) -> None:
        """Settles the text that was held back as a possible marker. Call it once, when the reply is over."""
        self._phase.flush(effects := TokenEffects(self._position, is_sampled=False))
        self._segments += effects.segments

    def mask(self) -> Mask:
        info, refused = self._info, list(self._refused)
        mask = self._phase.mask(info, self._num_left, bool(refused))
        mask[refused] = False
        if isinstance(self._phase, FreeText) and len(refused) > _FEW_REFUSALS:
            for first_byte in info.first_bytes[refused]:
                mask &= info.first_bytes != first_byte
        mask[info.end_ids] = self.is_complete
        return mask

    def write_mask(self, words: Bitmask) -> None:
        if self._refused:
            super().write_mask(words)
        else:
            self._phase.write_mask(words, self._info, self._num_left)

    def allows(self, token_id: int) -> bool:
        return not self._refused and not self._info.is_end(token_id) and self._phase.allows(token_id)

    def take_forced(self, limit: int) -> list[int]:
        taken: list[int] = []
        while len(taken) < limit and (more := super().take_forced(limit - len(taken))):  # each phase has its own
            taken += more
        return taken

    def fork(self) -> Self:
        other = super().fork()
        other._phase, other._segments = self._phase.fork(), list(self._segments)
        return other

    def forced_tokens(self) -> list[int]:
        return self._phase.forced_tokens()

    def likely_tokens(self) -> list[int]:
        return self._phase.guide.likely_tokens() if isinstance(self._phase, Document) else []

    @property
    def _is_final(self) -> bool:
        return self._phase.is_final

    def _spend(self) -> None:
        self._num_left -= 1  # a document's own guide knows whether the budget cut it

    def _offer(self, token_id: int) -> bool:
        is_taken = self._step(token_id, is_sampled=True)
        if not is_taken:
            self._refused += (token_id,)
        return is_taken

    def _take(self, token_id: int) -> bool:
        return self._step(token_id, is_sampled=False)

    def _step(self, token_id: int, is_sampled: bool) -> bool:
        effects = TokenEffects(self._position, is_sampled)
        following = self._phase.step(token_id, self._num_left, effects)
        self._mark(effects.closed_at)
        if isinstance(self._phase, Document):
            self._fallback = self._fallback or self._phase.guide.fallback
        if following is None:
            return False
        self._phase, self._position, self._refused = following.entered(effects), self._position + 1, ()
        self._segments += effects.segments
        return True
