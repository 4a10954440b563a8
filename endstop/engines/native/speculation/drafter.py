"""Drafts one sequence's tokens from text that is at hand, and scores every draft against what the model then wrote."""

from endstop.engines.native.generation import Generation
from endstop.engines.native.speculation.acceptance import ANY_MODEL_TOKEN, AcceptanceRates, Draft, Kind
from endstop.engines.native.speculation.lookup import PromptLookup
from endstop.engines.prediction import LONGEST_MATCH, PredictionCursor

_LEAST_PROBABILITY = 0.04  # below it, no token is worth a row


class Drafter:
    """One sequence's drafts for the coming step, and its acceptance rates.

    Every draft is scored, whether or not the step verified it. So the rates stay current while drafting has backed off.
    """

    def __init__(self, generation: Generation, engine_rates: AcceptanceRates, prompt_lookup: bool) -> None:
        self.generation = generation
        self.rates = AcceptanceRates(engine_rates)
        self.limit = 0  # the most tokens that the coming step can verify
        self.drafts: list[Draft] = []
        self._lookup = PromptLookup() if prompt_lookup else None
        request = generation.request
        self._prediction = PredictionCursor(request.prediction_ids) if request.prediction_ids else None
        self._num_known_tokens = len(request.prompt_ids)

    @property
    def best(self) -> Draft:
        return max(self.drafts, key=lambda draft: draft.num_expected_tokens, default=Draft())

    def begin_step(self, limit: int) -> None:
        """Scores the last drafts, and makes new ones from the forced text, the prediction and prompt lookup."""
        token_ids = self.generation.token_ids
        new_ids, self._num_known_tokens = token_ids[self._num_known_tokens :], len(token_ids)
        self._score(new_ids)
        if self._prediction:
            self._prediction.advance(new_ids)

        self.limit, forced_ids = limit, self.generation.likely_tokens()[:limit]
        matches: list[tuple[Kind, list[int]]] = []
        if forced_ids:
            matches.append((Kind("guide"), forced_ids))
        if self._prediction:
            matches.append((Kind("prediction", self._prediction.strength), [*self._prediction.next_tokens(limit)]))
        if self._lookup:
            length, following = self._lookup.match(token_ids, limit)
            matches.append((Kind("lookup", length), following))
        self.drafts = [
            self._draft(kind, following, len(forced_ids))
            for kind, following in matches
            if following and following[: len(forced_ids)] == forced_ids
        ]

    def _draft(self, first_kind: Kind, token_ids: list[int], num_forced: int) -> Draft:
        """Returns a draft of the tokens after a match, which each of them makes one longer."""
        draft, match_length = Draft(), first_kind.level or 0
        for index, token_id in enumerate(token_ids):
            if index < num_forced:
                kind = Kind("guide")
            else:
                kind = Kind(first_kind.drafter, min(match_length + index, LONGEST_MATCH))
            draft.append(token_id, kind, self.rates)
            if draft.probability < _LEAST_PROBABILITY:
                break
        return draft

    def _score(self, new_ids: list[int]) -> None:
        for draft in self.drafts:
            for drafted_id, kind, token_id in zip(draft.token_ids, draft.kinds, new_ids, strict=False):
                self.rates.record(kind, drafted_id == token_id)
                if kind.drafter == "model":
                    self.rates.record(ANY_MODEL_TOKEN, drafted_id == token_id)
                if drafted_id != token_id:
                    break
