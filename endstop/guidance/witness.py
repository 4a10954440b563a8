"""Closes a document within its budget by always holding a witness: a checked ending that fits the tokens left.

A token is taken only if there is a witness after it too. The witness's own next token always passes, so the guide is
never stuck. The check runs at every token, because one token can open a large required subtree.
"""

import os
from enum import Enum, auto
from typing import NamedTuple, Self

from endstop.errors import bad_constraint
from endstop.guidance.guide import Guide, Mask
from endstop.guidance.lexicon import Lexicon
from endstop.guidance.matcher import Matcher
from endstop.guidance.prefix import Prefix
from endstop.guidance.room import Room
from endstop.guidance.spelling import Spelling

_MAX_INVALID = 24  # refusals at one position, before the choice narrows to the witness
_MAX_TOO_LONG = 4
_NEAR_MISS = 12  # tokens over the budget, past which another ending will not do either
_MAX_RETHOUGHT_BYTES = 512  # a longer ending is not searched for a token's saving
_MAX_SEARCHED_BYTES = 32 << 10  # for one token: other requests wait meanwhile
_BYTES_PER_CANDIDATE = 256  # what trying one costs, besides its length
_LAST_STRETCH = 128  # tokens, within which a grammar no longer lets go of a witness
_PUNCTUATION = b'":,[]{}'


class Refusal(Enum):
    INVALID = auto()
    TOO_LONG = auto()


class Step(NamedTuple):
    prefix: Prefix
    witness: Spelling | None  # only a grammar goes without


