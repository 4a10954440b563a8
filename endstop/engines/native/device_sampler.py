"""Chooses a token for every row of a step at once, on the device that holds the logits.

It is `Sampler` in torch, and runs the same races with the same random numbers. So the two choose the same tokens, but
for rounding, and a sequence may take one token from here and the next from the host.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self, overload

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from endstop.engines.native.batch import Floats, Indices
from endstop.engines.native.runners.cuda.tables import upload
from endstop.engines.native.sampler import BLOCK, MAX_SCORE, Adjustments, Sampler
from endstop.protocol.bitmask import Bitmask

NO_TOKEN = -1  # for a row whose best score is not finite


@dataclass(frozen=True, slots=True)
class Draw:
    """What one sequence asks of the device sampler."""

    sampler: Sampler
    adjustments: Adjustments | None
    mask: Bitmask | None  # None allows every token


class DeviceLogits:
    """Rows of logits that stay on their device. Indexing by a number copies that row to the host."""

    def __init__(self, logits: Tensor, rows: range) -> None:
        self._logits = logits
        self._rows = rows

    @overload
    def __getitem__(self, index: int) -> Floats: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Floats | Self:
        if isinstance(index, slice):
            return type(self)(self._logits, self._rows[index])
        return self._logits[self._rows[index]].float().cpu().numpy()


class DeviceSampler:
    """Samples a batch, and waits for the device only to read the token ids."""

    def __init__(self, vocabulary_size: int) -> None:
        self._vocabulary_size = vocabulary_size

    @torch.inference_mode()
    def sample(self, logits: Tensor, rows: list[int], draws: list[Draw]) -> list[int]:
        """Returns a token for each draw, from its row of `logits`, which is not modified."""
        if not draws:
            return []
        scores = logits[:, : self._vocabulary_size].index_select(0, _upload(np.array(rows), logits)).float()
        _adjust(scores, draws)
        _mask(scores, draws)
        best_scores, token_ids = scores.max(1)
        if random_rows := [row for row, draw in enumerate(draws) if not draw.sampler.is_greedy]:
            samplers, index = [draws[row].sampler for row in random_rows], _upload(np.array(random_rows), scores)
            token_ids[index] = _race(_weights(scores[index] - best_scores[index, None], samplers), samplers)
        return torch.where(best_scores.isfinite(), token_ids, NO_TOKEN).tolist()


def _upload(array: NDArray[Any], beside: Tensor) -> Tensor:
    return upload(array, beside.device)


def _column(numbers: Sequence[float], dtype: type[np.generic], beside: Tensor) -> Tensor:
    return _upload(np.array(numbers, dtype)[:, None], beside)


def _adjust(scores: Tensor, draws: list[Draw]) -> None:
    """Applies biases and penalties in place, touching only the tokens that they name."""
    adjusted = {row: draw.adjustments for row, draw in enumerate(draws) if draw.adjustments}
    if not adjusted:
        return
    flat, parts = scores.view(-1), adjusted.values()

    def indices(token_ids: list[Indices]) -> Tensor:
        pairs = zip(adjusted, token_ids, strict=True)
        return _upload(np.concatenate([row * scores.shape[1] + ids for row, ids in pairs]), scores)

    biased = indices([part.biased_ids for part in parts])
    flat[biased] += _upload(np.concatenate([part.biases for part in parts]), scores)

    seen = indices([part.seen_ids for part in parts])
    by_row = np.array([draw.sampler.params.repetition_penalty for draw in draws], np.float64)
    values, penalties = flat[seen].double(), _upload(by_row, scores)[seen // scores.shape[1]]
    values = torch.where(values > 0, values / penalties, values * penalties)
    flat[seen] = values.clamp(-float(MAX_SCORE), float(MAX_SCORE)).float()

    counted = indices([part.counted_ids for part in parts])
    flat[counted] -= _upload(np.concatenate([part.count_penalties for part in parts]), scores)


def _mask(scores: Tensor, draws: list[Draw]) -> None:
    """Bans tokens in place. The masks travel packed, and are unpacked on the device."""
    masks = {row: draw.mask for row, draw in enumerate(draws) if draw.mask is not None}
    if not masks:
        return
    rows = _upload(np.array(list(masks)), scores)
    packed = _upload(np.stack(list(masks.values())).view(np.uint8), scores)  # [rows, vocabulary / 8]
    bits = packed[:, :, None] >> torch.arange(8, dtype=torch.uint8, device=scores.device) & 1
    scores[rows] = scores[rows].masked_fill_(bits.flatten(1)[:, : scores.shape[1]] == 0, -torch.inf)


def _weights(shifted: Tensor, samplers: list[Sampler]) -> Tensor:
    """Turns scores whose best is 0 into weights whose best is 1, under the temperature, min-p, top-k and top-p."""
    params = [sampler.params for sampler in samplers]
    weights = shifted.div_(_column([each.temperature for each in params], np.float32, shifted)).exp_()
    if any(each.min_p for each in params):
        weights *= weights >= _column([each.min_p for each in params], np.float32, weights)
    if top_ks := {row: each.top_k for row, each in enumerate(params) if 0 < each.top_k < weights.shape[1]}:
        rows = _upload(np.array(list(top_ks)), weights)
        part, places = weights[rows], _column([top_k - 1 for top_k in top_ks.values()], np.int64, weights)
        weights[rows] = part * (part >= part.topk(max(top_ks.values())).values.gather(1, places))
    if top_ps := {row: each.top_p for row, each in enumerate(params) if each.top_p < 1}:
        rows = _upload(np.array(list(top_ps)), weights)
        part = weights[rows]
        ordered = part.sort(descending=True).values
        sums = ordered.cumsum(1, dtype=torch.float64)
        places = torch.searchsorted(sums, _column(list(top_ps.values()), np.float64, weights) * sums[:, -1:])
        weights[rows] = part * (part >= ordered.gather(1, places.clamp_(max=weights.shape[1] - 1)))
    return weights


def _race(weights: Tensor, samplers: list[Sampler]) -> Tensor:
    """Draws a block of each row in proportion to its weight, and then a token within it."""
    blocks = torch.nn.functional.pad(weights, (0, -weights.shape[1] % BLOCK)).view(len(weights), -1, BLOCK)
    num_blocks = blocks.shape[1]
    times = _upload(np.stack([sampler.race_times(num_blocks) for sampler in samplers]), weights)
    block = (blocks.sum(2) / times[:, :num_blocks]).argmax(1)
    within = blocks[torch.arange(len(blocks), device=blocks.device), block]
    return block * BLOCK + (within / times[:, num_blocks:]).argmax(1)
