"""Closes a document within its budget by always holding a witness: a checked ending that fits the tokens left.

A token is taken only if there is a witness after it too. The witness's own next token always passes, so the guide is
never stuck. The check runs at every token, because one token can open a large required subtree.

Far from the end of the budget, that check is cheap: if the parser knows an ending that is sure to fit and to leave the
whole reserve, nothing is searched for or counted. A witness is found again when one is needed.
"""

import copy
import math
import os
from enum import Enum, auto
from itertools import accumulate, chain, islice
from typing import Protocol, Self

import numpy as np

from endstop.guidance.guide import Guide
from endstop.guidance.parser_state import ParserState
from endstop.guidance.reserve import TokenReserve
from endstop.guidance.run_on import RunOnDetector
from endstop.guidance.spelling import LONGEST_PIECE, UNSPELLABLE, Spelling
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.bitmask import Bitmask, Mask, set_bits, unpack
from endstop.protocol.errors import bad_constraint

_MAX_REFUSALS = 24  # refusals at one position, before the choice narrows to the witness
_MAX_TOO_LONG = 4  # the same limit, for the refusals that are due to the budget
_MAX_EXCESS_TOKENS = 12  # if an ending is further over the budget than this, another is unlikely to fit either
_MAX_OPTIMISED_BYTES = 512  # if a longer ending does not fit, no search is made for one that saves a few tokens
_MAX_SEARCHED_BYTES = 32 << 10  # of candidate endings for one token: other requests wait meanwhile
_BYTES_PER_CANDIDATE = 256  # the fixed cost of trying a candidate, counted on top of its length
_LAST_STRETCH = 128  # with this few tokens left, a grammar that has a witness refuses any token that would lose it
_MAX_BLIND_REFUSALS = 60  # at one position with no witness, before the reply is given up
_MOST_PER_BYTE = 7  # of an ending: a token to write it, and its part of `ParserState.most_wanted`
_MARGIN = 24  # tokens, for a value that has yet to begin
_SUFFIX_MARGIN = 2 * LONGEST_PIECE  # the most by which a part of an ending can measure more than the whole
_NO_RESERVE = TokenReserve()


class Refusal(Enum):
    INVALID = auto()
    TOO_LONG = auto()
    RESPELT = auto()  # the same values may be written, but not with this token


# The state after a token, and its witness. There is none while the budget is ample, or if a grammar lacks one.
Step = tuple[ParserState, Spelling | None]


class MaskSource(Protocol):
    """What a `WitnessGuide` needs of a `Matcher`."""

    @property
    def fallback(self) -> str | None: ...
    def fork(self) -> Self: ...
    def write_mask(self, words: Bitmask, among: Bitmask) -> bool: ...
    def allows(self, token_id: int) -> bool: ...
    def forced_bytes(self) -> bytes: ...
    def forced_tokens(self) -> list[int]: ...
    def consume(self, token_id: int) -> None: ...


