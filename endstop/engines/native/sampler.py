"""Chooses a token from one row of logits, on the host."""

import copy
import math
from typing import NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from endstop.engines.native.batch import Floats, Indices
from endstop.protocol.messages import SamplingParams, TokenLogprob

BLOCK = 256
_MIN_TEMPERATURE = 1e-5  # below it, dividing would overflow, and the choice is greedy in effect
_ROUNDING_MARGIN = 0.01
MAX_SCORE = np.finfo(np.float32).max / 4


def token_logprob(logits: Floats, token_id: int, num_top: int) -> TokenLogprob:
    """Returns the token's logprob, with those of the `num_top` likeliest tokens."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    num_top = min(num_top, len(logits))
    top = np.argpartition(logprobs, -num_top)[-num_top:].tolist() if num_top else []
    top.sort(key=lambda index: (-logprobs[index], index))
    return TokenLogprob(token_id, float(logprobs[token_id]), tuple((index, float(logprobs[index])) for index in top))


class Adjustments(NamedTuple):
    """The tokens whose logits a sequence's biases and penalties change, in the order in which they apply."""

    biased_ids: Indices
    biases: Floats
    seen_ids: Indices  # for the repetition penalty
    counted_ids: Indices
    count_penalties: Floats  # for presence and frequency together


class Sampler:
    """One sequence's sampler. Its choice depends only on the logits, the parameters and the tokens so far."""

    def __init__(self, params: SamplingParams, prompt_ids: tuple[int, ...]) -> None:
        self.params = params
        self._num_output_tokens = 0
        self._biased_ids = np.array(list(params.logit_bias), np.int64)
        self._biases = np.array(list(params.logit_bias.values()), np.float32)
        self._seen = set(prompt_ids) if params.repetition_penalty != 1 else None
        self._counts: dict[int, int] | None = {} if params.presence_penalty or params.frequency_penalty else None

    def record(self, token_id: int) -> None:
        """Counts an output token, sampled or forced, for the penalties and for the next draw's seed."""
        self._num_output_tokens += 1
        if self._seen is not None:
            self._seen.add(token_id)
        if self._counts is not None:
            self._counts[token_id] = self._counts.get(token_id, 0) + 1

    def fork(self) -> Self:
        """Returns an independent sampler at the same position."""
        other = copy.copy(self)
        other._seen, other._counts = copy.copy(self._seen), copy.copy(self._counts)
        return other

    def adjust(self, logits: Floats) -> Floats:
        """Returns the logits with biases and penalties applied. The argument is not modified."""
        params = self.params
        if not (len(self._biased_ids) or self._seen or self._counts):
            return logits
        scores = logits.copy()
        if len(self._biased_ids):
            scores[self._biased_ids] += self._biases
        if self._seen:
            seen = np.fromiter(self._seen, np.int64, len(self._seen))
            values = scores[seen].astype(np.float64)
            with np.errstate(over="ignore"):
                values = np.where(values > 0, values / params.repetition_penalty, values * params.repetition_penalty)
            scores[seen] = values.clip(-MAX_SCORE, MAX_SCORE)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32, len(self._counts))
            scores[list(self._counts)] -= params.presence_penalty + params.frequency_penalty * counts
        return scores

    def adjustments(self, vocabulary_size: int) -> Adjustments | None:
        """Returns what `adjust` would do, for the device sampler, or None if it would do nothing."""
        if not (len(self._biased_ids) or self._seen or self._counts):
            return None
        seen_ids, counted_ids = np.fromiter(self._seen or (), np.int64), np.fromiter(self._counts or (), np.int64)
        # On the device, such an id would change another sequence's row, or end the process.
        token_ids = np.concatenate([self._biased_ids, seen_ids, counted_ids])
        if token_ids.min() < 0 or token_ids.max() >= vocabulary_size:
            raise IndexError(f"a bias or a penalty names a token outside the vocabulary of {vocabulary_size}")
        counts = np.fromiter((self._counts or {}).values(), np.float32)
        penalties = self.params.presence_penalty + self.params.frequency_penalty * counts
        return Adjustments(self._biased_ids, self._biases, seen_ids, counted_ids, penalties)

    @property
    def is_greedy(self) -> bool:
        return self.params.temperature < _MIN_TEMPERATURE or self.params.top_k == 1

    def choose(self, scores: Floats, attempt: int = 0) -> int:
        """Returns a token drawn from `scores`. Each `attempt` at the same position is an independent draw."""
        params, best = self.params, int(scores.argmax())
        if not np.isfinite(scores[best]):
            raise FloatingPointError(f"no token can be chosen: the best score is {scores[best]}")
        if self.is_greedy:
            return best

        token_ids = self._candidates(scores, best)
        with np.errstate(over="ignore"):
            weights = np.exp((scores[token_ids] - scores[best]) / np.float32(params.temperature))
        if params.min_p:
            weights *= weights >= params.min_p
        if 0 < params.top_k < len(weights):
            weights *= weights >= np.partition(weights, -params.top_k)[-params.top_k]
        if params.top_p < 1:
            weights *= weights >= _top_p_threshold(weights, params.top_p)

        # Drawing a block and then a token within it takes a few hundred random numbers, and not one for each token.
        # Unlike a search of the cumulative sum, an exponential race almost never depends on how the logits rounded.
        blocks = np.zeros((-(-len(scores) // BLOCK), BLOCK), np.float32)
        blocks.ravel()[token_ids] = weights
        times = self.race_times(len(blocks), attempt)
        block = _race(blocks.sum(axis=1), times[: len(blocks)])
        return block * BLOCK + _race(blocks[block], times[len(blocks) :])

    def _candidates(self, scores: Floats, best: int) -> Indices | slice:
        """Returns some tokens that include all those which `min_p` and `top_k` keep, so that the rest cost nothing."""
        params, floor = self.params, -math.inf
        if params.min_p:
            floor = float(scores[best]) + params.temperature * (math.log(params.min_p) - _ROUNDING_MARGIN)
        if 0 < params.top_k <= len(scores) // BLOCK:
            # The peaks of k different blocks are k tokens, so the kth best token is no lower than the least of them.
            peaks = np.maximum.reduceat(scores, np.arange(0, len(scores), BLOCK))
            floor = max(floor, float(np.partition(peaks, -params.top_k)[-params.top_k]))
        if floor > -float(MAX_SCORE):
            return np.flatnonzero(scores >= floor)
        return np.flatnonzero(scores > -np.inf) if params.top_k > 0 else slice(len(scores))

    def race_times(self, num_blocks: int, attempt: int = 0) -> NDArray[np.float64]:
        """Returns the next draw's random numbers: one for each block, and then one for each token of a block."""
        random = np.random.default_rng((self.params.seed % 2**64, self._num_output_tokens, attempt))
        return random.standard_exponential(num_blocks + BLOCK) + 1e-30


def _race(weights: Floats, times: NDArray[np.float64]) -> int:
    """Returns an index drawn in proportion to its weight, by an exponential race (the Gumbel-max trick)."""
    return int((weights / times).argmax())


def _top_p_threshold(weights: Floats, top_p: float) -> float:
    """Returns the smallest weight among the likeliest tokens that together hold `top_p` of the total."""
    total = float(weights.sum())
    # Tokens under this bar hold less than 1 - top_p between them, so they need no sorting.
    candidates = np.sort(weights[weights >= min(1.0, total * (1 - top_p) / len(weights))])[::-1]
    count = int(np.searchsorted(candidates.cumsum(dtype=np.float64), top_p * total))
    return float(candidates[min(count, len(candidates) - 1)])
