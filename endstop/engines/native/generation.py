"""Turns a sequence's logits into its output."""

import itertools
from dataclasses import replace

import numpy as np

from endstop.engines.native.batch import Floats, Span
from endstop.engines.native.lookup import PromptLookup
from endstop.engines.native.sampler import Sampler, token_logprob
from endstop.engines.native.sequence import Sequence
from endstop.engines.policy import TokenPolicy
from endstop.protocol.messages import GenerationRequest, TokenChunk


class Generation(Sequence):
    """A sequence that samples its own next tokens, among those that its request's `TokenPolicy` allows.

    Tokens that guided decoding forces are appended with no step of their own (jump-forward decoding), and the scheduler
    computes their keys and values in the next step.
    """

    def __init__(self, request: GenerationRequest, vocabulary_size: int, policy: TokenPolicy) -> None:
        super().__init__(request)
        self._vocabulary_size = vocabulary_size
        self._policy = policy
        self._sampler = Sampler(request.sampling, request.prompt_ids)
        self._lookup = PromptLookup()
        # A token's logprob needs the logits before it, so with logprobs a forced token takes a step too.
        self._may_jump = request.sampling.logprobs is None and request.sampling.prompt_logprobs is None
        for token_id in request.output_ids:
            self._sampler.record(token_id)
        self._jump_forward()  # tokens forced at the start of the reply are prefilled along with the prompt

    @property
    def rests_until(self) -> float:
        return self._policy.clock.rests_until

    def draft(self, limit: int, min_probability: float) -> tuple[int, ...]:
        """Returns speculative tokens: the text that the guide forces, or else a match from prompt lookup."""
        if self._policy.finish_reason:
            return ()
        limit = min(limit, self.request.sampling.max_tokens - self.num_output_tokens - 1)
        return tuple(self._policy.likely_tokens()[:limit] or self._lookup.draft(self.token_ids, limit, min_probability))

    def advance(self, span: Span, logits: Floats) -> TokenChunk | None:
        """Samples from the logits of the span's `logit_positions`, and returns the new chunk, or None in mid-prefill.

        A draft never affects a choice. It only supplies the next logits early, for as long as the choices match it.
        """
        # A model's output layer is often wider than its vocabulary, and the surplus ids have no text.
        positions, logits, length = span.logit_positions, logits[:, : self._vocabulary_size], len(self.token_ids)
        for position in range(positions.start, min(positions.stop, length - 1)):
            row, num_top = logits[position - positions.start], self.request.sampling.prompt_logprobs or 0
            self.prompt_logprobs.append(token_logprob(row, self.token_ids[position + 1], num_top))
        if span.end < length:
            return None
        self._policy.begin_step(self._may_jump)
        chunks = [self._extend(logits[length - 1 - positions.start])]
        while not chunks[-1].finish_reason and self._matches_draft(span.draft, length):
            chunks.append(self._extend(logits[len(self.token_ids) - 1 - positions.start]))
        self._policy.end_step()
        return TokenChunk.join(chunks) if len(chunks) > 1 else chunks[0]

    def _matches_draft(self, draft: tuple[int, ...], start: int) -> bool:
        """Returns whether the tokens from `start` on are a prefix of the draft."""
        chosen = tuple(self.token_ids[start:])
        return chosen == draft[: len(chosen)]

    def _extend(self, logits: Floats) -> TokenChunk:
        """Appends one sampled token and any forced ones after it, and returns them as a chunk."""
        num_top, is_first = self.request.sampling.logprobs, self.num_output_tokens == 0
        if not self._policy.finish_reason:
            self._append([self._sample(logits)])
            self._jump_forward()
        chunk = self._policy.pop_chunk()
        return replace(
            chunk,
            logprobs=() if num_top is None else tuple(token_logprob(logits, it, num_top) for it in chunk.token_ids),
            prompt_logprobs=tuple(self.prompt_logprobs) if is_first else (),
            num_cached_tokens=self.num_cached_tokens or 0,
        )

    def _sample(self, logits: Floats) -> int:
        """Returns the next token, which the policy has accepted."""
        sampler, policy = self._sampler, self._policy
        if not self._may_jump:
            policy.force_next()
        scores = sampler.adjust(logits)
        # If the policy allows the greedy choice, that would also win under the mask, so the mask need not be built.
        if sampler.is_greedy or not policy.is_restricted:
            token_id = sampler.choose(scores)
            if policy.allows(token_id) and policy.accept(token_id):
                return token_id
        draws = (sampler.choose(np.where(policy.mask(), scores, -np.inf), attempt) for attempt in itertools.count())
        return next(filter(policy.accept, draws))

    def _jump_forward(self) -> None:
        if self._may_jump:
            self._append(self._policy.jump_forward())

    def _append(self, token_ids: list[int]) -> None:
        self.token_ids += token_ids
        for token_id in token_ids:
            self._sampler.record(token_id)
