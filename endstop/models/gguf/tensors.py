"""Reads a GGUF file's tensors under transformers' names, and undoes what llama.cpp's converter did to them."""

import math
from pathlib import Path

import gguf
import numpy as np
from numpy.typing import NDArray

from endstop.models.gguf import GGUF_NAME
from endstop.models.gguf.families import read_family
from endstop.models.gguf.header import Header, file_identity

__all__ = ["GGUF_NAME", "GGUFTensors"]


class GGUFTensors:
    """The tensors of one file, named as in the model of its derived config. Llama 3's `rope_freqs` is one too.

    Tensors are read, not mapped, so the file's pages never count as the process's memory.
    """

    def __init__(self, path: Path) -> None:
        self.header = Header(path)
        self.family = read_family(self.header)
        self._tensors = {str(self.family.tensor_name(name)): info for name, info in self.header.tensors.items()}

    def __contains__(self, name: str) -> bool:
        return name in self._tensors

    def names(self) -> list[str]:
        return list(self._tensors)

    def shape(self, name: str) -> tuple[int, ...]:
        """Returns the shape as torch has it: (out, in), or (size,)."""
        return self._tensors[name].shape

    def type(self, name: str) -> gguf.GGMLQuantizationType:
        return self._tensors[name].type

    def read_rows(self, name: str, start: int, stop: int) -> NDArray[np.uint8]:
        """Returns a matrix's rows in transformers' order, as raw blocks: [stop - start, bytes in a row]."""
        num_rows = math.prod(self.shape(name)[:-1])
        if not 0 <= start <= stop <= num_rows:
            raise IndexError(f"{name} has {num_rows} rows, but rows {start} to {stop} were asked for.")
        order = self._file_order(name)
        if order is None or start == stop:
            return self._read(name, start, stop)
        rows = order[start:stop]
        first = int(rows.min())
        return self._read(name, first, int(rows.max()) + 1)[rows - first]

    def read_vector(self, name: str) -> NDArray[np.float32]:
        """Returns a norm's weights, a bias or RoPE's factors, as transformers would hold them."""
        (size,) = self.shape(name)
        vector: NDArray[np.float32] = gguf.dequantize(self._read(name, 0, 1), self.type(name)).reshape(size)
        if (order := self._file_order(name)) is not None:
            vector = vector[order]
        if name.endswith("norm.weight"):
            vector -= self.family.norm_offset
        return vector

    def _file_order(self, name: str) -> NDArray[np.intp] | None:
        """Returns the file's row for each of transformers' rows, or None if the two orders are the same.

        RoPE rotates rows i and i + head_dim / 2 of a head together in transformers, and rows 2i and 2i + 1 in the file.
        """
        if not self.family.interleaves_rope or not (".q_proj." in name or ".k_proj." in name):
            return None
        num_heads = self.header.count("{arch}.attention.head_count")
        head_dim = self.shape("model.layers.0.self_attn.q_proj.weight")[0] // num_heads
        return np.arange(self.shape(name)[0]).reshape(-1, head_dim // 2, 2).swapaxes(1, 2).ravel()

    def _read(self, name: str, start: int, stop: int) -> NDArray[np.uint8]:
        info, path = self._tensors[name], self.header.path
        offset, size = info.offset + start * info.row_bytes, (stop - start) * info.row_bytes
        try:
            data = np.fromfile(path, np.uint8, size, offset=offset)
            has_changed = file_identity(path) != self.header.identity
        except OSError as error:
            raise self.header.error(f"{error.strerror}") from error
        if has_changed:
            raise self.header.error("it changed while it was being read. Start again when it is complete")
        return data.reshape(stop - start, info.row_bytes)
