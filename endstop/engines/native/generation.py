"""Turns a sequence's logits into its output."""

import itertools
from dataclasses import replace

import numpy as np

from endstop.engines.native.batch import Floats, Span
from endstop.engines.native.device_sampler import NO_TOKEN, DeviceLogits, Draw
from endstop.engines.native.lazy_logits import LazyLogits
from endstop.engines.native.sampler import Sampler, token_logprob
from endstop.engines.native.sequence import Sequence
from endstop.engines.policy import TokenPolicy
from endstop.protocol.bitmask import num_words
from endstop.protocol.messages import GenerationRequest, TokenChunk

Logits = Floats | DeviceLogits | LazyLogits  # [rows, vocabulary]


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
        # A token's logprob needs the logits before it, so with logprobs a forced token takes a step too.
        self._may_jump = request.sampling.logprobs is None and request.sampling.prompt_logprobs is None
        self._is_in_step = False
        for token_id in request.output_ids:
            self._sampler.record(token_id)
        self._jump_forward()  # tokens forced at the start of the reply are prefilled along with the prompt

    @property
    def rests_until(self) -> float:
        return self._policy.clock.rests_until

    @property
    def is_greedy(self) -> bool:
        return self._sampler.is_greedy

    @property
    def needs_only_allowed_logits(self) -> bool:
        return self._policy.is_guided and self._may_jump

    @property
    def max_draft_tokens(self) -> int:
        """The longest draft that could be of use. Nothing needs the logits after a reply's last token."""
        if self._policy.finish_reason:
            return 0
        return self.request.sampling.max_tokens - self.num_output_tokens - 1

    def likely_tokens(self) -> list[int]:
        """Returns a draft of the next tokens from the text that the guide forces."""
        return self._policy.likely_tokens()

    def fork_sampler(self) -> Sampler:
        """Returns an independent sampler that has the random numbers and the penalties of the coming tokens."""
        return self._sampler.fork()

    def begin_draw(self, span: Span) -> Draw | None:
        """Begins the step for the device sampler, and returns what it should draw. Give its token to `advance`.

        It returns None in mid-prefill, and if the reply needs no more tokens.
        """
        policy = self._policy
        if span.end < len(self.token_ids):
            return None
        self._begin_step()
        if policy.finish_reason:
            return None
        if not self._may_jump:
            policy.force_next()
        mask = None
        if policy.is_restricted:
            mask = np.zeros(num_words(self._vocabulary_size), np.int32)
            policy.write_mask(mask)
        return Draw(self._sampler, self._sampler.adjustments(self._vocabulary_size), mask)

    def advance(self, span: Span, logits: Logits, drawn_id: int | None = None) -> TokenChunk | None:
        """Samples from the logits of the span's `logit_positions`, and returns the new chunk, or None in mid-prefill.

        A draft never affects a choice. It only supplies the next logits early, for as long as the choices match it.
        Given the device sampler's `drawn_id`, it reads logits only for a refusal, for logprobs and for a draft.
        """
        positions, length = span.logit_positions, len(self.token_ids)
        for position in range(positions.start, min(positions.stop, length - 1)):
            row, num_top = self._row(logits, position - positions.start), self.request.sampling.prompt_logprobs or 0
            self.prompt_logprobs.append(token_logprob(row, self.token_ids[position + 1], num_top))
        if span.end < length:
            return None
        self._begin_step()
        chunks = [self._extend(logits, length - 1 - positions.start, drawn_id)]
        while not chunks[-1].finish_reason and self._matches_draft(span.draft, length):
            chunks.append(self._extend(logits, len(self.token_ids) - 1 - positions.start))
        self._is_in_step = False
        self._policy.end_step()
        return TokenChunk.join(chunks) if len(chunks) > 1 else chunks[0]

    def _begin_step(self) -> None:
        if not self._is_in_step:
            self._policy.begin_step(self._may_jump)
            self._is_in_step = True

    def _row(self, logits: Logits, index: int) -> Floats:
        # A model's output layer is often wider than its vocabulary, and the surplus ids have no text.
        return logits[index][: self._vocabulary_size]

    def _matches_draft(self, draft: tuple[int, ...], start: int) -> bool:
        """Returns whether the tokens from `start` on are a prefix of the draft."""
        chosen = tuple(self.token_ids[start:])
        return chosen == draft[: len(chosen)]

    def _extend(self, logits: Logits, index: int, drawn_id: int | None = None) -> TokenChunk:
        """Appends one sampled token and any forced ones after it, and returns them as a chunk."""
        num_top, is_first = self.request.sampling.logprobs, self.num_output_tokens == 0
        if isinstance(logits, LazyLogits) and not self._policy.finish_reason:
            drawn_id = self._draw_if_narrow(logits, index)
        if drawn_id is not None:
            is_taken = drawn_id != NO_TOKEN and self._policy.accept(drawn_id)
            self._append([drawn_id if is_taken else self._sample_again(self._row(logits, index))])
            self._jump_forward()
        elif not self._policy.finish_reason:
            self._append([self._sample(self._row(logits, index))])
            self._jump_forward()
        chunk = self._policy.pop_chunk()
        logprobs = []
        if num_top is not None:
            logprobs = [token_logprob(self._row(logits, index), token_id, num_top) for token_id in chunk.token_ids]
        return replace(
            chunk,
            logprobs=tuple(logprobs),
            prompt_logprobs=tuple(self.prompt_logprobs) if is_first else (),
            num_cached_tokens=self.num_cached_tokens or 0,
            start_time=self.start_time,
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
        return self._sample_under_mask(scores, first_attempt=0)

    def _draw_if_narrow(self, logits: LazyLogits, index: int) -> int | None:
        """Returns the first attempt at a token, from only the logits that the mask allows, or None if it looks wide."""
        size = self._vocabulary_size
        # Inside a string almost any token is allowed, and asking about two costs far less than the mask does.
        if logits.is_computed or self._policy.allows(size // 3) or self._policy.allows(size // 2):
            return None
        mask = self._policy.mask()
        return self._sampler.choose(np.where(mask, self._sampler.adjust(logits.under(index, mask)[:size]), -np.inf))

    def _sample_again(self, logits: Floats) -> int:
        """Returns the next token when the first attempt, which was drawn under the mask, will not do."""
        return self._sample_under_mask(self._sampler.adjust(logits), first_attempt=1)

    def _sample_under_mask(self, scores: Floats, first_attempt: int) -> int:
        policy, attempts = self._policy, itertools.count(first_attempt)
        draws = (self._sampler.choose(np.where(policy.mask(), scores, -np.inf), attempt) for attempt in attempts)
        return next(filter(policy.accept, draws))

    def _jump_forward(self) -> None:
        if self._may_jump:
            self._append(self._policy.jump_forward())

    def _append(self, token_ids: list[int]) -> None:
        self.token_ids += token_ids
        for token_id in token_ids:
            self._sampler.record(token_id)
