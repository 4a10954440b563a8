"""Whole models with quantised weights. transformers is the judge, given the same weights as `gguf` decodes them."""

import random

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as WeightType
from huggingface_hub import constants

from endstop.models.checkpoint import Checkpoint
from endstop.protocol.errors import ConfigError
from tests.engines.driving import complete, complete_all, open_engine, request
from tests.tiny import reference_logits, save_checkpoint, tiny_model
from tests.tiny_gguf import save_gguf

PROMPT = random.Random(0).choices(range(330), k=60)
LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}


@pytest.fixture
def gguf_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "assets"))

    def folder(model, **options):
        save_gguf(tmp_path / "model.gguf", model, **options)
        return Checkpoint(str(tmp_path / "model.gguf")).weights_folder()

    return folder


def round_weights(model, type_of):
    for name, weight in model.named_parameters():
        if weight.dim() == 2:
            whole = torch.nn.functional.pad(weight.data, (0, -weight.shape[1] % 32)).numpy()
            decoded = gguf.dequantize(gguf.quantize(whole, type_of(name)), type_of(name))
            weight.data = torch.from_numpy(decoded[:, : weight.shape[1]].copy())


async def mean_error(folder, model, **options):
    """Returns how far the prompt's logprobs are from those of the transformers model."""
    with open_engine(folder, max_num_batched_tokens=50, **options) as engine:
        result = await complete(engine, request(PROMPT, 1, prompt_logprobs=0))
    expected = reference_logits(model, PROMPT).log_softmax(-1)[range(59), PROMPT[1:]].numpy()
    return np.abs([entry.logprob for entry in result.prompt_logprobs] - expected).mean()


@pytest.mark.parametrize("is_tied", [False, True])
@pytest.mark.parametrize(("dtype", "weight_type"), [("int8", WeightType.Q8_0), ("int4", WeightType.Q4_0)])
async def test_dtype_quantises_a_checkpoint_at_load(dtype, weight_type, is_tied, tmp_path):
    model = tiny_model("qwen2", tie_word_embeddings=is_tied)
    folder = save_checkpoint(tmp_path, model)
    assert await mean_error(folder, model, dtype=dtype) > (0.1 if dtype == "int4" else 0.005)
    round_weights(model, lambda name: weight_type if ".layers." in name else WeightType.Q8_0)
    assert await mean_error(folder, model, dtype=dtype) < 0.04  # what rounding the activations costs


async def test_a_float16_pool_stays_close(tmp_path):
    model = tiny_model("qwen2")
    assert 1e-5 < await mean_error(save_checkpoint(tmp_path, model), model, kv_dtype="float16") < 0.005


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("llama", {"rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 32}}),
        ("qwen2", {}),
        ("qwen3", {"head_dim": 32}),
        ("granite", {"embedding_multiplier": 3.0, "residual_multiplier": 0.5, "logits_scaling": 2.0}),
        ("phi3", {}),
        ("gemma3_text", {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8}),
    ],
)
async def test_a_float_gguf_file_gives_its_originals_logits(model_type, settings, gguf_folder):
    model = tiny_model(model_type, **settings)
    assert await mean_error(gguf_folder(model), model) < 1e-4


@pytest.mark.parametrize("weight_type", [WeightType.Q4_0, WeightType.Q5_1, WeightType.TQ2_0], ids=lambda it: it.name)
async def test_a_quantised_gguf_file_runs_as_it_is_or_is_widened_with_a_warning(weight_type, gguf_folder, caplog):
    model = tiny_model("llama", hidden_size=256, intermediate_size=256)
    for weight in model.parameters():
        weight.data *= 0.25 if weight.dim() == 2 else 1
    folder = gguf_folder(model, type=weight_type)
    round_weights(model, lambda name: weight_type)
    assert await mean_error(folder, model) < 0.02
    assert ("lack TQ2_0, so those weights are widened" in caplog.text) == (weight_type == WeightType.TQ2_0)


async def test_a_requests_logprobs_are_the_same_bits_alone_and_in_any_batch(tmp_path):
    folder, rng = save_checkpoint(tmp_path, tiny_model("mistral", sliding_window=40)), random.Random(0)
    prompts = [rng.choices(range(330), k=length) for length in (3, 17, 90, 33, 64)]
    requests = [request(prompt, 20, temperature=0.8, seed=1, logprobs=0, prompt_logprobs=0) for prompt in prompts]
    with open_engine(folder, dtype="int4", threads=1, prompt_lookup=False) as engine:
        alone = [await complete(engine, each) for each in requests]
    with open_engine(folder, dtype="int4", max_num_batched_tokens=13, kv_cache_tokens=160) as engine:
        together = await complete_all(engine, requests)
    for one, other in zip(alone, together, strict=True):
        assert (one.logprobs, one.prompt_logprobs) == (other.logprobs, other.prompt_logprobs)


@pytest.mark.parametrize(("key", "value"), [("dtype", "int8"), ("dtype", "int4"), ("kv_dtype", "float16")])
def test_narrower_storage_is_refused_off_the_fused_path(key, value, tiny_folder):
    with pytest.raises(ConfigError, match=f"^{key} is {value}, which only the fused path has"):
        open_engine(tiny_folder, fused=False, **{key: value})


def test_a_gguf_file_is_refused_off_the_fused_path(gguf_folder):
    with pytest.raises(ConfigError, match=r"^The model is in GGUF, which only the fused path has"):
        open_engine(gguf_folder(tiny_model("llama")), fused=False)
