"""Where the tests run Triton's kernels: on a GPU, or on the CPU with TRITON_INTERPRET=1."""

import os

import pytest
import torch

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
CPU = torch.device("cpu")
DEVICE = CPU if IS_INTERPRETED else torch.device("cuda")
NEEDS_TRITON = [pytest.mark.gpu, pytest.mark.triton]
BFLOAT16 = pytest.mark.skipif(IS_INTERPRETED, reason="numpy has no bfloat16")
