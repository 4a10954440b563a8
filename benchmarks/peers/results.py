"""What was measured, and the ratios that the targets are set on."""

import math
import statistics
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.peers.workloads import EXTRACTION, FREE_TEXT, LONG_PROMPT, SHARED_PREFIX

ENDSTOP, ENDSTOP_INT8, ENGINE = "Endstop", "Endstop int8", "engine alone"
NO_LOOKUP = "engine alone, no lookup"
LLAMA_F16, LLAMA_Q8, GENERATE = "llama-server f16", "llama-server q8_0", "transformers"


@dataclass(frozen=True)
class Result:
    """One contender's turn at one workload."""

    model: str
    workload: str
    concurrency: int
    contender: str
    round: int
    tokens_per_reply: float
    tokens_per_s: float
    valid_per_s: float
    first_token_p50_ms: float
    first_token_p99_ms: float
    num_valid: int
    num_replies: int
    memory_gib: float | None

    @property
    def speed(self) -> float:
        """Valid replies a second, except that a lone long prompt is judged by its first token."""
        if self.workload == LONG_PROMPT and self.concurrency == 1:
            return 1000 / self.first_token_p50_ms
        return self.valid_per_s


class Comparison(NamedTuple):
    workload: str
    ours: str
    theirs: str
    targets: dict[int, float]  # by concurrency


COMPARISONS = [
    Comparison(FREE_TEXT, ENDSTOP, LLAMA_F16, {1: 1.0, 16: 1.2}),
    Comparison(FREE_TEXT, ENDSTOP_INT8, LLAMA_Q8, {1: 1.0, 16: 1.2}),
    Comparison(EXTRACTION, ENDSTOP, LLAMA_F16, {1: 1.5, 16: 1.5}),
    Comparison(LONG_PROMPT, ENDSTOP, LLAMA_F16, {1: 1.0}),
    Comparison(SHARED_PREFIX, ENDSTOP, LLAMA_F16, {}),
    Comparison(FREE_TEXT, ENDSTOP, GENERATE, {1: 4.0, 16: 2.5}),
    Comparison(FREE_TEXT, ENDSTOP, ENGINE, {1: 0.9, 16: 0.9}),
    Comparison(FREE_TEXT, ENGINE, NO_LOOKUP, {}),
]

Cells = dict[tuple[str, str, int, str], list[Result]]


def has_target(contender: str, workload: str, concurrency: int) -> bool:
    return any(
        each.workload == workload and contender in (each.ours, each.theirs) and concurrency in each.targets
        for each in COMPARISONS
    )


def by_cell(results: list[Result]) -> Cells:
    """Each model, workload, concurrency and contender's rounds."""
    cells: Cells = {}
    for each in results:
        cells.setdefault((each.model, each.workload, each.concurrency, each.contender), []).append(each)
    return cells


def ratios(cells: Cells, comparison: Comparison, model: str, concurrency: int) -> list[float]:
    """One for each round in which both ran."""
    ours, theirs = (cells.get((model, comparison.workload, concurrency, name), []) for name in comparison[1:3])
    return [one.speed / other.speed if other.speed else math.inf for one, other in zip(ours, theirs, strict=False)]


def median_of(rounds: list[Result], field: str) -> float | None:
    values = [value for each in rounds if (value := getattr(each, field)) is not None]
    return statistics.median(values) if values else None
