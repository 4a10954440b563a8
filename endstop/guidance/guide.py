"""What an engine asks of a constraint. It needs nothing installed but numpy."""

import copy
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Self

import numpy as np
from numpy.typing import NDArray

from endstop.errors import RequestError

if TYPE_CHECKING:
    from endstop.guidance.lexicon import Lexicon

Mask = NDArray[np.bool_]

MAX_REFUSALS = 64  # in a row. A sound guide needs under half as many, and an engine must never be held in a loop.


class Guide(ABC):
    """One reply's constraint. An engine samples under `mask` and calls `accept`, and again if that refuses.

    The mask knows nothing of the budget until a token is refused. So a reply that fits is sampled just as it would be
    with no budget, and a refusal shows exactly where the model wanted something else.

    Between tokens, the state depends only on the constraint, the budget and the tokens, which is what `replay` needs.
    """

    def __init__(self, lexicon: "Lexicon", budget: float) -> None:
        self._lexicon = lexicon
        self._num_left = budget
        self._has_ended = False
        self._num_refusals = 0
        self._closed_at: dict[str, None] = {}

    @property
    @abstractmethod
    def is_complete(self) -> bool:
        """Whether the text so far is a whole document."""

    @property
    def is_finished(self) -> bool:
        return self._has_ended or (self.is_complete and (self._num_left == 0 or self._is_final))

    @abstractmethod
    def mask(self) -> Mask:
        """The tokens worth offering. It is never empty, and shrinks with each refusal to tokens that are taken."""

    @abstractmethod
    def allows(self, token_id: int) -> bool:
        """True only if the mask has the token. It may be much cheaper than the mask, and may say False if not."""

    def accept(self, token_id: int) -> bool:
        """Takes a token from the mask, or refuses it."""
        if self._lexicon.is_end(token_id):
            is_taken = self._has_ended = self.is_complete
        elif is_taken := self._offer(token_id):
            self._spend()
        self._num_refusals = 0 if is_taken else self._num_refusals + 1
        if self._num_refusals > MAX_REFUSALS:
            raise RequestError("Generation failed: the constraint accepts no token that the model offers.", status=500)
        return is_taken

    def take(self, token_id: int) -> bool:
        """Takes a token that is not the model's own choice, if the document can still be closed after it."""
        if is_taken := self._take(token_id):
            self._spend()
        return is_taken

    def take_forced(self, limit: int) -> list[int]:
        """Takes up to `limit` tokens about which the model has no say, spelled as it would spell them."""
        taken = []
        for token_id in [] if self.is_finished else self.forced_tokens()[:limit]:
            if not self.take(token_id):
                break
            taken.append(token_id)
        return taken

    def replay(self, token_ids: Iterable[int]) -> None:
        """Catches up with the tokens that another replica's guide took."""
        for token_id in token_ids:
            if self._lexicon.is_end(token_id) and self.is_complete:
                self._has_ended = True
            elif not self.take(token_id):
                raise ValueError(f"The token {token_id} does not continue the constraint.")

    def fork(self) -> Self:
        """Another at the same position, with which to try tokens out. Dropping it is the way to roll back."""
        other = copy.copy(self)
        other._closed_at = dict(self._closed_at)
        return other

    def pop_closed_at(self) -> tuple[str, ...]:
        """The JSON pointers of the values that were cut or filled in since the last call."""
        pointers, self._closed_at = tuple(self._closed_at), {}
        return pointers

    def _mark(self, pointers: Iterable[str]) -> None:
        self._closed_at.update(dict.fromkeys(pointers))

    def _spend(self) -> None:
        self._num_left -= 1
        if self._num_left == 0 and self.is_complete and not self._is_final:
            self._mark([""])  # the model had no token left with which to say that it was done

    @property
    @abstractmethod
    def _is_final(self) -> bool:
        """Whether nothing can follow."""

    @abstractmethod
    def _offer(self, token_id: int) -> bool:
        """The model's choice. Narrows the mask if it is refused."""

    @abstractmethod
    def _take(self, token_id: int) -> bool:
        """Takes the token if the document can still be closed after it, and else changes nothing."""

    @abstractmethod
    def forced_tokens(self) -> list[int]:
        """Those that `take_forced` would try."""

    @abstractmethod
    def likely_tokens(self) -> list[int]:
        """All of the forced text, even its last token, which the model may yet join to what follows. Only a guess."""
