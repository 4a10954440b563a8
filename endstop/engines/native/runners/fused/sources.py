"""Reads a checkpoint's tensors a few rows at a time, under transformers' names, so that none is in memory twice."""

from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

import torch
from gguf import GGMLQuantizationType as WeightType
from safetensors import SafetensorError, safe_open

from endstop.engines.native.batch import Floats
from endstop.engines.native.kernels.packing import Bytes
from endstop.models.checkpoint import read_json
from endstop.protocol.errors import ConfigError

_TYPES = {torch.float16: WeightType.F16, torch.bfloat16: WeightType.BF16}  # any other is read as float32


class TensorSource(Protocol):
    """A checkpoint's tensors. `GGUFTensors` is one too."""

    def __contains__(self, name: str) -> bool: ...

    def shape(self, name: str) -> tuple[int, ...]: ...

    def type(self, name: str) -> WeightType: ...

    def read_rows(self, name: str, start: int, stop: int) -> Bytes:
        """Returns some rows of a matrix as they are stored, [rows, bytes]."""

    def read_vector(self, name: str) -> Floats: ...


class ModelTensors:
    """The tensors of a model that is already in memory."""

    def __init__(self, tensors: Mapping[str, torch.Tensor]) -> None:
        self._tensors = tensors

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def shape(self, name: str) -> tuple[int, ...]:
        return tuple(self._tensors[name].shape)

    def type(self, name: str) -> WeightType:
        return _TYPES.get(self._tensors[name].dtype, WeightType.F32)

    def read_rows(self, name: str, start: int, stop: int) -> Bytes:
        rows = self._slice(name, start, stop)
        return (rows if rows.dtype in _TYPES else rows.float()).contiguous().view(torch.uint8).numpy()

    def read_vector(self, name: str) -> Floats:
        return self._slice(name, 0, self.shape(name)[0]).float().numpy()

    def _slice(self, name: str, start: int, stop: int) -> torch.Tensor:
        return self._tensors[name][start:stop]


class SafetensorsTensors(ModelTensors):
    """The tensors in a folder's safetensors files. A file is open only during a read, so its pages do not add up."""

    def __init__(self, folder: Path) -> None:
        names = {"model.safetensors"}  # transformers too prefers it to any shards beside it
        if not (folder / "model.safetensors").exists():
            names = set(read_json(folder / "model.safetensors.index.json", {}).get("weight_map", {}).values())
        self.files = sorted(folder / name for name in names if (folder / name).exists())
        self._paths: dict[str, Path] = {}
        outlines = {}
        for path in self.files:
            try:
                with safe_open(path, "pt") as file:
                    for name in file.keys():  # noqa: SIM118
                        self._paths[name], outlines[name] = path, file.get_tensor(name).to("meta")
            except (OSError, SafetensorError) as error:
                raise ConfigError(f"Cannot load the weights in {path}: {error}") from error
        super().__init__(outlines)

    def _slice(self, name: str, start: int, stop: int) -> torch.Tensor:
        with safe_open(self._paths[name], "pt") as file:
            rows: torch.Tensor = file.get_slice(name)[start:stop].clone()
        return rows
