"""Keeps a slow guide from slowing its neighbours, since all guides run on their engine's one thread.

A guide that takes more than its allowance makes its request sit out steps, for as long as other requests can use them.
"""

import time

from endstop.protocol.errors import RequestError

ALLOWANCE_S = 0.0005  # for each step. A usual guide takes a tenth of this.
LIMIT_S = 1.0  # for each token, past which the request is ended
_MAX_SAVED_S = 0.02  # of the allowance that earlier steps left unused
_TRIAL_STEPS = 8
_SURELY_SLOW_S = 0.5  # by the wall clock, unless the thread has had much less CPU time than that
_CPU_MARGIN = 1.25
_MARK_INTERVAL = 16  # steps
_REST_PER_SECOND = 12  # so slow guides together get a thirteenth of the engine's time


class Throttle:
    """What one engine's requests share. One thread may use it."""

    def __init__(self) -> None:
        self._resting: set[GuideClock] = set()
        self._num_steps = 0
        self._cpu_mark_s = 0.0

    def note_step(self) -> None:
        if self._num_steps % _MARK_INTERVAL == 0:
            self._cpu_mark_s = time.thread_time()
        self._num_steps += 1

    def recent_cpu_s(self) -> float:
        """Returns the thread's CPU time over the last few steps, which is the most that the last one can have taken."""
        return time.thread_time() - self._cpu_mark_s

    def num_resting_with(self, clock: "GuideClock", now: float) -> int:
        self._resting = {each for each in self._resting if each.rests_until > now} | {clock}
        return len(self._resting)


class GuideClock:
    """Counts one request's time in its guide.

    It goes by the thread's CPU time, since a busy machine stretches the wall clock. But that takes a
    system call to read, so a guide that begins quickly is timed by the wall clock until it looks slow.
    """

    def __init__(self, throttle: Throttle) -> None:
        self.read = time.thread_time
        self.spent_s = 0.0  # since the last step ended
        self.rests_until = 0.0  # a monotonic time
        self._throttle = throttle
        self._saved_s = _MAX_SAVED_S
        self._num_steps = 0

    def end_step(self, num_tokens: int) -> bool:
        """Returns whether the request must now rest. Raises `RequestError` if the step has passed the limit."""
        spent_s, self.spent_s = self.spent_s, 0.0
        self._saved_s = min(self._saved_s + ALLOWANCE_S - spent_s, _MAX_SAVED_S)
        self._num_steps += 1
        if self._saved_s >= 0:
            if self._num_steps == _TRIAL_STEPS and not self.rests_until:
                self.read = time.perf_counter
            self._throttle.note_step()
            return False
        if self.read is time.perf_counter:
            self.read = time.thread_time
            if not _SURELY_SLOW_S < spent_s <= _CPU_MARGIN * self._throttle.recent_cpu_s():
                self._saved_s = _MAX_SAVED_S
                return False
        if (token_s := spent_s / max(1, num_tokens)) > LIMIT_S:
            raise RequestError(
                f"The constraint took {token_s:.1f} s to guide one token, and the limit is {LIMIT_S:g} s. Simplify it: "
                "the usual causes are a large minItems with uniqueItems, and many alternatives in a pattern or oneOf.",
                code="constraint_too_slow",
            )
        now, excess_s, self._saved_s = time.monotonic(), -self._saved_s, 0.0
        rest_s = _REST_PER_SECOND * excess_s * self._throttle.num_resting_with(self, now)
        # A step may come during a rest: vLLM has begun it already, or the engine has nothing else to do. In the second
        # case no neighbour has lost anything, so rests add up only so far.
        self.rests_until = max(self.rests_until, min(max(now, self.rests_until) + rest_s, now + 2 * rest_s))
        return True
