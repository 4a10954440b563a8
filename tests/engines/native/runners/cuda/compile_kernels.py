"""Compiles the kernels for a compute capability, with no GPU, and prints each variant's name and shared memory.

It goes the way of a real launch, through Triton's own reading of the arguments, and stops short of loading the code.
"""

import sys
from functools import partial
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from endstop.engines.native.batch import Batch, Span
from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.runners import paged_attention
from endstop.engines.native.runners.cuda import attention, rowwise
from endstop.engines.native.runners.cuda.llama import FusedCudaRunner
from endstop.engines.native.runners.general import GeneralRunner
from endstop.engines.native.sequence import Sequence
from endstop.protocol.messages import GenerationRequest, SamplingParams
from tests.tiny import tiny_model

# The runner, the family, the dtype, the query heads of a KV head, and their dim.
MODELS = [
    (FusedCudaRunner, "gemma3_text", torch.bfloat16, 4, 128),
    (GeneralRunner, "gemma2", torch.float16, 7, 80),  # with a softcap
    (FusedCudaRunner, "llama", torch.float32, 32, 256),  # the largest that the kernel is given
]
STEPS = [(0, 1), (31, 32), (0, 3), (0, 8), (0, 9), (0, 256)]  # a span's start and end
PAGE_SIZE = 16


def launch(new_runner, model_type, dtype, group_size, dim):
    sizes = {"hidden_size": 2 * group_size, "num_attention_heads": group_size, "num_key_value_heads": 1}
    runner = new_runner(tiny_model(model_type, dtype, head_dim=dim, **sizes))
    for start, end in STEPS:
        sequence = Sequence(GenerationRequest("test", (1,) * end, SamplingParams(1)))
        sequence.pages = list(range(-(-end // PAGE_SIZE)))
        pool = PageAllocator(runner.kv_layout, len(sequence.pages), PAGE_SIZE, torch.device("cpu"))
        runner.run(Batch.pack([Span(sequence, start, end)], PAGE_SIZE), pool)


def main(capability):
    target, kernels = GPUTarget("cuda", capability, 32), {}
    triton.runtime.driver.set_active(
        SimpleNamespace(get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: target)
    )
    paged_attention.has_kernel = lambda device: True
    attention._num_programs = lambda device: 8

    def only_compile(run, *args, **options):
        kernel = run(*args, **options | {"warmup": True})
        kernels[kernel.hash] = kernel

    for name, kernel in (vars(attention) | vars(rowwise)).items():
        if name.endswith("_kernel"):
            kernel.run = partial(only_compile, kernel.run)
    for model in MODELS:
        launch(*model)
    for kernel in kernels.values():
        assert kernel.asm["cubin"]
        print(kernel.name, kernel.metadata.shared)


if __name__ == "__main__":
    main(int(sys.argv[1]))
