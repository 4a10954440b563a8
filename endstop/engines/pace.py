"""Measures how long a replica takes over each step of a stream, so that a deadline can be turned into tokens."""

import math

_MEMORY_S = 1.5  # a step that long ago counts for 1/e of the latest
_STALE_S = 3.0
_MIN_STEPS = 4  # fewer say little of what the replica can do


class Pace:
    """The recent time between two steps of a stream, over all of a replica's streams. One thread may use it."""

    def __init__(self) -> None:
        self._total_s = self._num_steps = 0.0
        self._last_time = -math.inf
        self._best_s: float | None = None

    def record(self, step_s: float, now: float) -> None:
        decay = math.exp((self._last_time - now) / _MEMORY_S)
        self._total_s = decay * self._total_s + step_s
        self._num_steps = decay * self._num_steps + 1
        self._last_time = now
        if self._num_steps >= _MIN_STEPS:
            self._best_s = min(self._total_s / self._num_steps, self._best_s or math.inf)

    def step_s(self, now: float) -> float | None:
        """Returns the time that the next steps are likely to take, or None before any has been measured.

        A replica that has been idle is taken to be at its best.
        """
        return self._best_s if now - self._last_time > _STALE_S else self._total_s / self._num_steps
