"""Guides a reply through a pattern's token table, which is a state machine over tokens."""

import copy
from typing import Self

import numpy as np

from endstop.guidance.guide import Guide
from endstop.guidance.patterns.table import TokenTable
from endstop.guidance.run_on import RunOnDetector
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.bitmask import Bitmask, Mask

_MAX_FORCED_BYTES = 256
_MAX_BITMASKS = 16


class TableGuide(Guide):
    """A guide for a pattern or a choice that is small enough to have a token table.

    The table has each state's distance in tokens from a match, which makes closing exact. It needs no search, and after
    one refusal the mask has only tokens that fit the budget.
    """

    def __init__(
        self, table: TokenTable, info: TokenizerInfo, budget: float, state: int, run_on: RunOnDetector | None
    ) -> None:
        super().__init__(info, budget)
        self._table = table
        self._state = state
        self._run_on = run_on
        self._bitmasks: dict[int, Bitmask] = {}  # by state, since a reply often stays in one
        self._is_stuck = False  # the model has run on, so every token must now bring the end nearer
        self._is_closing = False  # a token has been refused at this position

    @property
    def is_complete(self) -> bool:
        return bool(self._table.distances[self._state] == 0)

    @property
    def required_tokens(self) -> float:
        return int(self._table.distances[self._state])

    def mask(self) -> Mask:
        token_ids, targets = self._table.moves(self._state)
        mask = np.zeros(self._info.vocab_size, np.bool_)
        if self._is_closing:
            token_ids = token_ids[self._table.distances[targets] < self._num_usable]
        mask[token_ids] = True
        mask[self._info.end_ids] = self.is_complete
        return mask

    def write_mask(self, words: Bitmask) -> None:
        if self._is_closing:
            super().write_mask(words)
            return
        if self._state not in self._bitmasks:
            if len(self._bitmasks) >= _MAX_BITMASKS:
                self._bitmasks.clear()
            super().write_mask(words)
            self._bitmasks[self._state] = words.copy()
        words[:] = self._bitmasks[self._state]

    def allows(self, token_id: int) -> bool:
        return not self._is_closing and self._table.target(self._state, token_id) is not None

    def fork(self) -> Self:
        other = super().fork()
        other._run_on = copy.copy(self._run_on)
        return other

    @property
    def _is_final(self) -> bool:
        return len(self._table.moves(self._state)[0]) == 0

    def _offer(self, token_id: int) -> bool:
        if self._take(token_id):
            return True
        if self._table.target(self._state, token_id) is not None:  # it matches the pattern, but the budget is too short
            self._mark([""])
        self._is_closing = True
        return False

    def _take(self, token_id: int) -> bool:
        target = self._table.target(self._state, token_id)
        if target is None or self._table.distances[target] >= self._num_usable:
            return False
        self._state, self._is_closing = target, False
        if self._run_on and not self._is_stuck:
            self._is_stuck = bool(self._run_on.add(token_id, int(self.required_tokens)))
        return True

    @property
    def _num_usable(self) -> float:
        return self.required_tokens if self._is_stuck else self._num_left

    def forced_tokens(self) -> list[int]:
        forced, state = self._forced_text()
        if not forced:
            return []
        token_ids, _ = self._table.moves(state)
        return self._info.settled_tokens(forced) if len(token_ids) else self._info.encode(forced)

    def likely_tokens(self) -> list[int]:
        return self._info.encode(self._forced_text()[0])

    def _forced_text(self) -> tuple[bytes, int]:
        """Returns the bytes that every match must continue with, and the state after them."""
        forced, state = b"", self._state
        while self._table.distances[state] and len(forced) < _MAX_FORCED_BYTES:
            token_ids, targets = self._table.moves(state)
            first_bytes = self._info.first_bytes[token_ids]
            shortest = self._info.lengths[token_ids].argmin()
            if self._info.lengths[token_ids[shortest]] > 1 or (first_bytes != first_bytes[0]).any():
                break
            forced, state = forced + bytes(first_bytes[:1]), targets[shortest]
        return forced, state
