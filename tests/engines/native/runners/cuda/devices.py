"""Where the tests run Triton's kernels: on a GPU, or on the CPU with TRITON_INTERPRET=1.

Keep Triton out of the environment itself, since vLLM's tests on the CPU behave differently when they can import it:

    .venv/bin/pip install --no-deps --target build/triton triton==3.8.0
    TRITON_INTERPRET=1 PYTHONPATH=build/triton .venv/bin/python -m pytest -m triton tests/engines/native
"""

import os

import pytest
import torch

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CPU = torch.device("cpu")
DEVICE = CPU if IS_INTERPRETED else torch.device("cuda")
NEEDS_TRITON = [pytest.mark.gpu, pytest.mark.triton]
BFLOAT16 = pytest.mark.skipif(IS_INTERPRETED, reason="numpy has no bfloat16")