class WitnessGuide(Guide):
    def __init__(self, lexicon: Lexicon, budget: float, matcher: Matcher, start: Step, keeps_room: bool = True) -> None:
        super().__init__(lexicon, budget)
        self._matcher = matcher
        self._prefix = start.prefix
        self._witness = start.witness if start.witness and start.witness.num_tokens <= budget else None
        self._keeps_room = keeps_room
        self._room = Room()
        self._plan_room(budget)
        self._mask: Mask | None = None
        self._refusals: list[Refusal] = []  # at this position
        self._wanted: bytes | None = None  # the model's choice, or what is left of it, if closing overruled it

    @property
    def is_complete(self) -> bool:
        return self._witness is not None and not self._witness.text

    def mask(self) -> Mask:
        if self._mask is None:
            self._mask = self._matcher.mask() & self._lexicon.is_content
            self._mask[self._lexicon.end_ids] = self.is_complete
            self._mask[self._half_separators(self._mask)] = False
            if not self._mask.any():
                self._mask[self._sure_tokens()] = True
        return self._mask

    def allows(self, token_id: int) -> bool:
        return not self._refusals and bool(self._lexicon.content[token_id]) and self._matcher.allows(token_id)

    def fork(self) -> Self:
        other = super().fork()
        other._matcher, other._refusals = self._matcher.fresh(), list(self._refusals)
        other._mask = None if self._mask is None else self._mask.copy()
        return other

    @property
    def _is_final(self) -> bool:
        return self._prefix.is_final or not self._lexicon.end_ids

    def forced_tokens(self) -> list[int]:
        return self._matcher.forced_tokens()

    def likely_tokens(self) -> list[int]:
        return self._lexicon.encode(self._matcher.forced_bytes())

    def _take(self, token_id: int) -> bool:
        step = self._try(token_id)
        if isinstance(step, Step):
            self._commit(token_id, step)
        return isinstance(step, Step)

    def _offer(self, token_id: int) -> bool:
        step = self._try(token_id)
        if isinstance(step, Step) and not self._leaves_room(token_id, step):
            step = Refusal.TOO_LONG
        if isinstance(step, Refusal):
            self._narrow(token_id, step)
            return False
        written = self._lexicon.content[token_id]
        if self._wanted is not None and (self._refusals or not written.startswith(self._wanted)):
            self._mark_overruled(self._wanted, written)
        self._commit(token_id, step)
        return True

    def _try(self, token_id: int) -> Step | Refusal:
        data = self._lexicon.content[token_id]
        if not data or (prefix := self._prefix.extend(data)) is None:
            return Refusal.INVALID
        if self._witness and self._witness.text.startswith(data):
            witness = self._spell(self._witness.text[len(data) :])
            if witness.is_possible and witness.num_tokens < self._num_left:
                return Step(prefix, witness)
        refusal, num_bytes = Refusal.INVALID, 0
        for witness in map(self._spell, prefix.candidates()):
            fits = witness.num_tokens < self._num_left
            if witness.is_possible and (fits or refusal is Refusal.INVALID) and prefix.is_ending(witness.text):
                if fits:
                    return Step(prefix, witness)
                refusal = Refusal.TOO_LONG
            num_bytes += len(witness.text) + _BYTES_PER_CANDIDATE
            is_hopeless = witness.num_tokens > self._num_left + _NEAR_MISS or len(witness.text) > _MAX_RETHOUGHT_BYTES
            if (refusal is Refusal.TOO_LONG and is_hopeless) or num_bytes > _MAX_SEARCHED_BYTES:
                break
        if not prefix.may_lack_ending:
            return refusal
        # A failed search proves nothing, and far from the end of the budget a later one may well succeed.
        can_wait = refusal is Refusal.INVALID and self._num_left > _LAST_STRETCH
        return Step(prefix, None) if self._witness is None or can_wait else Refusal.TOO_LONG

    def _leaves_room(self, token_id: int, step: Step) -> bool:
        if not (self._keeps_room and self._witness and step.witness):
            return True
        return (
            step.witness.num_tokens < self._witness.num_tokens
            or self._witness.text.startswith(self._lexicon.content[token_id])
            or self._room.allows(step.prefix.outlook(step.witness.text), self._num_left - 1 - step.witness.num_tokens)
        )

    def _plan_room(self, num_left: float) -> None:
        if self._witness:
            self._room = self._room.after(self._prefix.outlook(self._witness.text), num_left - self._witness.num_tokens)

    def _commit(self, token_id: int, step: Step) -> None:
        self._matcher.consume(token_id)
        self._prefix, self._witness = step
        self._plan_room(self._num_left - 1)
        self._mask, self._refusals = None, []
        # A token may be only the start of the one wanted, as `}` is of `},`. Then it is the next that overrules.
        wanted, written = self._wanted or b"", self._lexicon.content[token_id]
        self._wanted = wanted[len(written) :] or None if wanted.startswith(written) else None

    def _narrow(self, token_id: int, refusal: Refusal) -> None:
        lexicon, mask, data = self._lexicon, self.mask(), self._lexicon.content[token_id]
        self._refusals.append(refusal)
        is_last_try = len(self._refusals) >= _MAX_INVALID or self._refusals.count(Refusal.TOO_LONG) >= _MAX_TOO_LONG
        is_last_try &= self._witness is not None
        if refusal is Refusal.TOO_LONG or is_last_try:
            self._wanted = data if self._wanted is None else self._wanted
            if self.is_complete:
                self._mark([""])
        mask[token_id] = False
        if is_last_try or (refusal is Refusal.TOO_LONG and self.is_complete):
            mask[:] = False
        elif (
            refusal is Refusal.TOO_LONG and self._witness
        ):  # the model still chooses how to close, and what comes after
            mask &= lexicon.first_bytes == self._witness.text[0]
        elif data and self._prefix.extend(data[:1]) is None:
            mask &= lexicon.first_bytes != data[0]
        if refusal is Refusal.TOO_LONG or not mask.any():
            mask[self._sure_tokens()] = True

    def _half_separators(self, mask: Mask) -> list[int]:
        """Tokens that take less of a forced run of punctuation than another does, as `":` does of `":"`.

        A model picks one to write a space next. With that masked too, its best choice is often an empty value.
        """
        forced = self._matcher.forced_bytes()
        if forced.strip(_PUNCTUATION):
            return []
        return [token_id for token_id in self._lexicon.speller.openings(forced) if mask[token_id]][:-1]

    def _sure_tokens(self) -> list[int]:
        """Those that follow the witness and leave enough for the rest of it."""
        if self._witness is None:
            raise bad_constraint("The grammar has reached a point where no token of this model's can continue it.")
        text, content = self._witness.text, self._lexicon.content
        rests = {each: self._spell(text[len(content[each]) :]) for each in self._lexicon.speller.openings(text)}
        sure = [token_id for token_id, rest in rests.items() if rest.is_possible and rest.num_tokens < self._num_left]
        return sure if text else self._lexicon.end_ids

    def _spell(self, text: bytes) -> Spelling:
        return self._witness if self._witness and self._witness.text == text else self._lexicon.speller.spell(text)

    def _mark_overruled(self, wanted: bytes, written: bytes) -> None:
        """Bytes that the model wanted too, or that were forced, are none of closing's doing."""
        start = max(len(os.path.commonprefix([wanted, written])), len(self._matcher.forced_bytes()))
        if start < len(written) and (prefix := self._prefix.extend(written[:start])):
            self._mark(prefix.overruled(wanted[start:], written[start:]))
