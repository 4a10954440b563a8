"""Learns what a step costs, and picks the drafted tokens that give the most tokens a second."""

from collections import deque
from itertools import chain
from statistics import median_low
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

# Between and beyond the sizes that have been timed, a step's time is taken to go as its rows plus this many, which
# stand for reading the weights.
_OVERHEAD_ROWS = 8
_NUM_SAMPLES = 5  # for each size
_MEMORY_STEPS = 128  # a size that has not run for so long is forgotten, and so gets tried again
_LEAST_ROW_PRICE = 0.4  # of a row's usual share of a step. Noise in the timings must never make rows look free.
_ROW_NOISE = 0.2  # how far the time for a step's rows may be from its estimate


class StepCosts:
    """A runner's time for a step as a function of the step's rows, from its recent steps."""

    def __init__(self) -> None:
        self._samples: dict[int, deque[float]] = {}  # by rows: seconds for each row, the overhead's included
        self._last_steps: dict[int, int] = {}
        self._num_steps = 0
        self._sizes, self._row_s = np.ones(1), np.ones(1)

    def record(self, num_rows: int, seconds: float) -> None:
        if num_rows not in self._samples:
            # The estimate is the first sample, so that one step which lost its core does not rule a size out.
            estimates = [float(np.interp(num_rows, self._sizes, self._row_s))] if self._samples else []
            self._samples[num_rows] = deque(estimates, _NUM_SAMPLES)
        self._samples[num_rows].append(seconds / (num_rows + _OVERHEAD_ROWS))
        self._num_steps += 1
        self._last_steps[num_rows] = self._num_steps
        for size in [size for size, step in self._last_steps.items() if step <= self._num_steps - _MEMORY_STEPS]:
            del self._samples[size], self._last_steps[size]
        sizes = sorted(self._samples)
        self._sizes, self._row_s = np.array(sizes), np.array([median_low(self._samples[size]) for size in sizes])

    def estimate(self, num_rows: int) -> float:
        return float(self.estimates([num_rows])[0])

    def estimates(self, sizes: ArrayLike) -> NDArray[np.float64]:
        """Returns the seconds that a step of each size would take."""
        rows = np.asarray(sizes, np.float64)
        return np.asarray(np.interp(rows, self._sizes, self._row_s) * (rows + _OVERHEAD_ROWS))


class Plan(NamedTuple):
    """How many tokens of each draft a step should verify, and the speed that is expected of it."""

    lengths: list[int]
    tokens_per_s: float


class StepPlanner:
    """Weighs drafts against the time that their rows would add to one step."""

    def __init__(self, costs: StepCosts, num_sequences: int, num_rows: int, max_draft_rows: int) -> None:
        """`num_rows` are those that the step has without drafts."""
        self._num_sequences = num_sequences
        # A smaller expected gain is as likely to be a loss. The more rows fill the step, the less sure any gain is.
        self.least_gain = 1 + _ROW_NOISE * num_sequences / (num_sequences + _OVERHEAD_ROWS)
        # Rows of prompts and forced tokens cost the same whatever is drafted, so they count as neither time nor tokens.
        plain_s = costs.estimate(num_sequences)
        draft_rows = np.arange(max_draft_rows + 1)
        step_s = costs.estimates(num_rows + draft_rows)
        least_row_s = _LEAST_ROW_PRICE * plain_s / (num_sequences + _OVERHEAD_ROWS)
        self._step_s = plain_s + np.maximum(step_s - step_s[0], draft_rows * least_row_s)

    def plan(self, drafts: list[list[float]], drafting_s: float = 0) -> Plan:
        """Returns the fastest plan for drafts that have these `Draft.probabilities`, and take this long to make."""
        probabilities = np.fromiter(chain.from_iterable(drafts), np.float64)
        # Probabilities fall along a draft, so the likeliest tokens are always the beginnings of drafts.
        order = np.argsort(-probabilities, kind="stable")[: len(self._step_s) - 1]
        num_tokens = self._num_sequences + np.concatenate([[0], probabilities[order].cumsum()])
        speeds = num_tokens / (self._step_s[: len(num_tokens)] + drafting_s)
        num_rows = int(speeds.argmax())
        owners = np.repeat(np.arange(len(drafts)), [len(draft) for draft in drafts])
        lengths = np.bincount(owners[order[:num_rows]], minlength=len(drafts))
        return Plan(lengths.tolist(), float(speeds[num_rows]))
