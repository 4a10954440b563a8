"""Chooses a token from one row of logits, on the host."""

import numpy as np

from endstop.engines.native.batch import Floats
from endstop.protocol.messages import SamplingParams, TokenLogprob

_BLOCK = 256
_MIN_TEMPERATURE = 1e-5  # below it, dividing would overflow, and the choice is greedy in effect
_MAX_SCORE = np.finfo(np.float32).max / 4


def token_logprob(logits: Floats, token_id: int, num_top: int) -> TokenLogprob:
    """Returns the token's logprob, with those of the `num_top` likeliest tokens."""
    shifted = logits - logits.max()
    logprobs = shifted - np.log(np.exp(shifted).sum())
    num_top = min(num_top, len(logits))
    top = np.argpartition(logprobs, -num_top)[-num_top:].tolist() if num_top else []
    top.sort(key=lambda index: (-logprobs[index], index))
    return TokenLogprob(token_id, float(logprobs[token_id]), tuple((index, float(logprobs[index])) for index in top))


class Sampler:
    """One sequence's sampler. Its choice depends only on the logits, the parameters and the tokens so far."""

    def __init__(self, params: SamplingParams, prompt_ids: tuple[int, ...]) -> None:
        self._params = params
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

    def adjust(self, logits: Floats) -> Floats:
        """Returns the logits with biases and penalties applied. The argument is not modified."""
        params = self._params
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
            scores[seen] = values.clip(-_MAX_SCORE, _MAX_SCORE)
        if self._counts:
            counts = np.fromiter(self._counts.values(), np.float32, len(self._counts))
            scores[list(self._counts)] -= params.presence_penalty + params.frequency_penalty * counts
        return scores

    @property
    def is_greedy(self) -> bool:
        return self._params.temperature < _MIN_TEMPERATURE or self._params.top_k == 1

    def choose(self, scores: Floats, attempt: int = 0) -> int:
        """Returns a token drawn from `scores`. Each `attempt` at the same position is an independent draw."""
        params, best = self._params, int(scores.argmax())
        if not np.isfinite(scores[best]):
            raise FloatingPointError(f"no token can be chosen: the best score is {scores[best]}")
        if self.is_greedy:
            return best

        weights = np.zeros(-(-len(scores) // _BLOCK) * _BLOCK, np.float32)
        with np.errstate(over="ignore"):
            np.exp((scores - scores[best]) / np.float32(params.temperature), out=weights[: len(scores)])
        if params.min_p:
            weights *= weights >= params.min_p
        if 0 < params.top_k < len(scores):
            weights *= weights >= np.partition(weights, -params.top_k)[-params.top_k]
        if params.top_p < 1:
            weights *= weights >= _top_p_threshold(weights, params.top_p)

        # Drawing a block and then a token within it takes a few hundred random numbers, and not one for each token.
        # Unlike a search of the cumulative sum, an exponential race almost never depends on how the logits rounded.
        random = np.random.default_rng((params.seed % 2**64, self._num_output_tokens, attempt))
        blocks = weights.reshape(-1, _BLOCK)
        block = _race(blocks.sum(axis=1), random)
        return block * _BLOCK + _race(blocks[block], random)


def _race(weights: Floats, random: np.random.Generator) -> int:
    """Returns an index drawn in proportion to its weight, by an exponential race (the Gumbel-max trick)."""
    return int((weights / (random.standard_exponential(len(weights)) + 1e-30)).argmax())


def _top_p_threshold(weights: Floats, top_p: float) -> float:
    """Returns the smallest weight among the likeliest tokens that together hold `top_p` of the total."""
    total = float(weights.sum())
    # Tokens under this bar hold less than 1 - top_p between them, so they need no sorting.
    candidates = np.sort(weights[weights >= min(1.0, total * (1 - top_p) / len(weights))])[::-1]
    count = int(np.searchsorted(candidates.cumsum(dtype=np.float64), top_p * total))
    return float(candidates[min(count, len(candidates) - 1)])
