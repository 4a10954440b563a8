import pytest

from endstop.config.model import ModelConfig
from endstop.engines.selection import choose_engine
from endstop.protocol.errors import ConfigError


@pytest.mark.parametrize(
    ("engine", "has_gpu", "has_vllm", "expected"),
    [
        ("auto", True, True, ("vllm", "it has a GPU and vLLM is installed")),
        ("auto", True, False, ("native", "vLLM is not installed on its node")),
        ("auto", False, True, ("native", "it has no GPU")),
        ("auto", False, False, ("native", "it has no GPU")),
        ("native", True, True, ("native", "engine is native")),
        ("vllm", False, True, ("vllm", "engine is vllm")),
    ],
)
def test_the_engine_and_the_reason(engine, has_gpu, has_vllm, expected):
    assert choose_engine(ModelConfig(id="a", engine=engine), has_gpu, has_vllm) == expected


@pytest.mark.parametrize(
    ("has_gpu", "has_vllm", "advice"), [(True, False, r"pip install '.\[vllm\]'"), (False, True, "Set device to cuda")]
)
def test_a_setting_for_vllm_is_never_dropped(has_gpu, has_vllm, advice):
    with pytest.raises(ConfigError, match=f"engine_args.quantization.*{advice}"):
        choose_engine(ModelConfig(id="a", engine_args={"quantization": "fp8"}), has_gpu, has_vllm)


def test_a_plain_draft_model_runs_on_either_engine():
    config = ModelConfig(id="a", engine_args={"speculative_config": {"model": "b", "num_speculative_tokens": 3}})
    assert choose_engine(config, has_gpu=True, has_vllm=True).engine == "vllm"
    assert choose_engine(config, has_gpu=False, has_vllm=True).engine == "native"


@pytest.mark.parametrize(
    "speculation",
    [{"model": "ngram"}, {"method": "ngram"}, {"model": "b", "method": "eagle3"}, {"model": "b", "revision": "c"}, {}],
)
def test_any_other_speculation_needs_vllm(speculation):
    with pytest.raises(ConfigError, match=r"needs vLLM for engine_args\.speculative_config"):
        choose_engine(ModelConfig(id="a", engine_args={"speculative_config": speculation}), False, True)
