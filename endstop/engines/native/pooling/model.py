"""Runs a transformers model on a padded batch, and pools its hidden states."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor
from torch.nn import functional

from endstop.engines.native.onednn import speed_up_linears
from endstop.engines.native.vision import ProcessImages
from endstop.models.pooling import Dense, Embedder
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import EncodedInput, Vectors


def pool(mode: str, states: Tensor, is_real: Tensor) -> Tensor:
    """Pools hidden states from [batch, positions, hidden] to [batch, hidden].

    `is_real` is False at the padding, which is on the right.
    """
    lengths = is_real.sum(1)
    if mode == "cls":
        return states[:, 0]
    if mode == "last":
        return states[torch.arange(len(states), device=states.device), lengths - 1]
    if mode == "max":
        return states.masked_fill(~is_real[..., None], -torch.inf).amax(1)
    weights = (is_real.cumsum(1) * is_real if mode == "weightedmean" else is_real).float()
    totals = weights.sum(1, keepdim=True)
    return (weights[:, None] @ states)[:, 0] / (totals.sqrt() if mode == "mean_sqrt_len_tokens" else totals)


class PoolingModel:
    """A transformers model that gives one vector for each input.

    With an `embedder` the vectors are embeddings. Without one, they are the logits of the model's classification head.
    """

    def __init__(self, model: Any, folder: Path, embedder: Embedder | None, process: ProcessImages | None) -> None:
        self.device: torch.device = model.device
        self.takes_images = process is not None
        self._model = model
        speed_up_linears(model)
        self._config = model.config.get_text_config()
        self._config.use_cache = False
        self._pad_id: int | None = getattr(self._config, "pad_token_id", None)
        self._process = process
        self._modes = embedder.modes if embedder else ()
        self._layers = [
            _load_dense(folder, layer, self.device) if layer else functional.normalize
            for layer in (embedder.layers if embedder else ())
        ]

    @torch.inference_mode()
    def run(self, inputs: Sequence[EncodedInput]) -> Vectors:
        """Returns a vector for each input. An input with images must be the only one in its batch."""
        rows = [each.token_ids for each in inputs]
        width = max(map(len, rows))
        lengths = torch.tensor([len(row) for row in rows], device=self.device)
        is_real = torch.arange(width, device=self.device) < lengths[:, None]
        arguments = {
            "input_ids": self._padded(rows, width, self._choose_pad_id(rows)),
            "attention_mask": is_real.long(),
        }
        if any(each.type_ids for each in inputs):
            arguments["token_type_ids"] = self._padded([each.type_ids for each in inputs], width, 0)
        if inputs[0].images and self._process:
            tensors = self._process([placed.image for placed in inputs[0].images])
            arguments |= {name: tensor.to(self.device) for name, tensor in tensors.items()}

        output = self._model(**arguments)
        if not self._modes:
            return np.asarray(output.logits.float().cpu())
        vectors = torch.cat([pool(mode, output.last_hidden_state.float(), is_real) for mode in self._modes], dim=1)
        for layer in self._layers:
            vectors = layer(vectors)
        return np.asarray(vectors.cpu())

    def close(self) -> None:
        """Stops the threads of a `FusedEncoder`, if the model has one."""
        if close := getattr(getattr(self._model.base_model, "encoder", None), "close", None):
            close()

    def _choose_pad_id(self, rows: list[tuple[int, ...]]) -> int:
        if self._pad_id is not None and 0 <= self._pad_id < self._config.vocab_size:
            return self._pad_id
        # A decoder's classifier reads the last token that is not padding, so choose an id with which no input ends.
        self._config.pad_token_id = unused = min(set(range(len(rows) + 1)) - {row[-1] for row in rows})
        return unused

    def _padded(self, rows: list[tuple[int, ...]], width: int, padding: int) -> Tensor:
        array = np.full((len(rows), width), padding, np.int64)
        for target, row in zip(array, rows, strict=True):
            target[: len(row)] = row
        return torch.from_numpy(array).to(self.device)


def _load_dense(checkpoint: Path, dense: Dense, device: torch.device) -> Callable[[Tensor], Tensor]:
    """Loads a sentence-transformers Dense module, and returns a function that applies it."""
    folder = checkpoint / dense.folder
    try:
        safe = folder / "model.safetensors"
        stored = (
            load_file(safe) if safe.exists() else torch.load(folder / "pytorch_model.bin", "cpu", weights_only=True)
        )
        tensors = {name: tensor.to(device, torch.float32) for name, tensor in stored.items()}
        weight, activation = tensors["linear.weight"], getattr(torch.nn, dense.activation)().to(device)
    except Exception as error:
        raise ConfigError(f"Cannot load the dense layer in {folder}: {error}") from error

    def apply(vectors: Tensor) -> Tensor:
        result: Tensor = activation(functional.linear(vectors, weight, tensors.get("linear.bias")))
        if not dense.has_residual:
            return result
        return result + (vectors @ tensors["residual.weight"].T if "residual.weight" in tensors else vectors)

    return apply
