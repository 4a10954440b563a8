"""LoRA for a transformers model, with an adapter of its own for each row, through hooks on its linear layers."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from endstop.engines.native.adapters import NO_ADAPTER, Factors, LoadedAdapter, LoadedAdapters
from endstop.engines.native.batch import Indices


class AdapterHooks:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._loaded = LoadedAdapters()
        self._hooked: set[str] = set()
        self._active: list[tuple[Tensor, Factors]] = []  # in this step: each adapter's rows, and its factors

    def load(self, factors: Factors) -> LoadedAdapter:
        device, dtype = self._model.device, self._model.dtype
        return self._loaded.add({name: [each.to(device, dtype) for each in pair] for name, pair in factors.items()})

    @contextlib.contextmanager
    def applied(self, row_adapters: Indices) -> Iterator[None]:
        """Within the block, the model adapts each row with the adapter of that number."""
        for number in set(row_adapters.tolist()) - {NO_ADAPTER}:
            rows, factors = np.flatnonzero(row_adapters == number), self._loaded.weights(number)
            self._active.append((torch.from_numpy(rows).to(self._model.device), factors))
            for name in factors.keys() - self._hooked:
                self._model.get_submodule(name).register_forward_hook(partial(self._adapt, name))
                self._hooked.add(name)
        try:
            yield
        finally:
            self._active.clear()

    def _adapt(self, name: str, module: Any, inputs: tuple[Tensor], output: Tensor) -> None:
        for rows, factors in self._active:
            if name in factors:
                (down, up), own_inputs = factors[name], inputs[0].flatten(0, -2).index_select(0, rows)
                output.view(-1, len(up)).index_add_(0, rows, own_inputs @ down.T @ up.T)
