"""Computes a packed LM head, whole or only in the panels that hold the tokens which a mask allows."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from endstop.engines.native.batch import Floats
from endstop.engines.native.kernels.linear import Matrices
from endstop.engines.native.kernels.simd import WIDTH, padded
from endstop.protocol.bitmask import Mask

_MOST_PANELS = 1 / 4  # of the head. Past that, reading them all once serves a step's other rows too.


@dataclass(frozen=True, slots=True)
class PanelHead:
    """A `Head` for the fused kernels. A logit is the same to the bit whichever others are computed with it."""

    matrix: Matrices  # [1]
    num_logits: int
    states: Floats  # [logit rows, hidden], before the final norm
    project: Callable[[Floats, Matrices, Floats], None]  # normalises states, and writes their products with matrices

    def all_logits(self) -> Floats:
        logits = np.empty((len(self.states), padded(self.num_logits)), np.float32)
        self.project(self.states, self.matrix, logits)
        return logits[:, : self.num_logits]

    def some_logits(self, row: int, mask: Mask) -> Floats | None:
        num_panels = padded(self.num_logits) // WIDTH
        is_needed = np.zeros(num_panels + 2, np.bool_)  # with one to spare at each end
        is_needed[1 + np.flatnonzero(mask) // WIDTH] = True
        if is_needed.sum() > _MOST_PANELS * num_panels:
            return None
        # Each run of needed panels becomes a matrix of its own, which writes to the same columns as it would have.
        starts, ends = np.flatnonzero(is_needed[1:] != is_needed[:-1]).reshape(-1, 2).T
        runs = self.matrix.repeat(len(starts))
        runs["num_panels"] = ends - starts
        runs["offset"] += starts * runs["panel_bytes"]
        runs["bias_offset"] += starts * WIDTH
        runs["column"] += starts * WIDTH
        logits = np.zeros((1, padded(self.num_logits)), np.float32)
        self.project(self.states[row : row + 1], runs, logits)
        return logits[0, : self.num_logits]
