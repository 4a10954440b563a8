import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers.models.granite.modeling_granite import GraniteMLP

from endstop.engines.native.runners.fused.matrices import MatrixPlan
from endstop.protocol.errors import ConfigError
from tests.engines.driving import complete, open_engine, request
from tests.tiny import reference_greedy, save_checkpoint, tiny_model

PROMPT = [5, 9, 200, 31]


async def assert_serves(folder, model, cache_dir=None, max_bytes=1 << 30):
    with open_engine(folder, cache_dir=cache_dir, weight_cache_bytes=max_bytes) as engine:
        assert engine.stats().path == "fused"
        assert list((await complete(engine, request(PROMPT, 8))).token_ids) == reference_greedy(model, PROMPT, 8)


@pytest.fixture
def saved(tmp_path):
    model = tiny_model("llama")
    return save_checkpoint(tmp_path / "model", model), model


async def test_a_second_start_maps_the_packed_weights(saved, tmp_path, monkeypatch):
    await assert_serves(*saved, tmp_path)
    widths, pieces = [], MatrixPlan.pieces
    monkeypatch.setattr(
        MatrixPlan, "pieces", lambda plan, source: widths.append(plan.num_columns) or pieces(plan, source)
    )
    await assert_serves(*saved, tmp_path)
    assert saved[1].config.hidden_size not in widths  # only the miniature was packed
    assert len(list((tmp_path / "weights").iterdir())) == 1


async def test_new_weights_at_the_same_path_are_packed_again(saved, tmp_path):
    folder, model = saved
    await assert_serves(folder, model, tmp_path)
    model.lm_head.weight.data *= -1
    await assert_serves(save_checkpoint(folder, model), model, tmp_path)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-1000],
        lambda data: data[:4000] + bytes(4000) + data[8000:],
        lambda data: data.replace(b"endstop-weights 1", b"endstop-weights 2"),
        lambda data: b"",
    ],
)
async def test_a_damaged_file_is_packed_again(damage, saved, tmp_path, caplog):
    await assert_serves(*saved, tmp_path)
    (path,) = (tmp_path / "weights").iterdir()
    whole = path.read_bytes()
    path.write_bytes(damage(whole))
    await assert_serves(*saved, tmp_path)
    assert "are damaged" in caplog.text
    assert path.read_bytes() == whole


async def test_the_file_used_longest_ago_makes_room(saved, tmp_path):
    (first, model), files = saved, tmp_path / "weights"
    await assert_serves(first, model, tmp_path)
    (kept,) = files.iterdir()
    (files / "mine.gguf").write_bytes(bytes(1 << 20))
    for folder in (save_checkpoint(tmp_path / "b", model), first, save_checkpoint(tmp_path / "c", model)):
        await assert_serves(folder, model, tmp_path, max_bytes=2 * kept.stat().st_size)
    assert kept.exists()
    assert (files / "mine.gguf").exists()
    assert len(list(files.iterdir())) == 3


async def test_a_cache_that_is_too_small_or_unwritable_is_done_without(saved, tmp_path, caplog):
    await assert_serves(*saved, tmp_path, max_bytes=1000)
    assert not (tmp_path / "weights").exists()
    (tmp_path / "weights").touch()
    await assert_serves(*saved, tmp_path)
    assert "Cannot keep the packed weights" in caplog.text


async def test_sharded_and_pickled_weights_load(saved, tmp_path):
    folder, model = saved
    (folder / "model.safetensors").unlink()
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    await assert_serves(folder, model, tmp_path)
    (folder / "pytorch_model.bin").unlink()
    model.save_pretrained(folder, max_shard_size="50KB")
    await assert_serves(folder, model, tmp_path)


async def test_a_single_file_comes_before_the_shards_beside_it(saved, tmp_path):
    folder, model = saved
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    model.lm_head.weight.data *= -1
    save_checkpoint(folder, model)
    for path in tmp_path.glob("model*.safetensors*"):
        path.rename(folder / path.name)
    await assert_serves(folder, model)


def add_tensors(folder, tensors):
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "other", {"format": "pt"})
    (folder / "other").replace(folder / "model.safetensors")


async def test_what_the_model_has_no_use_for_is_ignored(saved):
    folder, model = saved
    add_tensors(folder, {"lm_head.bias": torch.randn(330) * 9, "model.layers.0.self_attn.o_proj.bias": torch.randn(48)})
    settings = {"return_dict": False, "attn_implementation": "flash_attention_2"}
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | settings))
    await assert_serves(folder, model)


def test_a_bias_of_the_wrong_size_is_refused(tmp_path):
    add_tensors(
        save_checkpoint(tmp_path, tiny_model("qwen2")), {"model.layers.1.self_attn.q_proj.bias": torch.ones(12)}
    )
    with pytest.raises(ConfigError, match=r"q_proj.bias has the shape \(12,\), but its config gives \(48,\)"):
        open_engine(tmp_path)


def test_weights_that_do_not_fit_the_config_are_refused(saved):
    path = saved[0] / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"intermediate_size": 71}))
    with pytest.raises(
        ConfigError, match=r"gate_proj.weight has the shape \(70, 48\), but its config gives \(71, 48\)"
    ):
        open_engine(saved[0])


def test_a_cut_safetensors_file_is_refused(saved):
    path = saved[0] / "model.safetensors"
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(ConfigError, match=r"Cannot load the weights in .*model.safetensors"):
        open_engine(saved[0])


def test_a_family_whose_code_has_changed_is_caught_at_load(tmp_path, monkeypatch):
    monkeypatch.setattr(GraniteMLP, "forward", lambda self, x: self.down_proj(self.up_proj(x)))
    with pytest.raises(ConfigError, match=r"off transformers' own. Set engine_args.fused to false"):
        open_engine(save_checkpoint(tmp_path, tiny_model("granite")))
