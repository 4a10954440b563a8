"""Runs a draft model: a small model with the target's vocabulary, and a runner and a KV pool of its own."""

import time
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from endstop.engines.native.batch import Batch, Floats, Span
from endstop.engines.native.generation import Generation
from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.kv.chunk import ChunkCache
from endstop.engines.native.kv.radix import RadixCache
from endstop.engines.native.runners.interface import Runner
from endstop.engines.native.sequence import Sequence
from endstop.engines.native.speculation.costs import StepCosts
from endstop.engines.native.speculation.draft_checkpoint import DraftCheckpoint
from endstop.protocol.messages import GenerationRequest, SamplingParams

_TRIAL_SIZES = (1, 1, 1, 64, 64)


class Guess(NamedTuple):
    """A token that the draft model drew, and the probability that it gave to that token."""

    token_id: int
    confidence: float


class _Follower(Sequence):
    """A generation as the draft model has it: the same list of tokens, with pages in the draft model's pool."""

    def __init__(self, generation: Generation) -> None:
        super().__init__(generation.request)
        self.token_ids = generation.token_ids
        self.sampler = generation.fork_sampler()
        self.guessed_ids: list[int] = []  # they follow the computed tokens, and all but the last are in the pool too

    @property
    def num_skippable_tokens(self) -> int:
        return len(self.token_ids) - 1


class DraftModel:
    """Guesses generations' next tokens. It computes a generation's earlier tokens only when it is first asked to."""

    def __init__(
        self,
        checkpoint: DraftCheckpoint,
        runner: Runner,
        pool: PageAllocator,
        prefix_cache: bool,
        vocabulary_size: int,
        max_step_tokens: int,
    ) -> None:
        self.costs = StepCosts()
        self.max_draft_tokens = checkpoint.max_draft_tokens
        self._runner = runner
        self._pool = pool
        self._cache = RadixCache(pool) if prefix_cache else ChunkCache(pool)
        self._vocabulary_size = vocabulary_size
        self._context_length = checkpoint.architecture.context_length
        self._max_step_tokens = max_step_tokens
        self._followers: dict[Generation, _Follower] = {}
        self._time_trial_steps()

    def can_draft(self, generation: Generation) -> bool:
        """Returns False for a generation that has images, or has outgrown the draft model's context."""
        return not generation.embeddings and len(generation.token_ids) + self.max_draft_tokens <= self._context_length

    def catch_up_s(self, generation: Generation) -> float:
        """Returns the time that computing the generation's earlier tokens would add to its first guess."""
        return self.costs.estimate(self._follower(generation).num_pending_tokens) - self.costs.estimate(1)

    def guess_first(self, generations: Iterable[Generation]) -> dict[Generation, Guess]:
        """Guesses each generation's next token, but for those that find no pages or cannot catch up in one step."""
        for preempted in [generation for generation in self._followers if not generation.pages]:
            self.forget(preempted)
        spans, budget = {}, self._max_step_tokens
        for generation in sorted(generations, key=lambda each: self._follower(each).num_pending_tokens):
            follower = self._followers[generation]
            if budget and self._cache.grow(follower, len(follower.token_ids)):
                follower.sampler = generation.fork_sampler()
                num_rows = min(follower.num_pending_tokens, budget)
                spans[generation] = Span(
                    follower, follower.num_computed_tokens, follower.num_computed_tokens + num_rows
                )
                budget -= num_rows
        guesses = self._step(spans)
        for span in spans.values():
            span.sequence.num_computed_tokens = span.end
            self._cache.commit(span.sequence)
        return guesses

    def guess_next(self, generations: Iterable[Generation]) -> dict[Generation, Guess]:
        """Guesses the token after each generation's last guess, but for those that find no page."""
        spans = {}
        for generation in generations:
            follower = self._followers[generation]
            end = follower.num_computed_tokens + len(follower.guessed_ids)
            if self._cache.grow(follower, end):
                spans[generation] = Span(follower, end - 1, end, (follower.guessed_ids[-1],))
        return self._step(spans)

    def forget(self, generation: Generation) -> None:
        if follower := self._followers.pop(generation, None):
            self._cache.release(follower)

    def close(self) -> None:
        self._runner.close()

    def _follower(self, generation: Generation) -> _Follower:
        """Returns the generation's follower, in which the guesses that came true now count as computed."""
        if generation not in self._followers:
            self._followers[generation] = _Follower(generation)
            self._cache.attach(self._followers[generation])
        follower = self._followers[generation]
        if follower.guessed_ids:
            start, computed_ids = follower.num_computed_tokens, tuple(follower.guessed_ids[:-1])
            follower.num_computed_tokens = Span(follower, start, start + len(computed_ids), computed_ids).valid_end
            follower.guessed_ids = []
            self._cache.shrink(follower, follower.num_computed_tokens)
        return follower

    def _step(self, spans: dict[Generation, Span]) -> dict[Generation, Guess]:
        if not spans:
            return {}
        start, batch = time.perf_counter(), Batch.pack(list(spans.values()), self._pool.page_size)
        logits, guesses = self._runner.run(batch, self._pool), {}
        caught_up = [generation for generation, span in spans.items() if span.logit_positions]
        for generation, row in zip(caught_up, logits, strict=True):
            try:
                guesses[generation] = _draw(self._followers[generation], row[: self._vocabulary_size])
            except (FloatingPointError, IndexError):
                continue  # if the request's own settings are at fault, the target's sampler will say so
        self.costs.record(len(batch.token_ids), time.perf_counter() - start)
        return guesses

    def _time_trial_steps(self) -> None:
        """Gives `costs` its first figures, so that no request pays for a prefill just to learn that it was too slow."""
        for size in _TRIAL_SIZES:
            num_rows = min(size, self._pool.num_slots, self._context_length)
            sequence = Sequence(GenerationRequest("trial", (0,) * num_rows, SamplingParams(max_tokens=1)))
            self._cache.grow(sequence, num_rows)
            start = time.perf_counter()
            self._runner.run(Batch.pack([Span(sequence, 0, num_rows)], self._pool.page_size), self._pool)
            self.costs.record(num_rows, time.perf_counter() - start)
            self._cache.release(sequence)


def _draw(follower: _Follower, logits: Floats) -> Guess:
    """Draws with the random numbers that the target's sampler will use at the same position.

    The target's token is still its own draw. But two races with the same times have the same winner far more often
    than two independent draws do.
    """
    sampler = follower.sampler
    scores = sampler.adjust(logits)
    token_id = sampler.choose(scores)
    temperature = 1.0 if sampler.is_greedy else sampler.params.temperature
    with np.errstate(over="ignore"):
        confidence = 1 / float(np.exp((scores - scores[token_id]) / np.float32(temperature)).sum())
    sampler.record(token_id)
    follower.guessed_ids.append(token_id)
    return Guess(token_id, confidence)
