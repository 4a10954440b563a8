"""vLLM's CPU platform, with the model runner that it keeps for machines that have no Triton."""

import inspect

import torch
from vllm.platforms.cpu import CpuPlatform

from vllm_on_cpu import kernels


class Platform(CpuPlatform):
    simple_compile_backend = "eager"  # or the sampler would call a C++ compiler
    ray_device_key = "GPU"  # vLLM's Ray executor places workers by it. The tests' nodes have pretend ones.

    @classmethod
    def import_kernels(cls):
        # On a CPU with AMX, vLLM would choose compiled kernels that have no twin here.
        torch.cpu._is_amx_tile_supported = lambda: False
        for name, function in inspect.getmembers(kernels, inspect.isfunction):
            if not name.startswith("_"):
                setattr(torch.ops._C, name, function)

    @classmethod
    def uses_standalone_cpu_model_runner(cls):
        return True

    @classmethod
    def check_and_update_config(cls, config):
        """The base class insists on Triton for x86, and overrules the scheduler and executor that a GPU would get."""
        from vllm import triton_utils  # which asks for the platform as it is imported

        is_async, has_triton = config.scheduler_config.async_scheduling, triton_utils.HAS_TRITON
        executor = config.parallel_config.distributed_executor_backend
        triton_utils.HAS_TRITON = True
        try:
            super().check_and_update_config(config)
        finally:
            triton_utils.HAS_TRITON = has_triton
        config.scheduler_config.async_scheduling = is_async
        config.parallel_config.distributed_executor_backend = executor
        config.compilation_config.custom_ops = ["none"]
        config.kernel_config.enable_jit_warmup = False
