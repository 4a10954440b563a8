"""Compiles the attention kernel for a compute capability, with no GPU, and prints each variant's shared memory.

It goes the way of a real launch, through Triton's own reading of the arguments, and stops short of loading the code.
"""

import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from endstop.engines.native.batch import Batch, Span
from endstop.engines.native.runners.triton_attention import TritonAttention, attention_kernel
from endstop.engines.native.sequence import Sequence
from endstop.protocol.messages import GenerationRequest, SamplingParams

# The dtype, the query heads of a KV head, their dim, and whether there are a softcap and sinks.
LAYERS = [
    (torch.bfloat16, 4, 128, False),
    (torch.float16, 7, 80, True),
    (torch.float32, 32, 256, True),  # the largest that the kernel is given
]
# The span's start and end, the page size, and the window. Only decoding and prefilling should compile differently.
STEPS = [(0, 1, 1, None), (31, 32, 16, 16), (0, 5, 3, 1), (0, 256, 16, None)]


def launch(dtype, group_size, dim, has_extras, start, end, page_size, window):
    sequence = Sequence(GenerationRequest("test", (1,) * end, SamplingParams(1)))
    sequence.pages = list(range(-(-end // page_size)))
    attention = TritonAttention(Batch.pack([Span(sequence, start, end)], page_size), page_size, torch.device("cpu"))
    query = torch.empty(group_size, end - start, dim, dtype=dtype)
    pool = torch.empty(1, len(sequence.pages) * page_size, dim, dtype=dtype)
    softcap, sinks = (30.0, torch.empty(group_size, dtype=dtype)) if has_extras else (None, None)
    attention(query, pool, pool, window, None, softcap, sinks)


def main(capability):
    target, kernels = GPUTarget("cuda", capability, 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )

    def only_compile(run, *args, **options):
        kernel = run(*args, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    attention_kernel.run = partial(only_compile, attention_kernel.run)
    for layer in LAYERS:
        for step in STEPS:
            launch(*layer, *step)
    for kernel in kernels.values():
        assert kernel.asm["cubin"]
        print(kernel.metadata.shared)


if __name__ == "__main__":
    main(int(sys.argv[1]))
