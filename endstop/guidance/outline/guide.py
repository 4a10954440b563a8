"""The guide for a reply that has an outline."""

from typing import Self

from endstop.guidance.guide import Guide, Mask
from endstop.guidance.lexicon import Lexicon
from endstop.guidance.outline.phases import Document, Next, Prose

_FEW_REFUSALS = 4  # in free text. After more, those that begin as a refused token did are left out too.


class OutlineGuide(Guide):
    def __init__(self, lexicon: Lexicon, budget: float, start: Next) -> None:
        super().__init__(lexicon, budget)
        self._phase = start.begin(budget)
        self._refused: tuple[int, ...] = ()  # at this position

    @property
    def is_complete(self) -> bool:
        return self._phase.may_end

    @property
    def is_finished(self) -> bool:
        return self._has_ended or self._phase.is_final or (self._num_left == 0 and self._phase.is_whole)

    def mask(self) -> Mask:
        lexicon, refused = self._lexicon, list(self._refused)
        mask = self._phase.mask(lexicon, self._num_left, len(refused))
        mask[refused] = False
        if isinstance(self._phase, Prose) and len(refused) > _FEW_REFUSALS:
            for first_byte in lexicon.first_bytes[refused]:
                mask &= lexicon.first_bytes != first_byte
        mask[lexicon.end_ids] = self.is_complete
        return mask

    def allows(self, token_id: int) -> bool:
        return not self._refused and not self._lexicon.is_end(token_id) and self._phase.allows(token_id)

    def take_forced(self, limit: int) -> list[int]:
        taken: list[int] = []
        while len(taken) < limit and (more := super().take_forced(limit - len(taken))):  # each phase has its own
            taken += more
        return taken

    def fork(self) -> Self:
        other = super().fork()
        other._phase = self._phase.fork()
        return other

    def forced_tokens(self) -> list[int]:
        return self._phase.forced(self._lexicon)

    def likely_tokens(self) -> list[int]:
        return self._phase.guide.likely_tokens() if isinstance(self._phase, Document) else []

    @property
    def _is_final(self) -> bool:
        return self._phase.is_final

    def _spend(self) -> None:
        self._num_left -= 1
        if isinstance(self._phase, Document):
            self._mark(self._phase.marks())

    def _offer(self, token_id: int) -> bool:
        closed_at: list[str] = []
        is_taken = self._step(token_id, closed_at)
        self._mark(closed_at)
        self._refused += () if is_taken else (token_id,)
        return is_taken

    def _take(self, token_id: int) -> bool:
        return self._step(token_id, None)

    def _step(self, token_id: int, closed_at: list[str] | None) -> bool:
        if phase := self._phase.step(token_id, self._num_left, closed_at):
            self._phase, self._refused = phase, ()
        return phase is not None
