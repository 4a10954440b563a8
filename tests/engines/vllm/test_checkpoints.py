"""Kinds of checkpoint that vLLM, or a package that it installs, reads in a way of its own."""

import json
from pathlib import Path

import pytest

from endstop.config.model import ModelConfig
from endstop.engines.native.loader import NativeOptions, load_engine
from endstop.engines.vllm.arguments import vllm_arguments
from endstop.models.architecture import resolve_architecture
from endstop.models.tokenizers.loading import read_vocabulary
from endstop.protocol.errors import ConfigError
from tests.tiny import save_checkpoint, tiny_model

YARN = {"factor": 4.0, "original_max_position_embeddings": 256}


def vllms_model_config(folder, **settings):
    from vllm import AsyncEngineArgs

    config = ModelConfig(id=str(folder), **settings)
    architecture = resolve_architecture(folder, overrides=config.engine_args.hf_overrides)
    return AsyncEngineArgs(**vllm_arguments(config, architecture, folder, None, 0)).create_model_config()


@pytest.fixture
def long_rope_folder(tmp_path):
    rope = {"rope_type": "longrope", "rope_theta": 1e4, "short_factor": [1.0] * 16, "long_factor": [4.0] * 16}
    sizes = {"max_position_embeddings": 1024, "original_max_position_embeddings": 128}
    return save_checkpoint(tmp_path, tiny_model("phi3", head_dim=32, hidden_size=128, rope_parameters=rope, **sizes))


@pytest.mark.vllm
@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": YARN | {"type": "yarn"}},
        {"rope_parameters": YARN | {"rope_type": "yarn"}},
        {"rope_parameters": {"rope_type": "yarn", "factor": 4.0}},
    ],
)
def test_yarn_extends_the_context_and_keeps_the_checkpoints_base(tmp_path, overrides):
    rope = {"rope_type": "default", "rope_theta": 5e5}
    folder = save_checkpoint(tmp_path, tiny_model("qwen3", max_position_embeddings=256, rope_parameters=rope))
    found = vllms_model_config(folder, max_model_len=1024, engine_args={"hf_overrides": overrides})
    assert found.max_model_len == 1024
    assert found.hf_config.rope_parameters.items() >= (YARN | {"rope_type": "yarn", "rope_theta": 5e5}).items()


@pytest.mark.vllm
def test_a_long_rope_model_has_its_long_context_on_request(long_rope_folder):
    assert vllms_model_config(long_rope_folder).max_model_len == 128
    assert vllms_model_config(long_rope_folder, max_model_len=1024).max_model_len == 1024


def test_the_native_engine_says_why_it_has_no_long_context(long_rope_folder):
    options = NativeOptions(device="cpu", max_model_len=1024)
    with pytest.raises(ConfigError, match=r"original context of 128\. Lower it, or set engine to vllm"):
        load_engine(long_rope_folder, resolve_architecture(long_rope_folder), 300, options)


@pytest.mark.vllm
def test_a_mistral_checkpoint_is_read_the_same_with_a_tekken_file(tmp_path):
    import mistral_common

    folder = save_checkpoint(tmp_path, tiny_model("mistral"))
    expected = read_vocabulary(folder).token_bytes
    (folder / "tekken.json").symlink_to(max((Path(mistral_common.__file__).parent / "data").glob("tekken*.json")))
    assert "vocab" in json.loads((folder / "tekken.json").read_bytes())
    assert read_vocabulary(folder).token_bytes == expected
