"""A vLLM platform plugin. All of vLLM's Python runs as published; only its compiled CPU kernels are replaced."""

import os


def platform_name():
    """With VLLM_ON_CPU=0, vLLM is as a user without a GPU finds it. With `as-gpu`, Endstop takes it for a GPU."""
    if os.environ.get("VLLM_ON_CPU") == "as-gpu":
        from endstop.engines.vllm import loader

        loader._check_device = lambda *_, **__: None
    os.environ.setdefault("VLLM_CPU_OMP_THREADS_BIND", "nobind")  # or each worker would want a NUMA node of its own
    return None if os.environ.get("VLLM_ON_CPU") == "0" else "vllm_on_cpu.platform.Platform"
