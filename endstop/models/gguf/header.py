"""Reads and checks the header of a GGUF file: its metadata, and where each tensor lies."""

import math
import struct
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import gguf
import numpy as np
from gguf import GGMLQuantizationType, GGUFValueType
from numpy.typing import NDArray

from endstop.protocol.errors import ConfigError

T = TypeVar("T")

_LENGTH = struct.Struct("<Q")
_ARRAY_START = struct.Struct("<IQ")  # the items' type, and their number
_OTHER_FORMATS = {
    b"version https://git-lfs": "it is a Git LFS pointer. Run `git lfs pull` to get the file itself",
    b"<": "it is a web page. Check the address that it was downloaded from",
    b"PK\x03\x04": "it is a zip archive, as PyTorch saves. Name the checkpoint's folder",
    **dict.fromkeys((b"lmgg", b"fmgg", b"tjgg"), "it is in GGML's older format. Convert the model again"),
}


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """A tensor's place in the file."""

    type: GGMLQuantizationType
    shape: tuple[int, ...]  # as in torch: (out, in)
    offset: int  # from the start of the file

    @property
    def row_bytes(self) -> int:
        block_size, block_bytes = gguf.GGML_QUANT_SIZES[self.type]
        return self.shape[-1] // block_size * block_bytes


class Header:
    """The metadata and the tensor table of a whole, unsplit GGUF model. It keeps no mapping of the file."""

    def __init__(self, path: Path) -> None:
        self.path = path.resolve()
        try:
            self.identity = file_identity(path)
            self._check_format()
            reader = _Reader(path)
            self._values = {name: _value(field) for name, field in reader.fields.items()}
        except OSError as error:
            raise self.error(f"{error.strerror}") from error
        except (EOFError, struct.error) as error:
            raise self._cut("in its header") from error
        except (IndexError, KeyError, OverflowError, RecursionError, ValueError) as error:
            raise self.error(f"its header is damaged ({error})") from error
        self._check_kind()
        self.tensors = self._tensor_table(reader)

    def get(self, key: str, kind: type[T]) -> T | None:
        """Returns a metadata value, or None if there is none. `{arch}` in the key is the file's architecture.

        An array is returned as a `list`. One that gives all layers the same value can also be asked for as that value.
        """
        key = self._full_key(key)
        value = self._values.get(key)
        if isinstance(value, _Array):
            value = value.items()
            if kind is not list and len(set(value)) == 1:
                value = value[0]
        if kind is float and isinstance(value, int):
            value = float(value)
        if value is not None and not isinstance(value, kind):
            raise self.error(f"its {key} is {value!r:.60}, but it must be one {kind.__name__}")
        return value

    def require(self, key: str, kind: type[T]) -> T:
        value = self.get(key, kind)
        if value is None:
            raise self.error(f"its metadata lacks {self._full_key(key)}")
        return value

    def count(self, key: str) -> int:
        """Returns a metadata value that must be a positive integer."""
        value = self.require(key, int)
        if value < 1:
            raise self.error(f"its {self._full_key(key)} is {value}, but it must be positive")
        return value

    def is_array(self, key: str) -> bool:
        return isinstance(self._values.get(self._full_key(key)), _Array)

    @property
    def architecture(self) -> str:
        return self.require("general.architecture", str)

    def error(self, cause: str) -> ConfigError:
        return ConfigError(f"Cannot load {self.path}: {cause}.")

    def _full_key(self, key: str) -> str:
        return key.format(arch=self.architecture) if "{arch}" in key else key

    def _cut(self, where: str) -> ConfigError:
        return self.error(f"it is cut short {where}, at {self.path.stat().st_size:,} bytes. Download it again")

    def _check_format(self) -> None:
        with self.path.open("rb") as file:
            start = file.read(32)
        if len(start) < 8 and b"GGUF".startswith(start[:4]):
            raise EOFError
        if not start.startswith(b"GGUF"):
            causes = (cause for magic, cause in _OTHER_FORMATS.items() if start.startswith(magic))
            raise self.error(f"it is not a GGUF file: {next(causes, f'it starts with {start[:8]!r}')}")
        version = int.from_bytes(start[4:8], "little")
        if version and not version & 0xFFFF:
            raise self.error("it is big-endian. Convert it with gguf-convert-endian")
        if version not in gguf.READER_SUPPORTED_VERSIONS:
            raise self.error(f"it is of GGUF version {version}, and Endstop reads versions 2 and 3")

    def _check_kind(self) -> None:
        if (num_parts := self.get("split.count", int) or 1) > 1:
            raise self.error(describe_split(num_parts))
        kind = self.get("general.type", str) or "model"
        if kind == "adapter":
            raise self.error("it is a LoRA adapter, not a model. Merge it into its model with llama-export-lora")
        if kind == "mmproj" or self.get("general.architecture", str) == "clip":
            raise self.error("it is a multimodal projector (mmproj). Name the language model's file")
        if kind != "model":
            raise self.error(f"its general.type is {kind}, not model")

    def _tensor_table(self, reader: "_Reader") -> dict[str, TensorInfo]:
        tensors, end = {}, 0
        for field in reader.tensor_fields:
            sizes, (type_id,), (offset,) = (part.tolist() for part in field.parts[3:])
            if type_id not in gguf.GGML_QUANT_SIZES:
                raise self.error(f"its tensor {field.name} has the type {type_id}, unknown to the gguf package")
            info = TensorInfo(GGMLQuantizationType(type_id), tuple(reversed(sizes)), int(reader.data_offset) + offset)
            if not sizes or sizes[0] % gguf.GGML_QUANT_SIZES[info.type][0]:
                raise self.error(f"its {field.name}, of shape {info.shape}, is not whole {info.type.name} blocks")
            tensors[field.name] = info
            end = max(end, info.offset + math.prod(info.shape[:-1]) * info.row_bytes)
        if end > len(reader.data):
            raise self._cut(f"in its tensors, which need {end:,} bytes")
        return tensors


