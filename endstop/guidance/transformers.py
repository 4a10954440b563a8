"""Guided output for transformers' `generate`. This is the one module of the package that imports torch.

processor = GuidedLogitsProcessor(constraint, max_new_tokens=40)
model.generate(**inputs, logits_processor=[processor], max_new_tokens=40)
"""

import numpy as np
import torch
from numpy.typing import NDArray
from transformers import LogitsProcessor

from endstop.guidance.compiled import CompiledConstraint
from endstop.guidance.guide import Guide

_TokenIds = tuple[int, ...]  # one row's prompt, or the reply that it has generated
_TRIES_PER_CANDIDATE = 4


class GuidedLogitsProcessor(LogitsProcessor):  # type: ignore[misc]
    """Makes every sequence a valid document within `max_new_tokens`, which must be what `generate` is given too.

    Make one for each `generate`: a used one cannot tell a prompt that continues its last reply from that reply.

    A guide may refuse a token of its mask, but `generate` cannot sample twice. So this tries the likeliest tokens
    beforehand, and leaves only the first `top_k` that pass. The default is transformers' own default for sampling.
    """

    def __init__(self, constraint: CompiledConstraint, max_new_tokens: int, top_k: int = 50) -> None:
        """Raises `BudgetError` if no document fits. `top_k=1` is enough for greedy decoding, and is the fastest."""
        if top_k < 1:
            raise ValueError(f"top_k is {top_k}, but must be 1 or more.")
        if not constraint.info.end_ids:
            raise ValueError("The tokenizer has no end token, so generate could not stop at the end of a document.")
        self._info = constraint.info
        self._first_guide = constraint.guide(max_new_tokens)
        self._top_k = top_k
        self._prompts = torch.empty(0, 0)
        # The guides of the last step, keyed by prompt and reply, since beam search reorders the rows.
        self._guides: dict[tuple[_TokenIds, _TokenIds], Guide | None] = {}

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        if not self._continues(input_ids):
            self._prompts, self._guides = input_ids.clone(), {}
        keys = self._split(input_ids)
        self._guides = {key: self._guide_after(*key) for key in dict.fromkeys(keys)}
        allowed = torch.zeros(scores.shape, dtype=torch.bool)
        for row, key, row_scores in zip(allowed, keys, scores.detach().float().cpu().numpy(), strict=True):
            row[self._candidates(self._guides[key], row_scores)] = True
        allowed = allowed.to(scores.device)
        # An earlier processor, such as that of min_new_tokens, may have ruled out all that the document permits.
        is_stuck = ~(allowed & scores.isfinite()).any(dim=1, keepdim=True)
        return scores.masked_fill(is_stuck, 0).masked_fill(~allowed, -torch.inf)

    def closed_at(self, sequences: torch.Tensor) -> list[list[str]]:
        """Returns, for each of the last `generate`'s sequences, the pointers of the values cut short or filled in."""
        guides = (self._guide_after(*key) for key in self._split(sequences))
        return [guide.closed_at if guide else [""] for guide in guides]

    def _split(self, input_ids: torch.Tensor) -> list[tuple[_TokenIds, _TokenIds]]:
        length = self._prompts.shape[1]
        return [(tuple(row[:length]), tuple(row[length:])) for row in input_ids.tolist()]

    def _continues(self, input_ids: torch.Tensor) -> bool:
        """Whether this is the next step of the same generation. If not, it is the first step of another."""
        length = self._prompts.shape[1]
        if not self._guides or input_ids.shape[1] <= length or not input_ids[:, :length].equal(self._prompts):
            return False
        if all((prompt, reply[:-1]) in self._guides for prompt, reply in self._split(input_ids)):
            return True
        raise ValueError(
            "These tokens begin with the last prompt, but are not the next step of its reply. "
            "Make a new GuidedLogitsProcessor for them. Assisted generation is not supported."
        )

    def _guide_after(self, prompt: _TokenIds, reply: _TokenIds) -> Guide | None:
        """Returns the guide after a row's reply, or None for a beam that was kept although its token was ruled out."""
        if (prompt, reply[:-1]) in self._guides:
            guide, new_ids = self._guides[prompt, reply[:-1]], reply[-1:]
        else:  # the first step, or a beam that ended some steps ago
            guide, new_ids = self._first_guide, reply
        if guide is None:
            return None
        guide = guide.fork()
        is_valid = all(guide.is_finished or guide.accept(token_id) for token_id in new_ids)  # padding follows the end
        return guide if is_valid else None

    def _candidates(self, guide: Guide | None, scores: NDArray[np.float32]) -> list[int]:
        """Returns the likeliest tokens that the guide is certain to accept."""
        if guide is None or guide.is_finished:
            return self._info.end_ids
        while True:
            options = np.flatnonzero(guide.mask())
            favourite = int(options[scores[options].argmax()])
            if guide.fork().accept(favourite):
                break
            guide.accept(favourite)  # this refusal narrows the mask, and is what `closed_at` reports

        num_tries = min(len(options), _TRIES_PER_CANDIDATE * self._top_k)
        likeliest = options[np.argpartition(scores[options], -num_tries)[-num_tries:]]
        candidates = [favourite]
        for token_id in likeliest[np.argsort(-scores[likeliest])].tolist():
            if len(candidates) == self._top_k:
                break
            if token_id != favourite and guide.fork().accept(token_id):
                candidates.append(token_id)
        return candidates