class WitnessGuide(Guide):
    """A guide for a schema, a grammar, or a pattern that has no token table.

    llguidance computes the masks, which may allow too much. A `ParserState` then checks each sampled token exactly.
    """

    def __init__(
        self,
        info: TokenizerInfo,
        budget: float,
        matcher: MaskSource,
        state: ParserState,
        witness: Spelling | None,
        keeps_reserve: bool,
        run_on: RunOnDetector | None,
    ) -> None:
        super().__init__(info, budget)
        self._matcher = matcher
        self._state = state
        self._witness = witness if witness and witness.num_tokens <= budget else None
        self._keeps_reserve = keeps_reserve
        self._run_on = run_on
        self._stuck_depth: int | None = None  # the model has run on, and values that deep are being closed
        self._reserve = _NO_RESERVE
        self._most_reserved = math.inf  # lower while a deadline cuts the budget
        self._update_reserve(budget)
        self._last_measured = b"", 0  # an ending, and a budget that is ample for it
        self._mask: Mask | None = None
        self._refusals: list[Refusal] = []  # at this position
        self._wanted: bytes | None = None  # the unwritten bytes of the model's choice, if closing overruled it

    @property
    def fallback(self) -> str | None:
        return self._matcher.fallback

    @property
    def is_complete(self) -> bool:
        return self._witness is not None and not self._witness.text

    @property
    def required_tokens(self) -> float:
        self._find_witness()
        return self._witness.num_tokens if self._witness else 0

    def set_budget(self, num_left: float) -> float:
        granted = super().set_budget(num_left)
        self._most_reserved = granted - self.required_tokens
        return granted

    def mask(self) -> Mask:
        if self._mask is None:
            self.write_mask(words := np.empty(self._info.num_words, np.int32))
            self._mask = unpack(words, self._info.vocab_size)
        return self._mask

    def write_mask(self, words: Bitmask) -> None:
        if self._mask is not None:  # a refusal may have narrowed it
            super().write_mask(words)
            return
        candidates = self._candidate_tokens()
        has_tokens = self._matcher.write_mask(words, candidates) and candidates is self._info.content_bits
        if self._state.named_tokens:
            set_bits(words, (each for each in self._state.named_tokens if not self._info.is_end(each)))
        if self.is_complete:
            words |= self._info.end_bits
        if not (has_tokens or words.any()):
            set_bits(words, self._witness_tokens())

    def allows(self, token_id: int) -> bool:
        return not self._refusals and bool(self._info.content[token_id]) and self._matcher.allows(token_id)

    def fork(self) -> Self:
        other = super().fork()
        other._matcher, other._refusals = self._matcher.fork(), list(self._refusals)
        other._run_on = copy.copy(self._run_on)
        other._mask = None if self._mask is None else self._mask.copy()
        return other

    @property
    def _is_final(self) -> bool:
        return self._state.is_final or not self._info.end_ids

    def forced_tokens(self) -> list[int]:
        return self._matcher.forced_tokens()

    def likely_tokens(self) -> list[int]:
        return self._info.encode(self._forced_text())

    def _candidate_tokens(self) -> Bitmask:
        """Returns the tokens from which the matcher chooses."""
        return self._info.content_bits

    def _forced_text(self) -> bytes:
        return self._matcher.forced_bytes()

    def _take(self, token_id: int) -> bool:
        step = self._try(token_id)
        if isinstance(step, Refusal):
            return False
        self._commit(token_id, step)
        return True

    def _offer(self, token_id: int) -> bool:
        step = self._judge(token_id)
        if isinstance(step, Refusal):
            self._find_witness()
            self._narrow(token_id, step)
            return False
        written = self._info.content[token_id]
        if self._wanted is not None and (self._refusals or not written.startswith(self._wanted)):
            self._mark_overruled(self._wanted, written)
        self._commit(token_id, step)
        return True

    def _judge(self, token_id: int) -> Step | Refusal:
        """Like `_try`, for the model's own choice, which must also spare the reserve and not run on."""
        step = self._try(token_id)
        if isinstance(step, Refusal) or step[1] is None or self._can_afford(token_id, *step):
            return step
        return Refusal.TOO_LONG

    def _try(self, token_id: int) -> Step | Refusal:
        """Returns the state and the witness after the token, or why it is refused. The guide stays where it is."""
        data = self._info.content[token_id]
        if (state := self._state.extend_token(token_id, data)) is None:
            return Refusal.INVALID
        if self._is_budget_ample(state):
            return state, None
        if self._witness is None and state.exact_ending == b"" and state.is_ending(b""):
            return state, self._spell(b"")
        self._find_witness()
        if (rest := self._rest_of_witness(data)) is not None:
            witness = self._spell(rest)
            if witness.is_possible and witness.num_tokens < self._num_left and (rest or state.is_ending(b"")):
                return state, witness
        refusal, num_bytes = Refusal.INVALID, 0
        for witness in map(self._spell, state.candidates()):
            fits = witness.num_tokens < self._num_left
            if witness.is_possible and (fits or refusal is Refusal.INVALID) and state.is_ending(witness.text):
                if fits:
                    return state, witness
                refusal = Refusal.TOO_LONG
            num_bytes += len(witness.text) + _BYTES_PER_CANDIDATE
            is_hopeless = (
                witness.num_tokens > self._num_left + _MAX_EXCESS_TOKENS or len(witness.text) > _MAX_OPTIMISED_BYTES
            )
            if (refusal is Refusal.TOO_LONG and is_hopeless) or num_bytes > _MAX_SEARCHED_BYTES:
                break
        if not state.may_lack_ending:
            return refusal
        # A failed search proves nothing, and far from the end of the budget a later one may well succeed.
        can_wait = refusal is Refusal.INVALID and self._num_left > _LAST_STRETCH
        return (state, None) if self._witness is None or can_wait else Refusal.TOO_LONG

    def _is_budget_ample(self, state: ParserState) -> bool:
        """Whether a token that leads to this state is sure to leave enough for an ending and the whole reserve."""
        ending = state.exact_ending
        if not ending or self._stuck_depth is not None:
            return False
        longer, need = self._last_measured
        if need + _SUFFIX_MARGIN < self._num_left and longer.endswith(ending):
            return True
        speller, need = self._info.speller, _MOST_PER_BYTE * len(ending) + _MARGIN
        if need >= self._num_left or not speller.has_each_byte(ending):
            need = speller.at_most(ending) + state.most_wanted(ending) + _MARGIN
        if need >= min(self._num_left, UNSPELLABLE):
            return False
        self._last_measured = ending, need
        return True

    def _find_witness(self) -> None:
        """Works out the witness and the reserve, if the last token was taken without them."""
        state = self._state
        if self._witness is not None or not state.exact_ending:
            return
        for witness in map(self._spell, chain(islice(state.candidates(), 1), [state.exact_ending])):
            if witness.is_possible and witness.num_tokens <= self._num_left and state.is_ending(witness.text):
                self._witness, self._reserve = witness, _NO_RESERVE
                self._update_reserve(self._num_left)
                return

    def _rest_of_witness(self, data: bytes) -> bytes | None:
        """Returns what is left of the witness after a token, or None if the token strays."""
        if data and self._witness and self._witness.text.startswith(data):
            return self._witness.text[len(data) :]
        return None

    def _can_afford(self, token_id: int, state: ParserState, witness: Spelling | None) -> bool:
        """A token that shortens or follows the witness always passes. Any other must leave the reserve whole."""
        if not (self._witness and witness):
            return True
        data = self._info.content[token_id]
        if witness.num_tokens < self._witness.num_tokens or (data and self._witness.text.startswith(data)):
            return True
        if self._stuck_depth is not None:
            return False
        num_spare = self._num_left - 1 - witness.num_tokens
        reserve = self._reserve.within(self._most_reserved)
        return not self._keeps_reserve or reserve.allows(state.pending_values(witness.text), num_spare)

    def _watch_for_run_on(self, detector: RunOnDetector, token_id: int) -> None:
        """Has the value in which the model repeats itself closed. The model is free again after that value."""
        if self._stuck_depth is not None and self._state.depth < self._stuck_depth:
            self._stuck_depth = None
        ending = self._witness.text if self._witness else self._state.exact_ending
        if ending is not None and (text := detector.add(token_id, len(ending))) and self._stuck_depth is None:
            states = accumulate(text, lambda state, byte: state.extend(bytes([byte])) or state, initial=self._state)
            self._stuck_depth = min(state.depth for state in states)

    def _update_reserve(self, num_left: float) -> None:
        if self._witness:
            pending = self._state.pending_values(self._witness.text)
            self._reserve = self._reserve.after(pending, num_left - self._witness.num_tokens)

    def _commit(self, token_id: int, step: Step) -> None:
        self._state, self._witness = step
        if not self._state.is_unmoved:
            self._matcher.consume(token_id)
        if self._witness:
            self._update_reserve(self._num_left - 1)
        if self._run_on:
            self._watch_for_run_on(self._run_on, token_id)
        self._mask, self._refusals = None, []
        if self._wanted is None:
            return
        # A token may be only the start of the one wanted, as `}` is of `},`. Then it is the next that overrules.
        wanted, written = self._wanted, self._info.content[token_id]
        if wanted.startswith(written):
            self._wanted = wanted[len(written) :] or None
        else:
            self._wanted = None

    def _narrow(self, token_id: int, refusal: Refusal) -> None:
        """Takes a refused token out of the mask, with those that would be refused for the same reason."""
        info, mask, data = self._info, self.mask(), self._info.content[token_id]
        self._refusals.append(refusal)
        is_last_try = len(self._refusals) >= _MAX_REFUSALS or self._refusals.count(Refusal.TOO_LONG) >= _MAX_TOO_LONG
        is_last_try &= self._witness is not None
        if self._witness is None and len(self._refusals) > _MAX_BLIND_REFUSALS:
            mask[:] = False
        if refusal is Refusal.TOO_LONG or is_last_try:
            if self._wanted is None:
                self._wanted = data
            if self.is_complete:
                self._mark([""])
        mask[token_id] = False
        if is_last_try or (refusal is Refusal.TOO_LONG and self.is_complete):
            mask[:] = False
        elif refusal is Refusal.TOO_LONG and self._witness:
            # The model still chooses how to close, and what comes after.
            mask &= info.first_bytes == self._witness.text[0]
        elif data and self._state.extend(data[:1]) is None:
            mask &= info.first_bytes != data[0]
        if refusal is Refusal.TOO_LONG or not mask.any():
            mask[self._witness_tokens()] = True

    def _witness_tokens(self) -> list[int]:
        """Returns the tokens that begin the witness and leave enough budget for the rest of it."""
        self._find_witness()
        if self._witness is None:
            raise bad_constraint("The grammar has reached a point where no token of this model's can continue it.")
        text = self._witness.text
        rests = {each: self._spell(rest) for each, rest in self._info.speller.continuations(text).items()}
        fitting = [each for each, rest in rests.items() if rest.is_possible and rest.num_tokens < self._num_left]
        return fitting if text else self._info.end_ids

    def _spell(self, text: bytes) -> Spelling:
        return self._witness if self._witness and self._witness.text == text else self._info.speller.spell(text)

    def _mark_overruled(self, wanted: bytes, written: bytes) -> None:
        """Adds to `closed_at` the values that changed. Bytes that were forced, or wanted too, do not count."""
        start = max(len(os.path.commonprefix([wanted, written])), len(self._forced_text()))
        if start < len(written) and (state := self._state.extend(written[:start])):
            self._mark(state.overruled(wanted[start:], written[start:]))
