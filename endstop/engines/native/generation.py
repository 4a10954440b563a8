"""Turns a sequence's logits into its output."""

import itertools

import numpy as np

from endstop.engines.native.batch import Floats, Span
from endstop.engines.native.lookup import PromptLookup
from endstop.engines.native.sampler import Sampler, token_logprob
from endstop.engines.native.sequence import Sequence
from endstop.guidance.guide import Guide
from endstop.messages import FinishReason, GenerationRequest, TokenChunk


class Generation(Sequence):
    """A sequence that extends itself.

    Tokens that its guide forces are appended with no step of their own, and the scheduler catches up with them.
    """

    def __init__(self, request: GenerationRequest, vocabulary_size: int, guide: Guide | None = None) -> None:
        super().__init__(request)
        self._vocabulary_size = vocabulary_size
        self._guide = guide
        self._sampler = Sampler(request.sampling, request.prompt_ids, vocabulary_size)
        self._lookup = PromptLookup()
        self._num_reported = len(self.token_ids)
        for token_id in request.output_ids:
            self._sampler.record(token_id)
        self._jump_forward()  # a document's opening is computed along with the prompt

    def draft(self, limit: int, least_chance: float) -> tuple[int, ...]:
        if self._finish_reason():
            return ()
        limit = min(limit, self.request.sampling.max_tokens - self.num_output_tokens - 1)
        likely = self._guide.likely_tokens() if self._guide else []
        return tuple(likely[:limit] or self._lookup.draft(self.token_ids, limit, least_chance))

    def advance(self, span: Span, logits: Floats) -> TokenChunk | None:
        """Takes in the logits of the span's `logit_positions`. Gives a chunk unless the prompt has further to go.

        A draft never affects a choice. It only supplies the next logits early, for as long as the choices match it.
        """
        # A model's output layer is often wider than its vocabulary, and the surplus ids have no text.
        positions, logits, length = span.logit_positions, logits[:, : self._vocabulary_size], len(self.token_ids)
        for position in range(positions.start, min(positions.stop, length - 1)):
            row, num_top = logits[position - positions.start], self.request.sampling.prompt_logprobs or 0
            self.prompt_logprobs.append(token_logprob(row, self.token_ids[position + 1], num_top))
        if span.end < length:
            return None
        chunks = [self._extend(logits[length - 1 - positions.start])]
        while not chunks[-1].finish_reason and self._has_followed(span.draft, length):
            chunks.append(self._extend(logits[len(self.token_ids) - 1 - positions.start]))
        return TokenChunk.join(chunks) if len(chunks) > 1 else chunks[0]

    def _has_followed(self, draft: tuple[int, ...], start: int) -> bool:
        chosen = tuple(self.token_ids[start:])
        return chosen == draft[: len(chosen)]

    def _extend(self, logits: Floats) -> TokenChunk:
        num_top, is_first = self.request.sampling.logprobs, self.num_output_tokens == 0
        if not self._finish_reason():
            self._append([self._next_token(logits)])
            self._jump_forward()
        token_ids, self._num_reported = tuple(self.token_ids[self._num_reported :]), len(self.token_ids)
        return TokenChunk(
            token_ids=token_ids,
            logprobs=() if num_top is None else tuple(token_logprob(logits, index, num_top) for index in token_ids),
            prompt_logprobs=tuple(self.prompt_logprobs) if is_first else (),
            num_cached_tokens=self.num_cached_tokens or 0,
            finish_reason=self._finish_reason(),
            closed_at=self._guide.pop_closed_at() if self._guide else (),
        )

    def _next_token(self, logits: Floats) -> int:
        sampler, guide = self._sampler, self._guide
        if guide and not self._may_jump and (forced := guide.take_forced(1)):
            return forced[0]
        scores = sampler.adjust(logits)
        if guide is None:
            return sampler.choose(scores)
        # A favourite that the guide allows would also win under the mask, which then need not be made.
        if sampler.is_greedy and guide.allows(favourite := sampler.choose(scores)) and guide.accept(favourite):
            return favourite
        draws = (sampler.choose(np.where(guide.mask(), scores, -np.inf), attempt) for attempt in itertools.count())
        return next(filter(guide.accept, draws))

    @property
    def _may_jump(self) -> bool:
        """A token's logprob needs the logits before it."""
        return self.request.sampling.logprobs is None and self.request.sampling.prompt_logprobs is None

    def _jump_forward(self) -> None:
        if self._guide and self._may_jump:
            self._append(self._guide.take_forced(self.request.sampling.max_tokens - self.num_output_tokens))

    def _append(self, token_ids: list[int]) -> None:
        self.token_ids += token_ids
        for token_id in token_ids:
            self._sampler.record(token_id)

    def _finish_reason(self) -> FinishReason | None:
        if self._guide and self._guide.is_finished:
            return "stop"
        if self.num_output_tokens and self.token_ids[-1] in self.request.sampling.stop_token_ids:
            return "stop"
        return "length" if self.num_output_tokens >= self.request.sampling.max_tokens else None
