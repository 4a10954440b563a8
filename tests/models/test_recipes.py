import json
import shutil

import pytest
import transformers

from endstop.config.model import ModelConfig
from endstop.models.architecture import resolve_architecture
from endstop.models.checkpoint import Checkpoint
from endstop.models.recipes import ArchitectureRecipe, load_model_info
from endstop.protocol.errors import ConfigError
from tests.local import new_store


@pytest.fixture
def folder(tiny_folder, tmp_path):
    return shutil.copytree(tiny_folder, tmp_path / "copy")


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


async def test_facts_come_back_from_disk_unchanged(tiny_folder, tiny_vocabulary, tmp_path):
    for expected in ({"builds": 1, "hits": 0, "disk_hits": 0}, {"builds": 0, "hits": 0, "disk_hits": 1}):
        store = new_store(tmp_path)
        model_info = await load_model_info(store.client, ModelConfig(id=str(tiny_folder)))
        architecture, vocabulary = model_info.architecture, model_info.vocabulary
        assert (architecture, vocabulary) == (resolve_architecture(tiny_folder), tiny_vocabulary)
        assert store.counts()["architecture"] == store.counts()["vocabulary"] == expected


def test_the_key_follows_the_content_and_not_the_place(tiny_folder, folder):
    def key(path):
        return ArchitectureRecipe(Checkpoint(str(path))).entry_key()

    assert key(folder) == key(tiny_folder)
    edit(folder / "config.json", rope_parameters={"rope_type": "default", "rope_theta": 10001.0})
    assert key(folder) != key(tiny_folder)


def test_a_drafts_config_is_part_of_the_key(tiny_folder, folder):
    def key(**speculation):
        config = ModelConfig(id=str(tiny_folder), engine_args={"speculative_config": speculation})
        return ArchitectureRecipe(Checkpoint.of(config), Checkpoint.of_draft(config)).entry_key()

    (folder / "tokenizer.json").unlink()  # an EAGLE head has none
    first = key(model=str(folder))
    edit(folder / "config.json", draft_vocab_size=100)
    assert len({key(), first, key(model=str(folder))}) == 3
    assert key(method="ngram", model="[ngram]") == key()


@pytest.mark.parametrize(
    ("settings", "defaults"),
    [
        ({}, {}),
        ({"temperature": 0.6, "top_k": 20}, {"temperature": 0.6, "top_k": 20}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
    ],
)
def test_sampling_defaults_are_the_files_own(folder, settings, defaults):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    assert resolve_architecture(folder).sampling_defaults == defaults


@pytest.mark.parametrize("settings", [{"temperature": "hot"}, {"top_p": 2}, {"top_k": 1.5}, {"repetition_penalty": 0}])
def test_a_bad_sampling_default_is_named(folder, settings):
    (folder / "generation_config.json").write_text(json.dumps(settings))
    with pytest.raises(ConfigError, match=f"has a {next(iter(settings))} of"):
        resolve_architecture(folder)


@pytest.mark.parametrize(
    "config", [transformers.T5Config(), transformers.BertConfig(architectures=["BertForMaskedLM"])], ids=["t5", "bert"]
)
def test_a_model_that_does_not_generate_is_refused(config, tmp_path):
    config.save_pretrained(tmp_path)
    with pytest.raises(ConfigError, match="not a decoder"):
        resolve_architecture(tmp_path, "generate")


@pytest.mark.parametrize(
    ("name", "cause"),
    [("config.json", "no config.json"), ("tokenizer.json", "no tokenizer"), ("model.safetensors", "weights")],
)
def test_a_missing_file_is_named(folder, name, cause):
    (folder / name).unlink()
    with pytest.raises(ConfigError, match=cause):
        Checkpoint(str(folder)).weights_folder()
