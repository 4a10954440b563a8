import json
import re
import shutil
from contextlib import closing

import pytest

from endstop.config.model import ModelConfig
from endstop.models.recipes import load_model_info
from endstop.protocol.errors import ConfigError
from endstop.stages.draft_loader import find_draft
from tests.local import new_store, serving
from tests.tiny import save_checkpoint, sentencepiece_tokenizer, tiny_model


async def test_a_configured_draft_model_is_loaded_and_serves_guided_replies(tiny_folder, shared_cache):
    speculation = {"model": str(tiny_folder), "num_speculative_tokens": 3}
    async with serving(tiny_folder, shared_cache, engine_args={"speculative_config": speculation}) as local:
        reply = await local.post("completions", prompt="one", guided_regex="[a-z]{30}", max_tokens=40)
        assert local.engine._core._speculator._model_drafter.model.max_draft_tokens == 3
    assert re.fullmatch("[a-z]{30}", reply["choices"][0]["text"])


async def test_a_draft_model_that_cannot_serve_is_refused_with_the_cause(tiny_folder, tmp_path, shared_cache):
    larger = sentencepiece_tokenizer()
    size = len(larger)
    larger.add_tokens(["more"])
    save_checkpoint(tmp_path / "larger", tiny_model("llama"), larger)
    path = shutil.copytree(tiny_folder, tmp_path / "swapped") / "tokenizer.json"
    description = json.loads(path.read_text())
    ids = description["model"]["vocab"]
    ids["a"], ids["b"] = ids["b"], ids["a"]
    path.write_text(json.dumps(description))
    shutil.copytree(tiny_folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    cases = [
        ({"model": str(tmp_path / "larger")}, {}, f"share the vocabulary .* {size + 1} tokens, and not {size}"),
        ({"model": str(tmp_path / "swapped")}, {}, f'share the vocabulary .* token {ids["b"]} is "b", and not "a"'),
        ({"model": str(tmp_path / "bare")}, {}, "model cannot be a draft model .* has no tokenizer"),
        ({"num_speculative_tokens": 0}, {}, "num_speculative_tokens is 0, but must be a positive integer"),
        ({}, {"task": "embed"}, "for a model that generates, but the task of .* is embed"),
    ]
    with closing(new_store(shared_cache / "registry")) as store:
        for speculation, settings, message in cases:
            engine_args = {"speculative_config": {"model": str(tiny_folder)} | speculation}
            config = ModelConfig(id=str(tiny_folder), engine_args=engine_args, **settings)
            with pytest.raises(ConfigError, match=message):
                await find_draft(config, await load_model_info(store.client, config), store.client)
