import random

import numpy as np
import pytest
import torch

from endstop.protocol.errors import ConfigError
from tests.engines.driving import complete_all, open_engine, request
from tests.tiny import reference_greedy, reference_logits, save_checkpoint, tiny_model

WINDOW = {"sliding_window": 8}
MIXED = WINDOW | {"layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}

GENERAL = {
    "llama": {},
    "gpt2": {},
    "gpt_neox": {},
    "opt": {"ffn_dim": 64, "word_embed_proj_dim": 48},
    "mistral": WINDOW,
    "mixtral": {"num_local_experts": 4, "intermediate_size": 64},
    "qwen2": MIXED | {"use_sliding_window": True},
    "qwen3": {"head_dim": 16},
    "qwen2_moe": MIXED | EXPERTS | {"use_sliding_window": True, "shared_expert_intermediate_size": 16},
    "gemma": {"head_dim": 16},
    "gemma2": MIXED | {"head_dim": 16, "attn_logit_softcapping": 2.0, "query_pre_attn_scalar": 4},
    "gemma3_text": MIXED | {"head_dim": 16},
    "phi": {},
    "phi3": WINDOW,
    "olmo2": {},
    "gpt_oss": MIXED | {"head_dim": 16, "num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 64},
}

LLAMA3_ROPE = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0}
YARN_ROPE = {"rope_type": "yarn", "rope_theta": 1e4, "factor": 4.0}
GEMMA3_ROPE = {
    "full_attention": {"rope_type": "linear", "rope_theta": 1e6, "factor": 8.0},
    "sliding_attention": {"rope_type": "default", "rope_theta": 100.0},
}
PHI4_ROPE = {"rope_type": "longrope", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
PHI4_ROPE |= {"short_factor": [1.0, 1.5, 2.0], "long_factor": [2.0, 4.0, 8.0]}
GRANITE = {
    "embedding_multiplier": 12.0,
    "residual_multiplier": 0.26,
    "attention_multiplier": 0.1,
    "logits_scaling": 4.0,
}
DENSE = {"num_local_experts": 0, "layer_types": ["attention"] * 2, "shared_intermediate_size": 40, "mamba_n_heads": 4}
FUSED = [
    ("llama", {}),
    ("llama", {"attention_bias": True, "mlp_bias": True, "tie_word_embeddings": True, "num_key_value_heads": 4}),
    ("llama", {"head_dim": 80, "rope_parameters": LLAMA3_ROPE | {"original_max_position_embeddings": 32}}),
    ("llama", {"head_dim": 128, "num_attention_heads": 12, "num_key_value_heads": 1, "dtype": torch.bfloat16}),
    ("llama", {"head_dim": 6, "dtype": torch.float16, "tie_word_embeddings": True, **WINDOW}),
    ("mistral", WINDOW),
    ("qwen2", MIXED | {"use_sliding_window": True}),
    ("qwen3", {"head_dim": 40, "rope_parameters": YARN_ROPE | {"original_max_position_embeddings": 64}}),
    ("llama", {"hidden_act": "gelu_pytorch_tanh"}),
    ("granite", GRANITE),
    ("granitemoehybrid", GRANITE | DENSE | {"position_embedding_type": "rope", "tie_word_embeddings": True}),
    ("granitemoehybrid", GRANITE | DENSE | {"position_embedding_type": "nope"}),
    ("smollm3", {"no_rope_layers": [1, 0]}),
    ("gemma3_text", MIXED | {"head_dim": 16, "query_pre_attn_scalar": 9, "rope_parameters": GEMMA3_ROPE}),
    ("phi3", WINDOW),
    ("phi3", {"rope_parameters": PHI4_ROPE, "max_position_embeddings": 512, "original_max_position_embeddings": 128}),
]
IN_FLOAT32 = {
    "cpu": {},
    "cuda": {"device": "cuda", "dtype": "float32"},
}  # a CPU computes in it whatever the weights are


async def assert_matches_transformers(folder, model, path, **options):
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 330), k=length) for length in (1, 5, 23, 40, 17)]
    model.config.sliding_window = (
        None if model.config.model_type == "llama" else getattr(model.config, "sliding_window", None)
    )
    with open_engine(folder, kv_cache_tokens=96, page_size=4, max_num_batched_tokens=19, **options) as engine:
        results = await complete_all(engine, [request(prompt, 24, prompt_logprobs=0) for prompt in prompts])
        assert engine.stats().path == path
        assert engine.stats().preemptions > 0
    for prompt, result in zip(prompts, results, strict=True):
        assert list(result.token_ids) == reference_greedy(model, prompt, 24)
        expected = reference_logits(model, prompt).log_softmax(-1)[range(len(prompt) - 1), prompt[1:]]
        np.testing.assert_allclose([entry.logprob for entry in result.prompt_logprobs], expected, atol=1e-3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("model_type", GENERAL)
async def test_the_general_path_matches_transformers(model_type, device, tmp_path):
    model = tiny_model(model_type, **GENERAL[model_type])
    await assert_matches_transformers(save_checkpoint(tmp_path, model), model, "general", fused=False, device=device)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("model_type", "settings"), FUSED)
async def test_the_fused_path_matches_transformers(model_type, settings, device, tmp_path):
    model = tiny_model(model_type, **settings)
    folder = save_checkpoint(tmp_path, model)
    reference = type(model).from_pretrained(folder, dtype=torch.float32)
    await assert_matches_transformers(folder, reference, "fused", **IN_FLOAT32[device])


async def test_a_llama_that_the_kernels_lack_takes_the_general_path(tmp_path):
    model = tiny_model("llama", hidden_act="gelu")
    await assert_matches_transformers(save_checkpoint(tmp_path, model), model, "general")


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("bloom", {}, "BloomForCausalLM"),
        ("mamba", {}, "MambaForCausalLM"),
        ("lfm2", {"layer_types": ["conv", "full_attention"]}, "conv layers"),
        ("llama4_text", {"head_dim": 16, "num_local_experts": 2, "intermediate_size_mlp": 32}, "chunked_attention"),
    ],
)
def test_an_architecture_that_would_be_wrong_is_refused_at_load(model_type, settings, cause, tmp_path):
    with pytest.raises(ConfigError, match=cause):
        open_engine(save_checkpoint(tmp_path, tiny_model(model_type, **settings)))


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    model = tiny_model("llama")
    del model.model.layers[1].mlp.up_proj
    with pytest.raises(ConfigError, match=r"lacks 1 .* model\.layers\.1\.mlp\.up_proj"):
        open_engine(save_checkpoint(tmp_path, model))


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine without CUDA")
def test_an_explicit_cuda_never_falls_back(tiny_folder):
    with pytest.raises(ConfigError, match="needs a GPU, but torch"):
        open_engine(tiny_folder, device="cuda")
