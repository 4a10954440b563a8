"""Estimates how likely a draft's tokens are to be accepted, from how tokens of the same kind have fared."""

import math
from dataclasses import dataclass, field
from typing import Literal, NamedTuple, Self

CONFIDENCE_LEVELS = 10

_PRIOR_WEIGHT = 6  # a prior counts as this many tokens
# Other drafts are scored at no cost, but a draft model that stops learns nothing. So a few misses must not stop it.
_MODEL_PRIOR_WEIGHT = 24
_DECAY = 1 - 1 / 100  # so a rate is that of about the last hundred tokens of its kind


class Kind(NamedTuple):
    """A class of drafted tokens that share an acceptance rate: their drafter, and how sure it was of them."""

    drafter: Literal["guide", "lookup", "prediction", "model"]
    level: int | None = None  # the length of the match before the token, or the draft model's confidence in tenths


ANY_MODEL_TOKEN = Kind("model")  # for a token that the draft model has yet to draw


def first_guess(kind: Kind) -> float:
    """Returns the rate that is assumed for a kind until its tokens have been seen."""
    match kind:
        case Kind("lookup", int(length)):
            return 1 - 1 / (length + 0.3)  # fitted to SmolLM2's free text: 0.23, 0.57, 0.70, 0.77...
        case Kind("prediction", int(length)):
            return 1 - 0.6 / math.pow(length + 1, 1.5)  # 0.40, 0.79, 0.88, 0.93...
        case Kind("model", int(confidence)):
            return 0.3 + 0.07 * confidence
        case Kind("model"):
            return 0.65
        case _:
            return 0.95


class AcceptanceRates:
    """For each kind, the probability that a token is accepted if all before it in its draft are.

    Each sequence has rates of its own, since texts differ. They begin as those of their `parent`, the engine's.
    """

    def __init__(self, parent: Self | None = None) -> None:
        self._parent = parent
        self._counts: dict[Kind, tuple[float, float]] = {}  # accepted, and all

    def rate(self, kind: Kind) -> float:
        prior = self._parent.rate(kind) if self._parent else first_guess(kind)
        num_accepted, num_tokens = self._counts.get(kind, (0, 0))
        weight = _MODEL_PRIOR_WEIGHT if kind == ANY_MODEL_TOKEN else _PRIOR_WEIGHT
        return (num_accepted + weight * prior) / (num_tokens + weight)

    def record(self, kind: Kind, is_accepted: bool) -> None:
        num_accepted, num_tokens = self._counts.get(kind, (0, 0))
        self._counts[kind] = _DECAY * num_accepted + is_accepted, _DECAY * num_tokens + 1
        if self._parent:
            self._parent.record(kind, is_accepted)


@dataclass(slots=True)
class Draft:
    """A guess at a sequence's next tokens."""

    token_ids: list[int] = field(default_factory=list)
    kinds: list[Kind] = field(default_factory=list)
    probabilities: list[float] = field(default_factory=list)  # for each token, that it and all before it are accepted

    @property
    def probability(self) -> float:
        """The probability that the whole draft is accepted."""
        return self.probabilities[-1] if self.probabilities else 1.0

    @property
    def num_expected_tokens(self) -> float:
        return sum(self.probabilities)

    def append(self, token_id: int, kind: Kind, rates: AcceptanceRates) -> None:
        self.probabilities.append(self.probability * rates.rate(kind))
        self.token_ids.append(token_id)
        self.kinds.append(kind)
