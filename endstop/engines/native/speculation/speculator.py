"""Chooses each step's drafts. Its choices follow the clock, but they decide only how many steps a reply takes."""

from typing import cast

from endstop.engines.native.batch import Span
from endstop.engines.native.generation import Generation
from endstop.engines.native.speculation.acceptance import AcceptanceRates
from endstop.engines.native.speculation.costs import StepCosts, StepPlanner
from endstop.engines.native.speculation.draft_model import DraftModel
from endstop.engines.native.speculation.drafter import Drafter
from endstop.engines.native.speculation.model_drafter import ModelDrafter

_LONGEST_SPAN = 16  # with its draft. A step this long is bound by arithmetic, so more rows would save next to nothing.


class Speculator:
    """Drafts tokens for an engine's sequences, and offers those that are expected to save more time than they take."""

    def __init__(self, prompt_lookup: bool, draft_model: DraftModel | None = None) -> None:
        self._prompt_lookup = prompt_lookup
        self._model_drafter = ModelDrafter(draft_model) if draft_model else None
        self._costs = StepCosts()
        self._greedy_rates, self._sampled_rates = AcceptanceRates(), AcceptanceRates()
        self._drafters: dict[Generation, Drafter] = {}

    def draft(self, spans: list[Span], max_step_tokens: int) -> list[tuple[int, ...]]:
        """Returns a draft for each span, which may be empty. Together they fit in the rows that the spans leave."""
        num_rows = sum(span.end - span.start for span in spans)
        spare_rows, drafters = max_step_tokens - num_rows, {}
        for index, span in enumerate(spans):
            generation = cast(Generation, span.sequence)
            limit = min(spare_rows, _LONGEST_SPAN - (span.end - span.start), generation.max_draft_tokens)
            if limit > 0:
                drafters[index] = self._drafter(generation)
                drafters[index].begin_step(limit)
        drafts: list[tuple[int, ...]] = [() for _ in spans]
        if not (self._model_drafter or any(drafter.drafts for drafter in drafters.values())):
            return drafts

        max_draft_rows = sum(drafter.limit for drafter in drafters.values())
        planner = StepPlanner(self._costs, len(spans), num_rows, min(spare_rows, max_draft_rows))
        drafting_s = self._model_drafter.add_drafts(list(drafters.values()), planner) if self._model_drafter else 0
        best = [drafter.best for drafter in drafters.values()]
        plan = planner.plan([draft.probabilities for draft in best], drafting_s)
        for index, draft, length in zip(drafters, best, plan.lengths, strict=True):
            drafts[index] = tuple(draft.token_ids[:length])
        return drafts

    def record_step(self, num_rows: int, seconds: float) -> None:
        """Learns from the time that the target model took over a step, with or without drafts."""
        self._costs.record(num_rows, seconds)

    def forget(self, generation: Generation) -> None:
        self._drafters.pop(generation, None)
        if self._model_drafter:
            self._model_drafter.model.forget(generation)

    def close(self) -> None:
        if self._model_drafter:
            self._model_drafter.model.close()

    def _drafter(self, generation: Generation) -> Drafter:
        if generation not in self._drafters:
            rates = self._greedy_rates if generation.is_greedy else self._sampled_rates
            self._drafters[generation] = Drafter(generation, rates, self._prompt_lookup)
        return self._drafters[generation]
