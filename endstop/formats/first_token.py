"""The phases in which a reply's first token decides what kind of reply it is."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from endstop.formats.phases import THINKING_POINTER, Document, Phase, TokenEffects
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.bitmask import Mask


@dataclass
class _Fork(Phase):
    """Leads to the answer, unless the first token opens something else."""

    answer: Phase
    is_final = is_whole = False

    @property
    def may_end(self) -> bool:  # type: ignore[override]
        return self.answer.may_end

    def required_tokens(self) -> float:
        return self.answer.required_tokens()

    def with_budget(self, left: float, num_spent: int) -> Self:
        return replace(self, answer=self.answer.with_budget(left, num_spent))

    def fork(self) -> Self:
        return replace(self, answer=self.answer.fork())


@dataclass
class ThinkingOrAnswer(_Fork):
    """The model thinks first if it writes the token `opener_id`."""

    opening: Phase  # takes that token
    opener_id: int

    def mask(self, info: TokenizerInfo, left: float, has_refused: bool) -> Mask:
        mask = self.answer.mask(info, left, has_refused)
        mask[self.opener_id] = True
        return mask

    def step(self, token_id: int, left: float, effects: TokenEffects) -> Phase | None:
        if token_id != self.opener_id:
            return self.answer.step(token_id, left, effects)
        if (thinking := self.opening.step(token_id, left, effects)) is None:
            effects.closed_at.append(THINKING_POINTER)  # the budget has no room for it
        return thinking


@dataclass
class CallOrDocument(_Fork):
    """The model calls a tool only if that is its choice among all tokens.

    A model that wants to answer in prose should get the document. Under a mask of just the two, the call often wins.
    """

    answer: Document
    call: Phase
    wants_to_answer: bool = False

    def mask(self, info: TokenizerInfo, left: float, has_refused: bool) -> Mask:
        if self.wants_to_answer:
            return self.answer.mask(info, left, has_refused)
        return ~info.is_blank if has_refused else np.ones(info.vocab_size, np.bool_)

    def step(self, token_id: int, left: float, effects: TokenEffects) -> Phase | None:
        if effects.is_sampled and not self.wants_to_answer and self.answer.speller.info.is_blank[token_id]:
            return None  # either could follow whitespace
        following = (self.answer if self.answer.has(token_id) else self.call).step(token_id, left, effects)
        self.wants_to_answer |= following is None and effects.is_sampled
        return following
