"""Fits a request's `TokenPolicy` to vLLM's scheduler, which samples first and cannot be allowed to fail."""

from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from endstop.engines.guide_cache import GuideCache
from endstop.engines.policy import TokenPolicy
from endstop.guidance.compiler import CompilerOutput
from endstop.protocol.bitmask import Bitmask
from endstop.protocol.constraints import Constraint
from endstop.protocol.messages import GenerationRequest, TokenChunk


@dataclass(frozen=True, slots=True)
class RequestPayload:
    """What the replica sends to vLLM's engine process inside a request."""

    request: GenerationRequest  # without its prompt
    compiled: Mapping[Constraint, CompilerOutput]  # large ones are sent only after a miss in the guide cache


class RequestState:
    """Our state for one request in vLLM's engine process. Any failure is kept, and ends only this request."""

    def __init__(self, payload: RequestPayload, guides: GuideCache) -> None:
        self.ready: Future[RequestState] = Future()  # done once there is a policy, or a failure for want of one
        self._vocab_size = guides.info.vocab_size
        self._policy: TokenPolicy
        self._error: Exception | None = None
        self._has_refused = self._has_seen_surplus_id = False
        guides.new_policy(payload.request, payload.compiled).add_done_callback(self._start)

    @property
    def is_over(self) -> bool:
        return self._error is not None or self._policy.finish_reason is not None

    @property
    def rests_until(self) -> float:
        return self._policy.clock.rests_until

    @property
    def needs_mask(self) -> bool:
        """Whether vLLM must sample under a mask. An unguided request needs none until a token has been refused."""
        if self._error:
            return False
        return self._policy.is_guided or self._has_seen_surplus_id or (self._has_refused and self._policy.is_restricted)

    def write_masks(self, rows: Bitmask, draft_ids: Sequence[int]) -> None:
        """Writes the next token's mask, and then the mask after each draft token, as far as the drafts would pass."""
        if self.is_over:
            return
        policy = self._policy
        try:
            policy.write_mask(rows[0])
            for index, draft_id in enumerate(draft_ids):
                if not (0 <= draft_id < self._vocab_size and rows[index, draft_id >> 5] >> (draft_id & 31) & 1):
                    return
                if policy is self._policy:
                    policy = policy.fork()
                if not policy.accept(draft_id) or policy.finish_reason:
                    return
                policy.force_next()
                policy.write_mask(rows[index + 1])
        except Exception as error:
            if policy is self._policy:  # a draft's failure matters only if the model samples that draft too
                self._error = error

    def accept(self, token_ids: Sequence[int]) -> TokenChunk | Exception:
        """Returns the sampled tokens that stand. If that is not all and the request goes on, sample the rest again."""
        if self._error:
            return self._error
        policy, chunks = self._policy, []
        try:
            policy.begin_step()
            for token_id in token_ids:
                if policy.finish_reason:  # it was over before its first token, as with max_tokens of 0
                    return policy.pop_chunk()
                if not policy.accept(token_id):
                    self._has_refused = True
                    self._has_seen_surplus_id |= token_id >= self._vocab_size
                    break
                chunks.append(policy.pop_chunk())
                if policy.finish_reason:
                    break
                policy.force_next()
            policy.end_step()
        except Exception as error:
            self._error = error
            return error
        return TokenChunk.join(chunks) if chunks else TokenChunk(())

    def _start(self, policy: Future[TokenPolicy]) -> None:
        try:
            self._policy = policy.result()
            self._policy.force_next()
        except Exception as error:
            self._error = error
        self.ready.set_result(self)
