import pytest

from endstop.config import ModelConfig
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
