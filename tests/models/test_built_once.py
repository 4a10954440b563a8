import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from endstop.config.model import ModelConfig
from endstop.models.checkpoint import Checkpoint
from endstop.models.images.processor import find_processor
from endstop.models.recipes import ArchitectureRecipe, load_model_info
from tests.local import new_store, serving
from tests.pictures import content, disc
from tests.tiny_vision import save_llava_checkpoint


@pytest.fixture
def folder(tmp_path):
    return save_llava_checkpoint(tmp_path / "model")


@pytest.fixture
def loads(monkeypatch):
    """The classes on which `from_pretrained` has been called."""
    seen = []
    for owner in (transformers.AutoProcessor, transformers.AutoConfig, transformers.AutoTokenizer):
        real = owner.from_pretrained
        monkeypatch.setattr(
            owner, "from_pretrained", lambda *a, real=real, **k: seen.append(real.__self__) or real(*a, **k)
        )
    return seen


def test_32_racing_threads_share_one_conversion_and_one_processor(folder, tmp_path, loads):
    config, store, start = ModelConfig(id=str(folder), task="embed"), new_store(tmp_path), threading.Barrier(32)

    def race(_):
        start.wait()
        model_info = asyncio.run(load_model_info(store.client, config))
        return model_info.architecture, find_processor(config, model_info)

    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(race, range(32)))
    assert len({(id(architecture), id(processor)) for architecture, processor in results}) == 1
    assert results[0][0].class_name == "LlavaModel"
    assert store.counts()["architecture"] == {"builds": 1, "hits": 0, "disk_hits": 0}
    assert loads.count(transformers.AutoProcessor) == 1


async def test_200_warm_requests_build_nothing(folder, shared_cache, loads):
    async with serving(folder, shared_cache, task="embed") as model:
        counts, num_loads = model.store.counts(), len(loads)
        inputs = [content([disc((index, 0, 0))]) if index % 2 else f"text {index}" for index in range(200)]
        vectors = await asyncio.gather(*map(model.embed, inputs))
    assert len({tuple(vector) for (vector,) in vectors}) == 200
    assert (model.store.counts(), len(loads)) == (counts, num_loads)


def key(folder, **options):
    return ArchitectureRecipe(Checkpoint(str(folder)), **options).entry_key()


def test_the_key_has_the_conversion_and_every_field_however_deep(folder):
    keys = [key(folder), key(folder, task="embed"), key(folder, task="embed", pooling="mean")]
    config = json.loads((folder / "config.json").read_text())
    for change in (
        lambda: config["text_config"]["rope_parameters"].update(rope_theta=5.0),
        lambda: config["vision_config"].update(hidden_act="relu"),
        lambda: config["text_config"].pop("num_key_value_heads"),  # so that it takes its class's default
    ):
        change()
        (folder / "config.json").write_text(json.dumps(config))
        keys.append(key(folder))
    assert len(set(keys)) == 6


def test_the_key_has_each_sentence_transformers_module(real_folders, tmp_path):
    folder = shutil.copytree(
        real_folders["embedder"], tmp_path / "copy", ignore=shutil.ignore_patterns("*.safetensors")
    )
    before = key(folder)
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "cls"}')
    assert key(folder) != before


_DEMANDING = """
import transformers


class DemandingConfig(transformers.LlamaConfig):
    model_type, has_no_defaults_at_init = "demanding", True

    def __init__(self, length, **others):
        super().__init__(**others | {"max_position_embeddings": length})
"""


async def test_a_config_class_that_needs_arguments_is_loaded_and_keyed_on_them(tiny_folder, tmp_path):
    folder, store, lengths = shutil.copytree(tiny_folder, tmp_path / "model"), new_store(tmp_path), []
    (folder / "demanding.py").write_text(_DEMANDING)
    classes = {"AutoConfig": "demanding.DemandingConfig", "AutoModelForCausalLM": "demanding.LlamaForCausalLM"}
    config = json.loads((folder / "config.json").read_text()) | {"model_type": "demanding", "auto_map": classes}
    recipe = ArchitectureRecipe(Checkpoint(str(folder), trusts_code=True))
    for length in (24, 48):
        (folder / "config.json").write_text(json.dumps(config | {"length": length}))
        lengths.append(recipe.load(await store.fetch(recipe)).context_length)  # only that class reads `length`
    assert (lengths, store.counts()["architecture"]["builds"]) == ([24, 48], 2)