def describe_split(num_parts: int) -> str:
    return f"it is one of {num_parts} parts of a model. Join them with `llama-gguf-split --merge FIRST_PART OUT.gguf`"


def file_identity(path: Path) -> tuple[int, ...]:
    """Returns numbers that change when the file does, even if it keeps its size and is given its old time back."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@dataclass(frozen=True, slots=True)
class _Array:
    """A metadata array as it lies in the file. Only a reader of the tokenizer pays for decoding the vocabulary."""

    data: bytes

    def items(self) -> list[Any]:
        item_type, length = _ARRAY_START.unpack_from(self.data)
        offset = _ARRAY_START.size
        if item_type != GGUFValueType.STRING:
            return list(np.frombuffer(self.data, _Reader.gguf_scalar_to_np[item_type], length, offset).tolist())
        strings = []
        for _ in range(length):
            start = offset + _LENGTH.size
            offset = start + _LENGTH.unpack_from(self.data, offset)[0]
            strings.append(self.data[start:offset].decode(errors="replace"))
        return strings


def _value(field: gguf.ReaderField) -> Any:
    if field.types == [GGUFValueType.ARRAY]:
        return _Array(field.parts[-1].tobytes())
    if field.types == [GGUFValueType.FLOAT32]:
        return float(str(field.parts[-1][0]))  # 1e-05, as the config had it, and not 9.999999747e-06
    return field.contents()


class _Reader(gguf.GGUFReader):
    """A `GGUFReader` that takes an array as one run of bytes, and raises `EOFError` at the end of a cut file.

    The plain one makes two memmap objects for each string of a vocabulary, which costs seconds and hundreds of MiB.
    """

    def _get(self, offset: int, dtype: Any, count: int = 1, override_order: Any = None) -> NDArray[Any]:
        if offset + np.dtype(dtype).itemsize * int(count) > len(self.data):
            raise EOFError
        return np.frombuffer(self.data, dtype, int(count), offset)

    def _get_field_parts(
        self, orig_offs: int, raw_type: int
    ) -> tuple[int, list[NDArray[Any]], list[int], list[GGUFValueType]]:
        if raw_type != GGUFValueType.ARRAY:
            return super()._get_field_parts(orig_offs, raw_type)
        data = self.data.data
        item_type, length = _ARRAY_START.unpack_from(data, orig_offs)
        end = orig_offs + _ARRAY_START.size
        if item_type == GGUFValueType.STRING:
            for _ in range(length):
                end += _LENGTH.size + _LENGTH.unpack_from(data, end)[0]
        else:
            end += length * np.dtype(self.gguf_scalar_to_np[item_type]).itemsize
        return end - orig_offs, [self._get(orig_offs, np.uint8, end - orig_offs)], [0], [GGUFValueType.ARRAY]

    def _build_tensors(self, start_offs: int, fields: list[gguf.ReaderField]) -> None:
        self.tensor_fields = fields
