from dataclasses import dataclass, field

import pytest

from endstop.engines.native.speculation import draft_model
from endstop.engines.native.speculation.costs import StepCosts
from endstop.engines.native.speculation.speculator import Speculator
from tests.engines.driving import open_engine


@dataclass
class Machine:
    """Stands in for the clock. A step's time goes as its rows, but is at least that of `free_rows` rows."""

    free_rows: int = 16
    draft_share: float = 0.01  # a draft model's time over the target's
    steps: list[int] = field(default_factory=list)  # the rows of each
    draft_steps: list[int] = field(default_factory=list)

    def seconds(self, num_rows):
        return max(num_rows, self.free_rows) / 100

    @property
    def total_s(self):
        return sum(map(self.seconds, self.steps)) + self.draft_share * sum(map(self.seconds, self.draft_steps))

    def reset(self):
        self.steps.clear()
        self.draft_steps.clear()


@pytest.fixture(scope="module")
def plain(tiny_folder):
    with open_engine(tiny_folder, prompt_lookup=False) as engine:
        yield engine


@pytest.fixture(autouse=True)
def machine(monkeypatch):
    machine, record_step = Machine(), Speculator.record_step

    def record_modelled_step(speculator, num_rows, seconds):
        machine.steps.append(num_rows)
        record_step(speculator, num_rows, machine.seconds(num_rows))

    class DraftCosts(StepCosts):
        def record(self, num_rows, seconds):
            machine.draft_steps.append(num_rows)
            super().record(num_rows, machine.draft_share * machine.seconds(num_rows))

    monkeypatch.setattr(Speculator, "record_step", record_modelled_step)
    monkeypatch.setattr(draft_model, "StepCosts", DraftCosts)
    return machine
