"""The token policy: which tokens a reply may take, and when it is over. Both engines sample under it."""

import copy
import math
import time
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Concatenate, ParamSpec, Self, TypeVar, cast

import numpy as np

from endstop.engines.pace import Pace
from endstop.engines.throttle import GuideClock, Throttle
from endstop.protocol.bitmask import WORD_WITH_BIT, Bitmask, Mask, pack
from endstop.protocol.errors import RequestError, missed_deadline
from endstop.protocol.messages import FinishReason, GenerationRequest, Segment, TokenChunk

if TYPE_CHECKING:  # the native engine can run unguided without the guidance libraries
    from endstop.formats.guide import ReplyGuide
    from endstop.guidance.guide import Guide

P = ParamSpec("P")
T = TypeVar("T")

_MAX_REFUSALS = 64  # in a row. A sound guide needs under half as many, and an engine must never be held in a loop.
_TOKENS_PER_JUMP = 2  # in a JSON ending, for an engine that appends forced tokens without a step of their own


def _timed(method: Callable[Concatenate["TokenPolicy", P], T]) -> Callable[Concatenate["TokenPolicy", P], T]:
    """Counts a method's time against the request's guide."""

    @wraps(method)
    def timed(policy: "TokenPolicy", /, *args: P.args, **kwargs: P.kwargs) -> T:
        if not policy.is_guided:
            return method(policy, *args, **kwargs)
        clock = policy.clock
        start = clock.read() - clock.spent_s  # so that a timed method may call another
        result = method(policy, *args, **kwargs)
        clock.spent_s = clock.read() - start
        return result

    return timed


