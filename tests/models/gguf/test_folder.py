"""A GGUF file as a `Checkpoint`: on disk, and on a hub of our own on loopback."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import constants

from endstop import ConfigError
from endstop.models.architecture import load_config, resolve_architecture
from endstop.models.checkpoint import Checkpoint
from endstop.models.gguf.tensors import GGUF_NAME
from endstop_cli.serve_config import ServeConfig
from tests.models.test_hub import NEW, OLD, commits  # noqa: F401
from tests.tiny import tiny_model
from tests.tiny_gguf import save_gguf


def save(path, context_length=256):
    return save_gguf(path, tiny_model("llama", max_position_embeddings=context_length))


def context_length(checkpoint):
    return load_config(checkpoint.metadata_folder()).max_position_embeddings


def test_one_folder_is_written_for_a_file_however_many_ask(tmp_path):
    path = save(tmp_path / "tiny.gguf")
    checkpoint = Checkpoint(str(path))
    with ThreadPoolExecutor(4) as pool:
        (folder,) = set(pool.map(lambda _: checkpoint.metadata_folder(), range(4)))
    written_at = (folder / "config.json").stat().st_mtime_ns
    assert list(folder.parent.iterdir()) == [checkpoint.weights_folder()] == [folder]
    assert (folder / "config.json").stat().st_mtime_ns == written_at
    assert (folder / GGUF_NAME).samefile(path)
    assert checkpoint.commit() is None


def test_a_file_that_changes_but_keeps_its_size_and_time_is_read_again(tmp_path):
    path = save(tmp_path / "tiny.gguf", 100)
    checkpoint, before = Checkpoint(str(path)), path.stat()
    assert context_length(checkpoint) == 100
    os.utime(save(path, 200), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert path.stat().st_size == before.st_size
    assert context_length(checkpoint) == 200


def test_the_files_sampling_settings_are_the_models_defaults(tmp_path):
    settings = {"temp": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "penalty_repeat": 1.1}
    metadata = {f"general.sampling.{key}": value for key, value in settings.items()}
    path = save_gguf(tmp_path / "tiny.gguf", tiny_model("llama"), metadata=metadata)
    defaults = resolve_architecture(Checkpoint(str(path)).metadata_folder()).sampling_defaults
    assert defaults == {"temperature": 0.6, "top_k": 20, "top_p": 0.95, "min_p": 0.05, "repetition_penalty": 1.1}


def test_the_command_line_passes_on_the_files_absolute_path_under_the_name_given(tmp_path, monkeypatch):
    path = save(tmp_path / "tiny.gguf")
    monkeypatch.chdir(tmp_path)
    config = ServeConfig.read(None)
    config.override(["tiny.gguf"], None, None, None, [])
    (model,) = config.localise().models
    assert (model.id, model.name) == (str(path), "tiny.gguf")


def test_a_missing_file_is_told_how_to_name_one_on_the_hub():
    with pytest.raises(ConfigError, match=r"no such file\. .* OWNER/REPO:FILE\.gguf"):
        Checkpoint("org/model/tiny.gguf").metadata_folder()


def test_a_cache_that_cannot_be_written_names_the_setting(tmp_path, assets):
    assets.touch()
    with pytest.raises(ConfigError, match="Set HF_ASSETS_CACHE"):
        Checkpoint(str(save(tmp_path / "tiny.gguf"))).metadata_folder()


def test_a_hub_file_is_fetched_at_its_revision_and_then_needs_no_network(tmp_path, commits, monkeypatch):  # noqa: F811
    commits[OLD] = {"q4/tiny.gguf": save(tmp_path / "old.gguf", 100).read_bytes()}
    commits[NEW] = {"q4/tiny.gguf": save(tmp_path / "new.gguf", 200).read_bytes()}
    latest, pinned = Checkpoint("org/model:q4/tiny.gguf"), Checkpoint("org/model:q4/tiny.gguf", OLD)
    assert not latest.is_local
    assert (context_length(latest), latest.commit()) == (200, NEW)
    assert (context_length(pinned), pinned.commit()) == (100, OLD)
    with pytest.raises(ConfigError, match=r"org/model has no file other\.gguf"):
        Checkpoint("org/model:other.gguf").metadata_folder()
    with pytest.raises(ConfigError, match=r"named as org/model:FILE\.gguf"):
        Checkpoint("org/model").metadata_folder()
    with pytest.raises(ConfigError, match=r"one of 2 parts .* `llama-gguf-split --merge"):
        Checkpoint("org/model:tiny-00001-of-00002.gguf").metadata_folder()

    commits["c" * 40] = {}  # to ask the hub again would be to find the file gone
    assert (context_length(latest), latest.commit()) == (200, NEW)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert Checkpoint(latest.id, NEW).weights_folder() == latest.weights_folder()


@pytest.mark.parametrize("model", ["org/model:Q4_K_M", __file__])
def test_a_file_or_a_tag_without_the_suffix_is_told_the_forms(model):
    with pytest.raises(ConfigError, match=r"must end in \.gguf, as in \./FILE\.gguf or OWNER/REPO:FILE\.gguf"):
        Checkpoint(model).metadata_folder()
