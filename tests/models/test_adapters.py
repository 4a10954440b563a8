"""Which adapters are refused, and why. tests/stages/test_adapters.py serves the others."""

import json
import shutil

import pytest
from safetensors.torch import load_file, save_file

from endstop.config.model import AdapterConfig
from endstop.config.server import parse_config
from endstop.models import adapters
from endstop.protocol.errors import ConfigError
from tests.adapters import save_adapter
from tests.tiny import tiny_model


@pytest.fixture(scope="module")
def layers(tmp_path_factory):
    tiny_model("llama").config.save_pretrained(folder := tmp_path_factory.mktemp("base"))
    return adapters.read_linear_layers(folder, False)


@pytest.fixture
def folder(tmp_path):
    save_adapter(tmp_path / "adapter", tiny_model("llama"))
    return tmp_path / "adapter"


def read(folder, layers, base_id="org/base", **config):
    return adapters.read_adapter(AdapterConfig(name="sql", id=str(folder), **config), base_id, layers)


def edit_settings(folder, **changes):
    path = folder / adapters.CONFIG_FILE
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "its use_dora is true, which Endstop lacks"),
        ({"bias": "all"}, 'its bias is "all"'),
        ({"modules_to_save": ["lm_head"]}, "its modules_to_save"),
        ({"alpha_pattern": {"q_proj": 2}}, "its alpha_pattern"),
        ({"init_lora_weights": "pissa"}, "may have changed the base's own weights"),
        ({"target_modules": ["embed_tokens"]}, "embed_tokens.* changes the embeddings"),
        ({"target_modules": ["lm_head"]}, "lm_head.* the LM head"),
    ],
)
def test_a_feature_that_we_lack_is_named(settings, cause, layers, tmp_path):
    save_adapter(tmp_path, tiny_model("llama"), **settings)
    with pytest.raises(ConfigError, match=f"The adapter sql cannot be served on org/base: .*{cause}"):
        read(tmp_path, layers)


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"peft_type": "IA3"}, 'peft_type is "IA3"'),
        ({"next_years_config": {"strength": 2}}, "its next_years_config"),
        ({"r": None}, "lacks a positive r"),
        ({"r": 8}, r"has the shape \(4, \d+\), but this model and its r need \(8, "),
        ({"base_model_name_or_path": "org/base-instruct"}, "trained on org/base-instruct. If that is the same model"),
    ],
)
def test_a_config_that_does_not_fit_is_refused(changes, cause, folder, layers):
    edit_settings(folder, **changes)
    with pytest.raises(ConfigError, match=cause):
        read(folder, layers)


@pytest.mark.parametrize(
    ("model_type", "sizes"), [("llama", {"hidden_size": 64}), ("llama", {"num_hidden_layers": 3}), ("gpt2", {})]
)
def test_an_adapter_of_another_base_is_refused_whatever_its_config_says(model_type, sizes, layers, tmp_path):
    save_adapter(tmp_path, tiny_model(model_type, **sizes))
    with pytest.raises(ConfigError, match="for another base"):
        read(tmp_path, layers, check_base=False)


@pytest.mark.parametrize(
    ("trained_on", "base_id", "check_base"),
    [
        ("unsloth/Meta-Base-bnb-4bit", "org/base", True),
        ("/data/runs/7", "org/base", True),
        ("org/base", "./base-q4_0.gguf", True),
        ("org/other", "org/base", False),
    ],
)
def test_a_mirror_or_a_path_is_not_taken_for_another_base(trained_on, base_id, check_base, folder, layers):
    edit_settings(folder, base_model_name_or_path=trained_on)
    assert read(folder, layers, base_id, check_base=check_base).rank == 4


def test_missing_cut_and_changed_files_are_named(folder, layers):
    adapter, path = read(folder, layers), folder / adapters.WEIGHTS_FILE
    save_file(dict(sorted(load_file(path).items())[1:]), path)
    with pytest.raises(ConfigError, match="have changed since the server read them"):
        adapters.read_factors(adapter)
    for damage, cause in [
        (lambda: None, "it lacks lora_A of model.layers.0"),
        (lambda: path.write_bytes(path.read_bytes()[:-9]), "adapter_model.safetensors cannot be read"),
        (path.unlink, "has no adapter_model.safetensors"),
        (lambda: shutil.rmtree(folder), "there is no such folder"),
    ]:
        damage()
        with pytest.raises(ConfigError, match=cause):
            read(folder, layers)


def test_an_adapter_needs_a_name_of_its_own():
    with pytest.raises(ConfigError, match="2 models or adapters have the name 'b'"):
        parse_config({"models": [{"id": "a", "adapters": [{"name": "b", "id": "./b"}]}, {"id": "b"}]})