class TokenPolicy:
    """Applies one request's guide, stop tokens, `min_tokens`, `max_tokens` and deadline.

    An engine samples under `mask` and calls `accept`, and samples again if that refuses. It may instead sample with
    no mask, and make one only after a refusal. `pop_chunk` then gives the tokens, with all that is known of them.
    """

    def __init__(
        self,
        request: GenerationRequest,
        vocab_size: int,
        guide: "Guide | None" = None,
        pace: Pace | None = None,
        throttle: Throttle | None = None,
    ) -> None:
        """`guide` is new, and is a `ReplyGuide` if the request has a reply format. Earlier tokens are replayed here."""
        self.is_guided = bool(request.constraints)  # a reply that only thinks has a guide too, which refuses nothing
        if self.is_guided and guide is None:
            raise RequestError("This engine was loaded without guidance, so it cannot enforce a constraint.")
        self._sampling = sampling = request.sampling
        self._vocab_size = vocab_size
        self._guide = guide
        self._has_segments = request.reply_format is not None
        self._stop_ids = [token_id for token_id in sampling.stop_token_ids if token_id < vocab_size]
        self._min_tokens = sampling.max_tokens if sampling.ignore_eos and self.is_guided else sampling.min_tokens
        self._max_tokens = sampling.max_tokens  # or fewer, if no more fit before the deadline
        self._deadline = request.deadline
        self._closes_in_time = self.is_guided and request.closes_within_budget
        self._has_forced_text = any(each.kind == "schema" for each in request.constraints)
        self._pace = pace or Pace()
        self.clock = GuideClock(throttle or Throttle())
        self._has_rested = False  # then the time since the last step says nothing of the engine's pace
        self._step_time: float | None = None
        self._is_resumed = bool(request.output_ids)
        self._forced_ids: list[int] = []  # the next tokens, which the guide has taken already
        self._early_segments: list[Segment] = []  # of those
        self._num_refusals = 0
        self._new_ids: list[int] = []  # since the last chunk
        self._num_reported_pointers = 0

        self.num_tokens = self._num_timed_tokens = len(request.output_ids)
        self._has_stop_token = bool(request.output_ids) and request.output_ids[-1] in sampling.stop_token_ids
        if self._guide and self.is_guided:
            self._guide.replay(request.output_ids)
        else:
            for token_id in request.output_ids:
                self._observe(token_id)

    @property
    def finish_reason(self) -> FinishReason | None:
        if self._forced_ids:
            return None
        if self._has_stop_token or (self.is_guided and self._guide and self._guide.is_finished):
            return "stop"
        return "length" if self.num_tokens >= self._max_tokens else None

    @property
    def is_restricted(self) -> bool:
        """Whether the mask may lack any token of the vocabulary."""
        return self.is_guided or self._holds_off_end

    def begin_step(self, may_jump: bool = False) -> None:
        """Call it in each step, before `accept`. It times the steps, and cuts the budget to what the deadline leaves.

        At a reply's first step, it raises `RequestError` if that is too little for a whole document.
        """
        now, is_first = time.monotonic(), self._step_time is None and not self._is_resumed
        if self._step_time is not None and not self._has_rested:
            self._pace.record(now - self._step_time, now)
        self._step_time = now
        if self._deadline is None or self.finish_reason:
            return
        left_s, step_s = self._deadline - time.time(), self._pace.step_s(now)
        num_later_steps = max(0, left_s) // step_s if step_s else math.inf
        guide = self._guide if self._closes_in_time else None
        if is_first and left_s < 0:
            raise missed_deadline("it passed before the first token")
        tokens_per_step = _TOKENS_PER_JUMP if may_jump and self._has_forced_text else 1
        if is_first and guide and guide.required_tokens > (1 + num_later_steps) * tokens_per_step:
            needs = f"a valid reply needs {guide.required_tokens:g} tokens"
            raise missed_deadline(
                f"{needs}, a step takes {1000 * (step_s or 0):.0f} ms, and {1000 * left_s:.0f} ms are left"
            )
        if not self._forced_ids:  # or else the guide is ahead
            num_left = min(self._sampling.max_tokens - self.num_tokens, 1 + num_later_steps)
            self._max_tokens = self.num_tokens + int(guide.set_budget(num_left) if guide else num_left)

    def end_step(self) -> None:
        """Call it after a step's tokens. It raises `RequestError` for a guide that is far too slow.

        An engine that has other work should then leave the request out of its steps until `clock.rests_until`.
        """
        num_new, self._num_timed_tokens = self.num_tokens - self._num_timed_tokens, self.num_tokens
        self._has_rested = self.is_guided and not self.finish_reason and self.clock.end_step(num_new)
        if self._has_rested and self._deadline is not None and self._guide:  # leave time for each token of an ending
            share_s = (self._deadline - time.time()) / (self._guide.required_tokens + 2)
            self.clock.rests_until = min(self.clock.rests_until, time.monotonic() + share_s)

    @_timed
    def mask(self) -> Mask:
        """Returns the tokens worth sampling next. Do not change it."""
        if self._forced_ids:
            mask = np.zeros(self._vocab_size, np.bool_)
            mask[self._forced_ids[0]] = True
            return mask
        mask = self._guide.mask() if self._guide and self.is_guided else np.ones(self._vocab_size, np.bool_)
        if not self._holds_off_end:
            return mask
        going_on = mask.copy()
        going_on[self._stop_ids] = False
        return going_on if going_on.any() else mask  # a guide may leave nothing but the end

    def write_mask(self, words: Bitmask) -> None:
        """Writes `mask` as bits, into exactly as many words as the vocabulary needs."""
        if self._forced_ids:
            words.fill(0)
            words[self._forced_ids[0] >> 5] = WORD_WITH_BIT[self._forced_ids[0] & 31]
        else:
            self._write_mask(words)

    @_timed
    def _write_mask(self, words: Bitmask) -> None:
        if self._guide and self.is_guided and not self._holds_off_end:
            self._guide.write_mask(words)
        else:
            words[:] = pack(self.mask())

    @_timed
    def allows(self, token_id: int) -> bool:
        """A quick test of one token. True means that the mask has it; after False, ask the mask."""
        if self._forced_ids:
            return token_id == self._forced_ids[0]
        if self._is_early_stop(token_id):
            return False
        return self._guide.allows(token_id) if self._guide and self.is_guided else True

    def accept(self, token_id: int) -> bool:
        """Takes a sampled token, or refuses it. Raises `RequestError` after too many refusals in a row."""
        if not (token_id == self._forced_ids[0] if self._forced_ids else self._passes(token_id)):
            self._num_refusals += 1
            if self._num_refusals > _MAX_REFUSALS:  # as when the logits are NaN, and the sampler ignores its mask
                raise RequestError("Generation failed: the request accepts no token that the model offers.", status=500)
            return False
        self._forced_ids, self._num_refusals = self._forced_ids[1:], 0
        self._record([token_id])
        return True

    def jump_forward(self) -> list[int]:
        """Takes and returns all the tokens that the guide forces next, for an engine that can append them itself."""
        token_ids = self._take_forced(self._max_tokens - self.num_tokens)
        self._record(token_ids)
        return token_ids

    def force_next(self, limit: int = 1) -> None:
        """Narrows the next masks to up to `limit` forced tokens, for an engine that must sample every token."""
        if not self._forced_ids:
            self._forced_ids = self._take_forced(min(limit, self._max_tokens - self.num_tokens))

    @_timed
    def likely_tokens(self) -> list[int]:
        """Returns a draft of the next tokens from the text that the guide forces."""
        return self._guide.likely_tokens() if self._guide else []

    def pop_chunk(self) -> TokenChunk:
        """Returns the tokens taken since the last call."""
        token_ids, self._new_ids = tuple(self._new_ids), []
        guide, finish_reason = self._guide, self.finish_reason
        if guide is None:
            return TokenChunk(token_ids, finish_reason=finish_reason)
        pointers = guide.closed_at[self._num_reported_pointers :]
        self._num_reported_pointers += len(pointers)
        segments = []
        if self._has_segments:
            reply_guide = cast("ReplyGuide", guide)
            if finish_reason:
                reply_guide.flush()
            segments = [*self._early_segments, *reply_guide.pop_segments()]
            num_due = sum(each.position < self.num_tokens for each in segments) if self._forced_ids else len(segments)
            segments, self._early_segments = segments[:num_due], segments[num_due:]
        return TokenChunk(
            token_ids,
            finish_reason=finish_reason,
            closed_at=tuple(pointers),
            segments=tuple(segments),
            has_fallen_back=guide.fallback is not None,
        )

    def fork(self) -> Self:
        """Returns an independent policy at the same position, with which to try draft tokens."""
        other = copy.copy(self)
        other._guide, other._new_ids = self._guide and self._guide.fork(), list(self._new_ids)
        return other

    @_timed
    def _passes(self, token_id: int) -> bool:
        if token_id >= self._vocab_size:  # a model's output layer is often wider than its vocabulary
            return False
        if self._is_early_stop(token_id) and not self.mask()[token_id]:
            return False
        if self._guide and self.is_guided:
            return self._guide.accept(token_id)
        self._observe(token_id)
        return True

    @property
    def _holds_off_end(self) -> bool:
        return self.num_tokens < self._min_tokens and (self._guide is None or self._guide.may_be_prolonged)

    def _is_early_stop(self, token_id: int) -> bool:
        return self._holds_off_end and token_id in self._sampling.stop_token_ids

    def _observe(self, token_id: int) -> None:
        """Shows a token of an unguided reply to the guide that tells its thinking from its content."""
        if self._guide and token_id not in self._sampling.stop_token_ids:
            self._guide.take(token_id)

    @_timed
    def _take_forced(self, limit: int) -> list[int]:
        return self._guide.take_forced(limit) if self._guide and not self.finish_reason else []

    def _record(self, token_ids: list[int]) -> None:
        if token_ids:
            self._new_ids += token_ids
            self.num_tokens += len(token_ids)
            self._has_stop_token = token_ids[-1] in self._sampling.stop_token_ids
