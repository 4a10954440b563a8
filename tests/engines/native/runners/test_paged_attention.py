"""Which attention a model takes, and the one in plain torch. `cuda/test_attention.py` has the kernel."""

import logging
import sys

import pytest
import torch

from endstop.engines.native.runners import paged_attention
from endstop.engines.native.runners.general import GeneralRunner
from endstop.engines.native.runners.paged_attention import attend_folded, has_kernel
from tests.tiny import tiny_model


@pytest.mark.gpu
def test_this_gpu_takes_the_kernel():
    assert has_kernel(torch.device("cuda")) == (torch.cuda.get_device_capability() >= (8, 0))


@pytest.mark.parametrize(
    ("num_heads", "dim", "fits"), [(4, 256, True), (4, 512, False), (32, 2, True), (33, 2, False)], ids=str
)
def test_heads_that_are_too_large_for_the_kernel_are_gathered(num_heads, dim, fits, monkeypatch):
    monkeypatch.setattr(paged_attention, "has_kernel", lambda device: True)
    sizes = {"hidden_size": 2 * num_heads, "num_attention_heads": num_heads, "num_key_value_heads": 1, "head_dim": dim}
    assert GeneralRunner(tiny_model("llama", **sizes)).takes_kernel == fits


@pytest.mark.parametrize(("capability", "cause"), [((7, 5), "compute capability 8.0"), ((9, 0), "triton")])
def test_a_gpu_without_a_working_triton_says_why(capability, cause, monkeypatch, caplog):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)
    monkeypatch.setitem(sys.modules, "triton", None)
    with caplog.at_level(logging.WARNING):
        assert not has_kernel.__wrapped__(torch.device("cuda"))
    assert cause in caplog.text


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("num_tokens", [1, 5])
def test_folding_the_heads_is_grouped_attention_on_a_fused_kernel(num_tokens, device):
    torch.manual_seed(0)
    query, keys, values = torch.randn(3, 6, num_tokens, 32), torch.randn(3, 2, 19, 32), torch.randn(3, 2, 19, 32)
    visible = torch.rand(3, 1, num_tokens, 19) < 0.7
    expected = torch.nn.functional.scaled_dot_product_attention(query, keys, values, visible, enable_gqa=True)
    backends = torch.nn.attention.SDPBackend
    with torch.nn.attention.sdpa_kernel([backends.FLASH_ATTENTION, backends.EFFICIENT_ATTENTION]):
        actual = attend_folded(*(each.to(device) for each in (query, keys, values, visible)), None)
    torch.testing.assert_close(actual.cpu(), expected, atol=1e-4, rtol=1e-4)
