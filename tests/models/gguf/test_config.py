"""transformers, given the derived config and the file's tensors, must compute what the original model does."""

import gguf
import numpy as np
import pytest
import torch
import transformers

from endstop import ConfigError
from endstop.models.architecture import load_config, resolve_architecture
from endstop.models.checkpoint import Checkpoint
from endstop.models.gguf.tensors import GGUF_NAME, GGUFTensors
from tests.tiny import reference_logits, tiny_model
from tests.tiny_gguf import save_gguf

PROMPT = range(5, 45)
ORIGINAL = {"original_max_position_embeddings": 32}
LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
LONGROPE = {"rope_type": "longrope", "long_factor": [1.5, 2.0, 4.0], "short_factor": [1.0, 1.1, 1.2]}
GRANITE = {"attention_multiplier": 0.1, "embedding_multiplier": 12.0, "residual_multiplier": 0.3, "logits_scaling": 4.0}
GEMMA3 = {"head_dim": 16, "query_pre_attn_scalar": 16, "sliding_window": 8, "num_hidden_layers": 6}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
MODELS = {
    "llama": ("llama", {"head_dim": 16, "rms_norm_eps": 0.01}),
    "llama, tied, with biases": ("llama", {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}),
    "llama 3": ("llama", {"rope_parameters": LLAMA3 | ORIGINAL}),
    "llama, linear": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 4.0}}),
    "mistral": ("mistral", {"sliding_window": 8}),
    "qwen2, yarn": ("qwen2", {"rope_parameters": {"rope_type": "yarn", "factor": 8.0} | ORIGINAL}),
    "qwen3": ("qwen3", {"head_dim": 16}),
    "granite": ("granite", GRANITE),
    "smollm3": ("smollm3", {"no_rope_layers": [0, 1]}),
    "gemma3": ("gemma3_text", GEMMA3 | {"rope_parameters": GEMMA3_ROPE, "final_logit_softcapping": 3.0}),
    "phi3": ("phi3", {"sliding_window": 8}),
    "phi3, longrope": ("phi3", {"rope_parameters": LONGROPE | {"partial_rotary_factor": 0.5}} | ORIGINAL),
}


def rebuild(path):
    folder = Checkpoint(str(path)).weights_folder()
    tensors = GGUFTensors(folder / GGUF_NAME)
    model = getattr(transformers, resolve_architecture(folder).class_name)(load_config(folder))
    model.set_attn_implementation("eager")
    for name, parameter in model.named_parameters():
        assert tensors.shape(name) == parameter.shape
        if parameter.ndim == 1:
            parameter.data = torch.tensor(tensors.read_vector(name))
        else:
            blocks = tensors.read_rows(name, 0, len(parameter))
            parameter.data = torch.tensor(gguf.dequantize(blocks, tensors.type(name)))
    if "rope_freqs" in tensors:
        model.model.rotary_emb.inv_freq /= torch.tensor(tensors.read_vector("rope_freqs"))
    return model.eval()


