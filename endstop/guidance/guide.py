"""The interface between a constraint and a decoding loop."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any, Self

import numpy as np

from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.bitmask import Bitmask, Mask, pack

_INT32 = np.dtype(np.int32)


class Guide(ABC):
    """Holds one reply to a constraint, and closes it within a budget of tokens.

    A decoding loop samples under `mask` and calls `accept`, and samples again if the token is refused.

    The mask ignores the budget until a token is refused. So a reply that fits is sampled just as it would be with no
    budget, and a refusal shows exactly where the model wanted something else.

    Between tokens, the state depends only on the constraint, the budget and the tokens so far. So a new guide can catch
    up with a reply that another one began.
    """

    def __init__(self, info: TokenizerInfo, budget: float) -> None:
        self._info = info
        self._num_left = budget
        self._has_ended = False
        self._closed_at: dict[str, None] = {}

    @property
    @abstractmethod
    def is_complete(self) -> bool:
        """Whether the text so far is a whole document. It may still go on, as `12` may to `123`."""

    @property
    def is_finished(self) -> bool:
        """Whether the reply is over: it is complete, and it has ended, cannot go on or has no budget left."""
        return self._has_ended or (self.is_complete and (self._num_left == 0 or self._is_final))

    @property
    def may_be_prolonged(self) -> bool:
        """Whether the end token may be held off here, as for `min_tokens`, without making the model invent a call."""
        return True

    @property
    def closed_at(self) -> list[str]:
        """The JSON pointers of the values that the guide has cut short or filled in. "" is the whole reply."""
        return list(self._closed_at)

    @property
    def fallback(self) -> str | None:
        """Why the masks allow more than they should, if llguidance has passed a limit. `accept` is still exact."""
        return None

    @property
    @abstractmethod
    def required_tokens(self) -> float:
        """A number of further tokens that is enough to make the document whole."""

    def set_budget(self, num_left: float) -> float:
        """Changes the number of tokens left, as a deadline may. Returns it, raised if need be to `required_tokens`."""
        self._num_left = max(num_left, self.required_tokens)
        return self._num_left

    @abstractmethod
    def mask(self) -> Mask:
        """Returns the tokens worth sampling. It is never empty, and each refusal narrows it. Do not change it."""

    def fill_bitmask(self, row: Any) -> None:
        """Writes the mask into `row`, a numpy array or CPU tensor of int32, as llguidance and xgrammar do.

        Once the reply is finished, only the end tokens are set.
        """
        words, num_words = np.asarray(row), self._info.num_words
        if words.dtype is not _INT32 or words.shape != (num_words,):
            if words.dtype != _INT32 or words.ndim != 1 or len(words) < num_words:
                raise ValueError(f"The row is {words.dtype}{[*words.shape]}, but must be int32[{num_words}] or longer.")
            words[num_words:] = 0
            words = words[:num_words]
        if self.is_finished:
            words[:] = self._info.end_bits
        else:
            self.write_mask(words)

    def write_mask(self, words: Bitmask) -> None:
        """Writes `mask` into exactly as many words as it needs. A subclass may get there without the booleans."""
        words[:] = pack(self.mask())

    @abstractmethod
    def allows(self, token_id: int) -> bool:
        """Tests one token without computing the mask. True means that the mask has it; after False, ask the mask."""

    def accept(self, token_id: int) -> bool:
        """Takes the token that the model sampled. False means that it is refused, and the next mask is narrower."""
        token_id = int(token_id)
        if token_id in self._info.end_ids:
            self._has_ended = self.is_complete
            return self._has_ended
        if self._has_ended or self._num_left <= 0 or not 0 <= token_id < self._info.vocab_size:
            return False
        if is_taken := self._offer(token_id):
            self._spend()
        return is_taken

    def take(self, token_id: int) -> bool:
        """Takes a token that is forced or replayed, if the document can still be closed after it.

        Unlike `accept`, it keeps no reserve for later values, and a refusal changes nothing.
        """
        if is_taken := self._take(token_id):
            self._spend()
        return is_taken

    def take_forced(self, limit: int) -> list[int]:
        """Takes and returns up to `limit` tokens of text that the constraint forces, split as the model would."""
        if self.is_finished:
            return []
        taken = []
        for token_id in self.forced_tokens()[:limit]:
            if not self.take(token_id):
                break
            taken.append(token_id)
        return taken

    def replay(self, token_ids: Iterable[int]) -> None:
        """Catches up with the tokens that another guide took."""
        for token_id in token_ids:
            if self._info.is_end(token_id) and self.is_complete:
                self._has_ended = True
            elif not self.take(token_id):
                raise ValueError(f"The token {token_id} does not continue the constraint.")

    def fork(self) -> Self:
        """Returns an independent guide at the same position. To roll back, drop it."""
        other = copy.copy(self)
        other._closed_at = dict(self._closed_at)
        return other

    @abstractmethod
    def forced_tokens(self) -> list[int]:
        """Returns the tokens that `take_forced` would try."""

    @abstractmethod
    def likely_tokens(self) -> list[int]:
        """Returns a draft of all the forced text, even its last token, which the model may join to what follows."""

    def _mark(self, pointers: Iterable[str]) -> None:
        self._closed_at.update(dict.fromkeys(pointers))

    def _spend(self) -> None:
        self._num_left -= 1
        if self._num_left == 0 and self.is_complete and not self._is_final:
            self._mark([""])  # the model had no token left with which to say that it was done

    @property
    @abstractmethod
    def _is_final(self) -> bool:
        """Whether nothing can follow the text so far."""

    @abstractmethod
    def _offer(self, token_id: int) -> bool:
        """Takes the model's own choice, or refuses it and narrows the mask."""

    @abstractmethod
    def _take(self, token_id: int) -> bool:
        """Takes the token if the document can still be closed after it, and else changes nothing."""
