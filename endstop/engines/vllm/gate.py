"""Passes or refuses each token that vLLM samples for a request, and says when the request is over."""

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from endstop.errors import RequestError
from endstop.guidance.guide import MAX_REFUSALS, Guide, Mask
from endstop.messages import FinishReason, GenerationRequest


@dataclass(frozen=True, slots=True)
class Report:
    """What a gate tells the replica. Each report replaces those before it."""

    closed_at: tuple[str, ...] = ()
    finish_reason: FinishReason | None = None
    error: Exception | None = None
    ends_with_filler: bool = False  # vLLM can end a request only on a token, and the last one is no part of the reply


class Gate:
    """A request without a guide is sampled freely, and gets a mask only after a token has had to be refused."""

    def __init__(self, request: GenerationRequest, vocabulary_size: int) -> None:
        self._sampling = request.sampling
        self._vocabulary_size = vocabulary_size
        self._num_tokens = len(request.output_ids)
        self._guide: Guide | None = None
        self._forced: list[int] = []  # the next token, which the guide has taken already
        self._num_refusals = 0
        self._masks_until = 0  # tokens
        self._closed_at: tuple[str, ...] = ()
        self._error: Exception | None = None
        self._ends_with_filler = False
        self._has_stopped = bool(request.output_ids) and request.output_ids[-1] in self._sampling.stop_token_ids

    def follow(self, guide: Guide) -> None:
        self._guide = guide
        self._look_ahead(guide)

    def fail(self, error: Exception) -> None:
        self._error = error

    @property
    def needs_mask(self) -> bool:
        return self._guide is not None or self._num_tokens < self._masks_until

    @property
    def is_over(self) -> bool:
        return self._has_stopped or self._error is not None or self._num_tokens >= self._sampling.max_tokens

    def report(self) -> Report | None:
        if not (self.is_over or self._closed_at):
            return None
        reason: FinishReason | None = "stop" if self._has_stopped else "length" if self.is_over else None
        return Report(self._closed_at, reason, self._error, self._ends_with_filler)

    def masks(self, draft_ids: Sequence[int] = ()) -> Iterator[Mask]:
        """For the next token, and then for the one after each speculated token, as far as those would pass."""
        gate = self
        try:
            for draft_id in (*draft_ids, -1):
                if gate.is_over:
                    return
                yield (mask := gate._mask())
                if not (0 <= draft_id < len(mask) and mask[draft_id]):
                    return
                gate = self._fork() if gate is self else gate
                if not gate._take(draft_id):
                    return
        except Exception as error:  # the fault is this request's own, and vLLM's scheduler must go on
            gate.fail(error)

    def admit(self, token_ids: Sequence[int]) -> int:
        """How many of the sampled tokens stand. Unless that is all, or the request is over, sample the rest again."""
        count = 0
        try:
            while count < len(token_ids) and not self.is_over and self._take(token_ids[count]):
                count += 1
        except Exception as error:
            self.fail(error)
        self._ends_with_filler = self.is_over and count == 0
        return count + self._ends_with_filler

    def _take(self, token_id: int) -> bool:
        if not self._accepts(token_id):
            self._num_refusals += 1
            if self._num_refusals > MAX_REFUSALS:  # the sampler ignores its mask, as it does when the logits are NaN
                raise RequestError("Generation failed: no token can be chosen.", status=500)
            return False
        self._num_tokens, self._num_refusals, self._forced = self._num_tokens + 1, 0, []
        self._has_stopped = token_id in self._sampling.stop_token_ids
        if self._guide:
            self._look_ahead(self._guide)
        return True

    def _accepts(self, token_id: int) -> bool:
        if token_id >= self._vocabulary_size:  # a model's output layer is often wider than its vocabulary
            self._masks_until = self._sampling.max_tokens
            return False
        if self._guide:
            return token_id == self._forced[0] if self._forced else self._guide.accept(token_id)
        if token_id in self._sampling.stop_token_ids and self._num_tokens < self._sampling.min_tokens:
            self._masks_until = max(self._masks_until, self._sampling.min_tokens)
            return False
        return True

    def _look_ahead(self, guide: Guide) -> None:
        self._closed_at += guide.pop_closed_at()
        self._has_stopped |= guide.is_finished
        if not self.is_over:
            self._forced = guide.take_forced(1)

    def _mask(self) -> Mask:
        if self._forced:
            mask = np.zeros(self._vocabulary_size, np.bool_)
            mask[self._forced] = True
            return mask
        mask = self._guide.mask() if self._guide else np.ones(self._vocabulary_size, np.bool_)
        if self._num_tokens >= self._sampling.min_tokens:
            return mask
        going_on = mask.copy()
        going_on[[token_id for token_id in self._sampling.stop_token_ids if token_id < len(mask)]] = False
        return going_on if going_on.any() else mask  # a guide may leave nothing but the end

    def _fork(self) -> Self:
        other = copy.copy(self)
        other._guide = self._guide and self._guide.fork()
        return other
