"""Decides when the draft model runs, for which sequences and for how many tokens."""

from endstop.engines.native.speculation.acceptance import ANY_MODEL_TOKEN, CONFIDENCE_LEVELS, Draft, Kind, first_guess
from endstop.engines.native.speculation.costs import StepPlanner
from endstop.engines.native.speculation.draft_model import DraftModel, Guess
from endstop.engines.native.speculation.drafter import Drafter

_LEAST_HORIZON = 64  # a reply is expected to go on for this many tokens, or for as many as it already has
_PROBE_SHARE = 0.01  # of the engine's time, for finding out whether a draft model that lost would now win


class ModelDrafter:
    """Runs the draft model for as long as each further token is expected to make the step faster, its time counted."""

    def __init__(self, model: DraftModel) -> None:
        self.model = model
        self._probe_budget_s = 0.0

    def add_drafts(self, drafters: list[Drafter], planner: StepPlanner) -> float:
        """Gives a draft from the model to those drafters for which it pays. Returns the seconds that this took."""
        drafts, drafting_s = {drafter: Draft() for drafter in self._choose(drafters, planner)}, 0.0
        guess = self.model.guess_first
        while drafts:
            drafting_s += self.model.costs.estimate(len(drafts))
            guesses, guess = guess(drafter.generation for drafter in drafts), self.model.guess_next
            growing = {}
            for drafter, draft in drafts.items():
                if drafter.generation in guesses and self._append(drafter, draft, guesses[drafter.generation]):
                    growing[drafter] = draft
            speed = planner.plan([drafter.best.probabilities for drafter in drafters], drafting_s).tokens_per_s
            drafts = growing if self._speed_if_extended(drafters, growing, planner, drafting_s) > speed else {}
        return drafting_s

    def _append(self, drafter: Drafter, draft: Draft, guess: Guess) -> bool:
        """Adds a guess to the model's draft for a sequence. Returns whether another may follow it."""
        if not draft.token_ids:
            drafter.drafts.append(draft)
        level = min(int(guess.confidence * CONFIDENCE_LEVELS), CONFIDENCE_LEVELS - 1)
        draft.append(guess.token_id, Kind("model", level), drafter.rates)
        is_end = guess.token_id in drafter.generation.request.sampling.stop_token_ids
        return self._room(drafter, draft) > 0 and not is_end

    def _choose(self, drafters: list[Drafter], planner: StepPlanner) -> list[Drafter]:
        """Returns the drafters for which the model should run in this step."""
        candidates = {drafter: Draft() for drafter in drafters if self._is_candidate(drafter)}
        if not candidates:
            return []
        speed = planner.plan([drafter.best.probabilities for drafter in drafters]).tokens_per_s
        model_speed = self._speed_if_extended(drafters, candidates, planner, 0) / planner.least_gain
        if model_speed > speed:
            saved_s = (1 / speed - 1 / model_speed) * len(drafters) / len(candidates)
            if chosen := [drafter for drafter in candidates if self._repays_catching_up(drafter, saved_s)]:
                self._probe_budget_s = 0
                return chosen
        # A probe can correct the model's rate and its time. It is no use if the step has no rows for a usual draft.
        usual = [[first_guess(ANY_MODEL_TOKEN)] if each in candidates else each.best.probabilities for each in drafters]
        if planner.plan(usual).tokens_per_s <= speed * planner.least_gain:
            return []
        self._probe_budget_s += _PROBE_SHARE * len(drafters) / speed
        return self._probe(list(candidates))

    def _is_candidate(self, drafter: Drafter) -> bool:
        """Returns whether the model's first token would be likelier than that of a draft which costs no time."""
        generation, best = drafter.generation, drafter.best
        is_first_step = generation.num_computed_tokens < len(generation.request.prompt_ids)  # nothing may delay it
        if is_first_step or not self.model.can_draft(generation):
            return False
        return not best.probabilities or best.probabilities[0] < drafter.rates.rate(ANY_MODEL_TOKEN)

    def _repays_catching_up(self, drafter: Drafter, saved_s: float) -> bool:
        """Returns whether saving this time on each token to come would outweigh computing the earlier ones."""
        generation = drafter.generation
        horizon = min(generation.max_draft_tokens, max(_LEAST_HORIZON, generation.num_output_tokens))
        return self.model.catch_up_s(generation) < saved_s * horizon

    def _probe(self, candidates: list[Drafter]) -> list[Drafter]:
        """Returns the candidate that is cheapest to draft for, if the budget for probes can pay for it."""
        guess_s = self.model.costs.estimate(1)
        if self._probe_budget_s < guess_s:
            return []
        cheapest = min(candidates, key=lambda drafter: self.model.catch_up_s(drafter.generation))
        probe_s = guess_s + self.model.catch_up_s(cheapest.generation)
        if self._probe_budget_s < probe_s:
            return []
        self._probe_budget_s -= probe_s
        return [cheapest]

    def _speed_if_extended(
        self, drafters: list[Drafter], drafts: dict[Drafter, Draft], planner: StepPlanner, drafting_s: float
    ) -> float:
        """Returns the tokens a second expected if the model adds to these drafts, as many tokens as is best."""
        probabilities = {drafter: drafter.best.probabilities for drafter in drafters}
        best_speed, count = 0.0, 0
        while growing := [drafter for drafter, draft in drafts.items() if self._room(drafter, draft) > count]:
            count += 1
            drafting_s += self.model.costs.estimate(len(growing))
            for drafter in growing:
                draft, rate = drafts[drafter], drafter.rates.rate(ANY_MODEL_TOKEN)
                further = [draft.probability * rate**depth for depth in range(1, count + 1)]
                probabilities[drafter] = draft.probabilities + further
            speed = planner.plan(list(probabilities.values()), drafting_s).tokens_per_s
            if speed <= best_speed:
                break
            best_speed = speed
        return best_speed

    def _room(self, drafter: Drafter, draft: Draft) -> int:
        return min(drafter.limit, self.model.max_draft_tokens) - len(draft.token_ids)
