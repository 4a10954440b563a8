"""Sends an encoder's large float32 products to oneDNN. Torch's default, MKL, is a fifth slower at them on AMD cores."""

import platform
from typing import Any

import torch

_MIN_ROWS = 128  # with fewer, rearranging the weight costs more than it saves


class _Linear(torch.nn.Linear):
    def forward(self, rows: torch.Tensor) -> Any:
        if rows.numel() < _MIN_ROWS * self.in_features:
            return super().forward(rows)
        return torch.ops.mkldnn._linear_pointwise(rows, self.weight, self.bias, "none", [], "")


def speed_up_linears(model: torch.nn.Module) -> None:
    """Switches the model's float32 CPU linear layers to oneDNN, in place. It does nothing except on x86."""
    if platform.machine() not in ("x86_64", "AMD64") or not hasattr(torch.ops.mkldnn, "_linear_pointwise"):
        return
    for module in model.modules():
        if type(module) is torch.nn.Linear and module.weight.is_cpu and module.weight.dtype == torch.float32:
            module.__class__ = _Linear
