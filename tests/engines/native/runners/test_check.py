import pytest

from endstop.engines.native.runners.check import checked_general_runner
from endstop.protocol.errors import ConfigError
from tests.tiny import tiny_model


def test_a_model_that_mixes_tokens_outside_attention_is_caught_by_its_logits():
    model = tiny_model("llama")
    model.model.layers[0].mlp.register_forward_hook(lambda module, inputs, output: output.cumsum(dim=1))
    with pytest.raises(ConfigError, match="off transformers' own"):
        checked_general_runner(model)
