"""Fits a request's `TokenPolicy` to vLLM's scheduler, which samples first and cannot be allowed to fail."""

import math
import time
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from typing import Any

from endstop.engines.guide_cache import GuideCache
from endstop.engines.policy import TokenPolicy
from endstop.guidance.compiler import CompilerOutput
from endstop.protocol.bitmask import Bitmask
from endstop.protocol.constraints import Constraint
from endstop.protocol.messages import GenerationRequest, TokenChunk

Delivery = TokenChunk | Exception | None  # the tokens since the last one, or what ended the request, or nothing yet

_FORCED_AT_ONCE = 32  # a guide takes a run of forced tokens for less than it takes them a step apart


@dataclass(frozen=True, slots=True)
class RequestPayload:
    """What the replica sends to vLLM's engine process inside a request."""

    request: GenerationRequest  # without its prompt
    compiled: Mapping[Constraint, CompilerOutput]  # large ones are sent only after a miss in the guide cache


def is_paced(request: GenerationRequest) -> bool:
    """Whether the engine process gathers the request's tokens into chunks. Logprobs must leave with each step."""
    return request.sampling.logprobs is None


class RequestState:
    """Our state for one request in vLLM's engine process. Any failure is kept, and ends only this request."""

    def __init__(self, payload: RequestPayload, guides: GuideCache) -> None:
        self.ready: Future[RequestState] = Future()  # done once there is a policy, or a failure for want of one
        self._vocab_size = guides.info.vocab_size
        self._policy: TokenPolicy
        self._error: Exception | None = None
        self._has_refused = self._has_seen_surplus_id = False
        self.has_started = self.is_over = False
        self._interval_s = payload.request.chunk_interval_s if is_paced(payload.request) else 0
        self._last_delivery = -math.inf  # a monotonic time
        self._is_traced = bool(payload.request.traceparent)
        self._start_fields: dict[str, Any] = {}  # for the first chunk
        guides.new_policy(payload.request, payload.compiled).add_done_callback(self._start)

    @property
    def rests_until(self) -> float:
        return 0.0 if self._error else self._policy.clock.rests_until

    @property
    def needs_mask(self) -> bool:
        """Whether vLLM must sample under a mask. An unguided request needs none until a token has been refused."""
        if self._error:
            return False
        return self._policy.is_guided or self._has_seen_surplus_id or (self._has_refused and self._policy.is_restricted)

    def note_start(self, num_cached_tokens: int) -> None:
        """Call it when the request is scheduled as a new one. vLLM's own count of cached tokens omits a resume's."""
        if not self.has_started:
            self.has_started = True
            self._start_fields = {
                "num_cached_tokens": num_cached_tokens,
                "start_time": time.time() if self._is_traced else None,
            }

    def write_masks(self, rows: Bitmask, draft_ids: Sequence[int]) -> int:
        """Writes the next token's mask, and then the mask after each draft token, as far as the drafts would pass.

        Returns the number of rows that it has written.
        """
        if self._error or self._policy.finish_reason:
            return 0
        policy, count = self._policy, 0
        try:
            policy.write_mask(rows[0])
            count = 1
            for draft_id in draft_ids:
                if not (0 <= draft_id < self._vocab_size and rows[count - 1, draft_id >> 5] >> (draft_id & 31) & 1):
                    break
                if policy is self._policy:
                    policy = policy.fork()
                if not policy.accept(draft_id) or policy.finish_reason:
                    break
                policy.force_next(_FORCED_AT_ONCE)
                policy.write_mask(rows[count])
                count += 1
        except Exception as error:
            if policy is self._policy:  # a draft's failure matters only if the model samples that draft too
                self._fail(error)
        return count

    def accept(self, token_ids: Sequence[int], now: float, round_start: float) -> tuple[int, Delivery]:
        """Returns how many of the sampled tokens stand. If that is not all and the request goes on, sample again.

        The tokens are held until a delivery is due, and that is returned too.
        """
        if self._error:
            return 0, self._error
        policy, count = self._policy, 0
        try:
            policy.begin_step()
            self.is_over = policy.finish_reason is not None  # before its first token, as with max_tokens of 0
            for token_id in token_ids:
                if self.is_over:
                    break
                if not policy.accept(token_id):
                    self._has_refused = True
                    self._has_seen_surplus_id |= token_id >= self._vocab_size
                    break
                count, self.is_over = count + 1, policy.finish_reason is not None
                if policy.is_guided:
                    policy.force_next(_FORCED_AT_ONCE)
            if policy.is_guided:
                policy.end_step()
            last = self._last_delivery
            is_due = not self._interval_s or (last < round_start and last + self._interval_s <= now)
            if self.is_over or (count and is_due):
                self._last_delivery = now
                return count, self._pop_chunk()
        except Exception as error:
            self._fail(error)
            return 0, error
        return count, None

    def _pop_chunk(self) -> TokenChunk:
        chunk, fields, self._start_fields = self._policy.pop_chunk(), self._start_fields, {}
        return replace(chunk, **fields) if fields else chunk

    def _fail(self, error: Exception) -> None:
        self._error, self.is_over = error, True

    def _start(self, policy: Future[TokenPolicy]) -> None:
        try:
            self._policy = policy.result()
            self._policy.force_next(_FORCED_AT_ONCE)
        except Exception as error:
            self._fail(error)
        self.ready.set_result(self)