def assert_same_logits(path, original):
    rebuilt = rebuild(path)
    for prompt in (PROMPT[:20], PROMPT):  # within LongRoPE's original context, and beyond it
        expected = reference_logits(original, prompt)
        torch.testing.assert_close(reference_logits(rebuilt, prompt), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_the_rebuilt_model_gives_the_originals_logits(tmp_path, name):
    model_type, settings = MODELS[name]
    model = tiny_model(model_type, **settings)
    assert_same_logits(save_gguf(tmp_path / "model.gguf", model), model)


@pytest.mark.parametrize(
    ("model_type", "settings", "keys"),
    [
        ("gemma3_text", GEMMA3, ["gemma3.attention.sliding_window_pattern", "gemma3.rope.freq_base_swa"]),
        ("smollm3", {"num_hidden_layers": 4}, ["smollm3.attention.rope_pattern"]),
        ("llama", {"num_key_value_heads": 4}, ["llama.attention.head_count_kv", "llama.rope.freq_base"]),
    ],
)
def test_keys_that_older_files_lack_have_the_familys_values(tmp_path, model_type, settings, keys):
    model = tiny_model(model_type, **settings)
    assert_same_logits(save_gguf(tmp_path / "model.gguf", model, metadata=dict.fromkeys(keys)), model)


def test_a_granite_hybrid_with_only_attention_layers_is_a_granite(tmp_path):
    model = tiny_model("granite", **GRANITE)
    fields = gguf.GGUFReader(save_gguf(tmp_path / "plain.gguf", model)).fields
    metadata = {
        key.replace("granite.", "granitehybrid."): fields[key].contents() for key in fields if "granite." in key
    }
    metadata |= {"general.architecture": "granitehybrid", "granitehybrid.attention.head_count_kv": [2, 2]}
    assert_same_logits(save_gguf(tmp_path / "hybrid.gguf", model, metadata=metadata), model)


@pytest.mark.parametrize(
    ("metadata", "tensors", "cause"),
    [
        ({"general.architecture": "mamba"}, {}, "architecture is mamba, not one of gemma3, "),
        ({"general.architecture": "clip"}, {}, "multimodal projector"),
        ({"general.type": "adapter"}, {}, "LoRA adapter"),
        ({"split.count": 3}, {}, "one of 3 parts .* `llama-gguf-split --merge"),
        ({"llama.expert_count": 8}, {}, "mixture of experts"),
        ({}, {"blk.0.ssm_a": np.ones(4)}, "Mamba"),
        ({"llama.attention.causal": False}, {}, "embedding or reranking"),
        ({"llama.block_count": None}, {}, "lacks llama.block_count"),
        ({"llama.block_count": 4_000_000_000}, {}, "lacks the tensor model.layers.2."),
        ({"llama.block_count": 1}, {}, "has a tensor model.layers.1."),
        ({"llama.attention.head_count": 0}, {}, "head_count is 0, but it must be positive"),
        ({"llama.attention.head_count_kv": [2, 1]}, {}, r"head_count_kv is \[2, 1\], but it must be one int"),
        ({"llama.attention.head_count_kv": 4}, {}, r"k_proj.weight has the shape \(24, 48\), but .* \(48, 48\)"),
        ({"llama.rope.dimension_count": 6}, {}, "rotates 6 of a head's 12"),
        ({"llama.rope.scaling.type": "spiral"}, {}, "RoPE scaling is spiral"),
        ({"llama.rope.scaling.type": "longrope"}, {}, "lacks the vector rope_factors_long"),
        ({}, {"token_embd.weight": None}, "lacks the matrix model.embed_tokens.weight"),
        ({}, {"blk.1.ffn_up.weight": None}, "lacks the tensor model.layers.1.mlp.up_proj.weight"),
        ({}, {"blk.0.attn_sinks.weight": np.ones(4)}, "tensor blk.0.attn_sinks.weight, for which Llama"),
        ({"tokenizer.ggml.model": "t5"}, {}, "tokenizer is t5"),
        ({"tokenizer.ggml.model": "gpt2", "tokenizer.ggml.pre": "new"}, {}, "pre-tokenizer is new, not one of"),
        ({"tokenizer.ggml.model": "gpt2"}, {}, "does not name its pre-tokenizer"),
        ({"tokenizer.ggml.scores": [0.0]}, {}, "330 tokens, but 1 of tokenizer.ggml.scores"),
        ({"tokenizer.ggml.eos_token_id": 330}, {}, "eos_token_id is 330, but it has 330 tokens"),
    ],
)
def test_a_file_that_cannot_be_served_is_refused_with_the_cause(tmp_path, assets, metadata, tensors, cause):
    path = save_gguf(tmp_path / "bad.gguf", tiny_model("llama"), metadata=metadata, tensors=tensors)
    with pytest.raises(ConfigError, match=f"bad.gguf: .*{cause}"):
        Checkpoint(str(path)).metadata_folder()
    assert not list(assets.rglob("*.json"))
