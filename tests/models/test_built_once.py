import asyncio
import json
import shutil
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import transformers

from endstop.config import ModelConfig
from endstop.models.checkpoint import Checkpoint
from endstop.models.processor import find_processor
from endstop.models.recipes import ArchitectureRecipe, model_facts
from endstop.registry.store import RegistryStore, entry_key
from tests.engines.native.test_vision import save_llava
from tests.local import serving
from tests.pictures import content, disc
from tests.tiny import sentencepiece_tokenizer


@pytest.fixture
def folder(tmp_path):
    config = save_llava(tmp_path / "model", sentencepiece_tokenizer())
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(tmp_path / "model")
    return tmp_path / "model"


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
    config, store, start = ModelConfig(id=str(folder), task="embed"), RegistryStore(tmp_path), threading.Barrier(32)

    def race(_):
        start.wait()
        facts = asyncio.run(model_facts(store.client, config))
        return facts.architecture, find_processor(config, facts)

    with ThreadPoolExecutor(32) as pool:
        results = list(pool.map(race, range(32)))
    assert len({(id(architecture), id(processor)) for architecture, processor in results}) == 1
    assert results[0][0].class_name == "LlavaModel"
    assert store.counts()["architecture"] == {"builds": 1, "hits": 0, "disk_hits": 0}
    assert loads.count(transformers.AutoProcessor) == 1


async def test_200_warm_requests_build_nothing(folder, tmp_path, loads):
    async with serving(folder, tmp_path, task="embed") as model:
        counts, num_loads = model.store.counts(), len(loads)
        inputs = [content([disc((index, 0, 0))]) if index % 2 else f"text {index}" for index in range(200)]
        vectors = await asyncio.gather(*map(model.embed, inputs))
    assert len({tuple(vector) for (vector,) in vectors}) == 200
    assert (model.store.counts(), len(loads)) == (counts, num_loads)


def key(folder, **options):
    return entry_key(ArchitectureRecipe(Checkpoint(str(folder)), **options))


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


def test_a_config_class_that_needs_arguments_still_gets_a_key(tmp_path):
    class Demanding(transformers.PreTrainedConfig):
        model_type, has_no_defaults_at_init = "demanding", True

        def __init__(self, width, **others):
            super().__init__(width=width, **others)

    keys = set()
    for width in (24, 48):
        Demanding(width).save_pretrained(tmp_path)
        sentencepiece_tokenizer().save_pretrained(tmp_path)
        keys.add(key(tmp_path))
    assert len(keys) == 2
