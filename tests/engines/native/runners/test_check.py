import pytest
import torch

from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.runners.check import check_agreement, checked_general_runner
from endstop.engines.native.runners.general import GeneralRunner
from endstop.protocol.errors import ConfigError
from tests.tiny import tiny_model


def test_a_model_that_mixes_tokens_outside_attention_is_caught_by_its_logits():
    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(dim=1))
    with pytest.raises(ConfigError, match="off transformers' own"):
        checked_general_runner(model)


@pytest.mark.parametrize(("num_pages", "page_size"), [(1, 1), (3, 1), (2, 16)])
def test_two_runners_agree_only_if_their_logits_do(num_pages, page_size):
    runner, twin, other = (GeneralRunner(tiny_model("llama", hidden_act=name)) for name in ("silu", "silu", "relu"))
    pool = PageAllocator(runner.kv_layout, num_pages, page_size, torch.device("cpu"))
    check_agreement(runner, twin, pool)
    with pytest.raises(RuntimeError, match="% off"):
        check_agreement(runner, other, pool)
