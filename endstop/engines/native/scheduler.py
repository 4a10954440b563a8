"""Decides which tokens each step computes."""

import time

from endstop.engines.fair_queue import FairQueue
from endstop.engines.native.batch import Span
from endstop.engines.native.kv.cache import KVCache
from endstop.engines.native.sequence import Sequence


class Scheduler:
    """Lets each sequence's computed count catch up with its length, oldest first, under a token budget a step.

    There are no phases: a prompt is a sequence far behind, and a decoding one is a token behind. When pages run
    out the youngest sequence gives its own up and waits, so the oldest always advances. Waiting sequences start in a
    `FairQueue`'s order.
    """

    def __init__(self, cache: KVCache, max_step_tokens: int, max_running: int) -> None:
        self._cache = cache
        self._max_step_tokens = max_step_tokens
        self._max_running = max_running
        self.running: list[Sequence] = []
        self.waiting: FairQueue[Sequence] = FairQueue()
        self.num_preemptions = 0

    def add(self, sequence: Sequence) -> None:
        self.waiting.add(sequence, sequence.request.share)

    def remove(self, sequence: Sequence) -> None:
        if sequence not in self.waiting:
            self.running.remove(sequence)
        self.waiting.remove(sequence)
        self._cache.release(sequence)

    def schedule(self, may_rest: bool = True) -> list[Span]:
        """Returns the next step's spans, with KV pages allocated for all of them.

        Sequences whose pages are being loaded are left out, so there may be no spans. Those that are resting, for
        having a slow guide, are left out unless there is nothing else to do.
        """
        self._make_way()
        spans: list[Span] = []
        budget, index, now = self._max_step_tokens, 0, time.monotonic()
        num_awaited = 0  # tokens that are being loaded. They may yet have to be computed, so they hold newcomers back.
        while budget and (index < len(self.running) or (budget > num_awaited and self._admit_next())):
            sequence = self.running[index]
            if self._cache.is_loading(sequence):
                num_awaited, index = num_awaited + sequence.num_pending_tokens, index + 1
                continue
            start = sequence.num_computed_tokens
            end = start + min(sequence.num_pending_tokens, budget)
            if sequence.num_cached_tokens is None:
                sequence.num_cached_tokens = min(start, len(sequence.request.prompt_ids))
            if may_rest and sequence.rests_until > now:
                index += 1
            elif self._cache.grow(sequence, end):
                spans.append(Span(sequence, start, end))
                self.waiting.charge(sequence, end - start)
                budget, index = budget - (end - start), index + 1
            else:
                self._preempt(self.running[-1])
        if may_rest and not spans:
            return self.schedule(may_rest=False)
        return spans

    def with_draft(self, span: Span, draft: tuple[int, ...]) -> Span:
        """Returns a scheduled span with the draft at its end, or unchanged if no pages are left over for that."""
        if draft and self._cache.grow(span.sequence, span.end + len(draft)):
            return Span(span.sequence, span.start, span.end + len(draft), draft)
        return span

    def complete(self, span: Span) -> None:
        """Records a span as computed, and frees the pages of any draft tokens that were rejected."""
        span.sequence.num_computed_tokens = span.valid_end
        self._cache.commit(span.sequence)
        if span.draft:
            self._cache.shrink(span.sequence, span.sequence.num_computed_tokens)

    def _make_way(self) -> None:
        """Preempts sequences of those who have many, if that lets in someone who has none."""
        while self.waiting and (victim := self.waiting.make_way()):
            self._cache.attach(newcomer := self.waiting.peek())
            has_room = self._has_room(newcomer)
            self._cache.release(newcomer)
            if has_room:
                return
            self._preempt(victim)

    def _admit_next(self) -> bool:
        if not self.waiting or len(self.running) >= self._max_running:
            return False
        self._cache.attach(sequence := self.waiting.peek())
        if not self._has_room(sequence) or any(self._cache.will_provide(leader, sequence) for leader in self.running):
            self._cache.release(sequence)
            return False
        if sequence.request.traceparent and sequence.start_time is None:
            sequence.start_time = time.time()
        self._cache.start(sequence)
        self.waiting.start(sequence)
        self.running.append(sequence)
        return True

    def _has_room(self, sequence: Sequence) -> bool:
        # A page to spare for each running sequence keeps the newcomer from being preempted as soon as it starts.
        num_wanted = self._cache.num_missing_pages(sequence, len(sequence.token_ids)) + len(self.running)
        return len(self.running) < self._max_running and num_wanted <= self._cache.num_available_pages

    def _preempt(self, sequence: Sequence) -> None:
        self.running.remove(sequence)
        self._cache.release(sequence)
        self.waiting.put_back(sequence)
        self.num_preemptions += 1
