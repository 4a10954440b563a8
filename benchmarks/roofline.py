"""This machine's two limits on a quantised model: how fast its cores read memory, and how fast they multiply bytes.

python -m benchmarks.roofline
"""

import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from gguf import GGUFReader
from numba import njit, types
from numba.core import cgutils
from numba.extending import intrinsic

from endstop.engines.native.kernels import simd
from endstop.engines.native.kernels.registers import I64, INTS, LANES, Register, dot
from endstop.stages.engine_loader import usable_cores

_READ_BYTES = 2**30  # far more than any cache holds
_PREFETCH_FLOATS = 4096
_NUM_CHAINS, _NUM_QUADS, _NUM_PASSES = 6, 8, 2_000_000


class Roofline(NamedTuple):
    bytes_per_s: float
    products_per_s: float

    def __str__(self) -> str:
        return f"{self.bytes_per_s / 1e9:.1f} GB/s of reads, and {self.products_per_s / 1e9:.0f} G int8 products/s"


class ModelWork(NamedTuple):
    """What a forward pass of a GGUF model must do, apart from attention."""

    bytes_per_step: int
    products_per_token: int  # in the decoder layers
    products_per_sample: int  # in the LM head


def model_work(file: Path) -> ModelWork:
    tensors = {tensor.name: tensor for tensor in GGUFReader(file).tensors}
    layers = [tensor for name, tensor in tensors.items() if name.startswith("blk.")]
    head = tensors.get("output.weight", tensors["token_embd.weight"])
    num_bytes = sum(tensor.n_bytes for tensor in (*layers, head))
    return ModelWork(num_bytes, sum(tensor.n_elements for tensor in layers), head.n_elements)


@njit(nogil=True)
def _read(floats: Any, out: Any) -> None:
    total = simd.splat(0.0)
    for offset in range(0, len(floats) - simd.WIDTH + 1, simd.WIDTH):
        simd.prefetch(floats, offset + _PREFETCH_FLOATS)
        total = total + simd.load(floats, offset)
    simd.store(out, 0, total)


@intrinsic
def _dot_products(typing: Any, words: Any) -> Any:
    """Runs chains of dot products that stay in registers. Each feeds on its own result, so none can be left out."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> None:
        places = [
            simd.element_address(context, builder, words, args[0], I64(index * LANES))
            for index in range(_NUM_CHAINS + _NUM_QUADS)
        ]
        registers = [Register.load(builder, place, INTS) for place in places]
        chains = [cgutils.alloca_once_value(builder, register.value) for register in registers[:_NUM_CHAINS]]
        with cgutils.for_range(builder, I64(_NUM_PASSES)):
            for chain in chains:
                last = Register.load(builder, chain, INTS)
                dot(last, [last] * _NUM_QUADS, registers[_NUM_CHAINS:], bits=4).store(chain)
        for chain, place in zip(chains, places, strict=False):
            Register.load(builder, chain, INTS).store(place)

    return types.void(words), generate


@njit(nogil=True)
def _multiply(words: Any) -> None:
    _dot_products(words)


def _seconds(work: Callable[[int], None], num_threads: int) -> float:
    """Returns the median of several times for `work(rank)` on every thread at once."""
    times = []
    with ThreadPoolExecutor(num_threads) as pool:
        for _ in range(21):
            start = time.perf_counter()
            list(pool.map(work, range(num_threads)))
            times.append(time.perf_counter() - start)
    return statistics.median(times)


def measure_roofline() -> Roofline:
    num_threads = usable_cores()
    floats = simd.aligned_zeros((num_threads, simd.padded(_READ_BYTES // 4 // num_threads)))
    floats[:] = 1  # or every page would be the same page of zeros
    words = np.random.default_rng(0).integers(2**31, size=(num_threads, 1024), dtype=np.int32)
    read_s = _seconds(lambda rank: _read(floats[rank], np.empty(simd.WIDTH, np.float32)), num_threads)
    multiply_s = _seconds(lambda rank: _multiply(words[rank]), num_threads)
    num_products = num_threads * _NUM_PASSES * _NUM_CHAINS * _NUM_QUADS * 4 * LANES
    return Roofline(floats.nbytes / read_s, num_products / multiply_s)


if __name__ == "__main__":
    print(measure_roofline())
