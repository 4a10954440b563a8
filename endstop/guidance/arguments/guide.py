"""Guides text that a parser translates into JSON as it is written.

llguidance has no grammar for such text, so the model samples freely and the parser judges. Only after a refusal is a
mask worked out. Sampling again under it gives each token the chance that it would have had under that mask at first.
"""

from collections import deque
from typing import Self

from endstop.guidance.parser_state import ParserState
from endstop.guidance.run_on import RunOnDetector
from endstop.guidance.spelling import Spelling
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.guidance.witness import Refusal, Step, WitnessGuide
from endstop.protocol.bitmask import Bitmask

_MAX_WALKED_BYTES = 640  # for one mask. Past that it allows too much, which costs only another refusal.


class Translation(ParserState):
    """A parser state that also says what its last text came to in JSON."""

    written: bytes


class _AnyToken:
    """Takes the place of llguidance's matcher, and allows everything."""

    fallback: str | None = None

    def fork(self) -> Self:
        return self

    def write_mask(self, words: Bitmask, among: Bitmask) -> bool:
        words[:] = among
        return True

    def allows(self, token_id: int) -> bool:
        return True

    def forced_bytes(self) -> bytes:
        return b""

    def forced_tokens(self) -> list[int]:
        return []

    def consume(self, token_id: int) -> None:
        pass


class TranslatingGuide(WitnessGuide):
    """A `WitnessGuide` for a `Translation`."""

    _state: Translation

    def __init__(
        self,
        info: TokenizerInfo,
        budget: float,
        state: Translation,
        witness: Spelling | None,
        run_on: RunOnDetector | None,
    ) -> None:
        super().__init__(info, budget, _AnyToken(), state, witness, True, run_on)
        self._written = b""

    def pop_written(self) -> bytes:
        """Returns the JSON that has been settled since the last call."""
        written, self._written = self._written, b""
        return written

    def length_within(self, data: bytes) -> int:
        """Returns how many of a token's bytes the text would take: all, unless it ends within the token."""
        if self._state.extend(data):
            return len(data)
        states = (self._state.extend(data[:length]) for length in range(1, len(data)))
        return next((length for length, state in enumerate(states, 1) if state and state.is_final), len(data))

    def take_part(self, data: bytes) -> bool:
        """Takes the part of a token that lies within the text. After False, the guide is of no more use."""
        token_ids = list(self._info.speller.tokens(data))
        self._num_left += len(token_ids) - 1
        return bool(token_ids) and all(map(self.take, token_ids))

    def _commit(self, token_id: int, step: Step) -> None:
        super()._commit(token_id, step)
        self._written += self._state.written

    def _narrow(self, token_id: int, refusal: Refusal) -> None:
        if refusal is Refusal.INVALID and Refusal.INVALID not in self._refusals:
            self._drop_dead_ends()
        super()._narrow(token_id, refusal)

    def _drop_dead_ends(self) -> None:
        """Walks the vocabulary's trie breadth first, and masks each branch after which the parser sees no ending."""
        speller, mask, num_walked = self._info.speller, self.mask(), 0
        branches = deque([(b"", self._state)])
        while branches and num_walked < _MAX_WALKED_BYTES:
            text, state = branches.popleft()
            for byte in speller.next_bytes(text):
                num_walked += 1
                following = state.extend(byte)
                if not following or not (following.may_lack_ending or any(True for _ in following.candidates())):
                    mask[speller.extensions(text + byte)] = False
                elif not following.is_final:
                    branches.append((text + byte, following))
