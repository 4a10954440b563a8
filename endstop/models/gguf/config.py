"""Derives a transformers config.json from a GGUF file. Sizes come from the tensors, and are checked against them."""

from collections.abc import Callable
from typing import Any

from endstop.models.gguf.header import Header
from endstop.models.gguf.tensors import GGUFTensors

Config = dict[str, Any]

_FIRST_LAYER = "model.layers.0"
_DEFAULT_ROPE_BASE = 10000.0
_GEMMA3_27B_LAYERS = 62
_GEMMA3_WINDOW_PERIOD = 6  # every sixth layer attends to the whole context
_SMOLLM3_ROPE_PERIOD = 4  # every fourth layer has no RoPE


def derive_config(tensors: GGUFTensors) -> Config:
    """Returns the config of the transformers model that, given the file's tensors, computes what llama.cpp does."""
    header, family = tensors.header, tensors.family
    is_causal, pooling = header.get("{arch}.attention.causal", bool), header.get("{arch}.pooling_type", int)
    if is_causal is False or pooling:
        raise header.error("it is an embedding or reranking model, and only generative ones are read from GGUF")
    vocab_size, hidden_size = _matrix_shape(tensors, "model.embed_tokens.weight")
    num_heads = header.count("{arch}.attention.head_count")
    has_kv_count = header.get("{arch}.attention.head_count_kv", int) is not None
    config: Config = {
        "model_type": family.model_type,
        "architectures": [family.class_name],
        "transformers_version": "5.0.0",  # with none, transformers takes a Mistral's tokenizer for a faulty old one
        "vocab_size": vocab_size,
        "hidden_size": hidden_size,
        "intermediate_size": _matrix_shape(tensors, f"{_FIRST_LAYER}.mlp.down_proj.weight")[1],
        "num_hidden_layers": header.count("{arch}.block_count"),
        "num_attention_heads": num_heads,
        "num_key_value_heads": header.count("{arch}.attention.head_count_kv") if has_kv_count else num_heads,
        "head_dim": _matrix_shape(tensors, f"{_FIRST_LAYER}.self_attn.o_proj.weight")[1] // num_heads,
        "max_position_embeddings": header.count("{arch}.context_length"),
        "rms_norm_eps": header.require("{arch}.attention.layer_norm_rms_epsilon", float),
        "tie_word_embeddings": "lm_head.weight" not in tensors,
    }
    config["rope_parameters"] = _rope(tensors, config)
    config |= _FAMILY_SETTINGS[family.model_type](tensors, config)
    _check_tensors(tensors, config)
    return config


def _matrix_shape(tensors: GGUFTensors, name: str) -> tuple[int, ...]:
    if name not in tensors or len(tensors.shape(name)) != 2:
        raise tensors.header.error(f"it lacks the matrix {name}")
    return tensors.shape(name)


def _rope(tensors: GGUFTensors, config: Config) -> Config:
    header = tensors.header
    rope: Config = {"rope_theta": header.get("{arch}.rope.freq_base", float) or _DEFAULT_ROPE_BASE}
    rotated, head_dim = _num_rotated(header, config), config["head_dim"]
    if rotated != head_dim:
        if config["model_type"] != "phi3" or rotated > head_dim:
            raise header.error(f"its RoPE rotates {rotated} of a head's {head_dim} dimensions, and not all")
        rope["partial_rotary_factor"] = rotated / head_dim
    return rope | _rope_scaling(tensors, config["max_position_embeddings"])


def _num_rotated(header: Header, config: Config) -> int:
    return header.get("{arch}.rope.dimension_count", int) or int(config["head_dim"])


def _rope_scaling(tensors: GGUFTensors, context_length: int) -> Config:
    header = tensors.header
    kind = header.get("{arch}.rope.scaling.type", str) or "linear"
    factor = header.get("{arch}.rope.scaling.factor", float) or header.get("{arch}.rope.scale_linear", float) or 1.0
    original_length = header.get("{arch}.rope.scaling.original_context_length", int) or context_length
    scaling: Config
    if kind == "longrope" or "rope_factors_long" in tensors:
        scaling = {
            "rope_type": "longrope",
            "factor": context_length / original_length,
            "original_max_position_embeddings": original_length,
            "attention_factor": header.get("{arch}.rope.scaling.attn_factor", float),
        }
        for span in ("long", "short"):
            name = f"rope_factors_{span}"
            if name not in tensors or len(tensors.shape(name)) != 1:
                raise header.error(f"it uses LongRoPE, but lacks the vector {name}")
            scaling[f"{span}_factor"] = tensors.read_vector(name).tolist()
    elif kind not in ("none", "linear", "yarn"):
        raise header.error(f"its RoPE scaling is {kind}, not one of linear, yarn, longrope")
    elif kind == "none" or factor == 1:
        scaling = {"rope_type": "default"}
    elif kind == "linear":
        scaling = {"rope_type": "linear", "factor": factor}
    else:
        scaling = {
            "rope_type": "yarn",
            "factor": factor,
            "original_max_position_embeddings": original_length,
            "attention_factor": header.get("{arch}.rope.scaling.yarn_attn_factor", float),
            "beta_fast": header.get("{arch}.rope.scaling.yarn_beta_fast", float),
            "beta_slow": header.get("{arch}.rope.scaling.yarn_beta_slow", float),
            "truncate": header.get("{arch}.rope.scaling.yarn_truncate", bool),
        }
    return {name: value for name, value in scaling.items() if value is not None}


def _window(header: Header) -> int | None:
    return header.get("{arch}.attention.sliding_window", int) or None


def _biases(tensors: GGUFTensors) -> Config:
    return {
        "attention_bias": f"{_FIRST_LAYER}.self_attn.q_proj.bias" in tensors,
        "mlp_bias": f"{_FIRST_LAYER}.mlp.down_proj.bias" in tensors,
    }


def _llama(tensors: GGUFTensors, config: Config) -> Config:
    if window := _window(tensors.header):
        return {"model_type": "mistral", "architectures": ["MistralForCausalLM"], "sliding_window": window}
    return _biases(tensors)


def _qwen2(tensors: GGUFTensors, config: Config) -> Config:
    return {"use_sliding_window": False}


def _qwen3(tensors: GGUFTensors, config: Config) -> Config:
    return {"use_sliding_window": False, "attention_bias": _biases(tensors)["attention_bias"]}


def _granite(tensors: GGUFTensors, config: Config) -> Config:
    header = tensors.header
    if header.get("{arch}.rope.scaling.finetuned", bool) is False:  # for Granite, the key turns RoPE on and off
        raise header.error("it is a Granite without RoPE, which is not read from GGUF")
    return _biases(tensors) | {
        "attention_multiplier": header.get("{arch}.attention.scale", float) or config["head_dim"] ** -0.5,
        "embedding_multiplier": header.get("{arch}.embedding_scale", float) or 1.0,
        "residual_multiplier": header.get("{arch}.residual_scale", float) or 1.0,
        "logits_scaling": header.get("{arch}.logit_scale", float) or 1.0,
    }


def _smollm3(tensors: GGUFTensors, config: Config) -> Config:
    has_rope = tensors.header.get("{arch}.attention.rope_pattern", list)
    has_rope = has_rope or _all_but_every(_SMOLLM3_ROPE_PERIOD, config["num_hidden_layers"])
    return _biases(tensors) | {"no_rope_layers": [int(each) for each in has_rope]}  # despite the name, 1 is RoPE


def _gemma3(tensors: GGUFTensors, config: Config) -> Config:
    header, num_layers = tensors.header, config["num_hidden_layers"]
    window, pattern_key = _window(header), "{arch}.attention.sliding_window_pattern"
    if window is None:
        is_sliding = [False] * num_layers
    elif header.is_array(pattern_key):
        is_sliding = header.require(pattern_key, list)
    else:
        is_sliding = _all_but_every(header.get(pattern_key, int) or _GEMMA3_WINDOW_PERIOD, num_layers)
    local_base = header.get("{arch}.rope.freq_base_swa", float) or _DEFAULT_ROPE_BASE
    # The file does not hold the queries' scale. Only the 27B model has another than its head's size.
    query_scalar = config["head_dim"]
    if num_layers == _GEMMA3_27B_LAYERS:
        query_scalar = config["hidden_size"] // config["num_attention_heads"]
    return {
        "sliding_window": window or config["max_position_embeddings"],
        "layer_types": ["sliding_attention" if each else "full_attention" for each in is_sliding],
        "rope_parameters": {
            "full_attention": config["rope_parameters"],
            "sliding_attention": {"rope_type": "default", "rope_theta": local_base},
        },
        "query_pre_attn_scalar": query_scalar,
        "final_logit_softcapping": header.get("{arch}.final_logit_softcapping", float) or None,
    }


def _phi3(tensors: GGUFTensors, config: Config) -> Config:
    length = config["rope_parameters"].get("original_max_position_embeddings", config["max_position_embeddings"])
    return {"sliding_window": _window(tensors.header), "original_max_position_embeddings": length}


def _all_but_every(period: int, num_layers: int) -> list[bool]:
    return [(layer + 1) % period != 0 for layer in range(num_layers)]


_FAMILY_SETTINGS: dict[str, Callable[[GGUFTensors, Config], Config]] = {
    "gemma3_text": _gemma3,
    "granite": _granite,
    "llama": _llama,
    "phi3": _phi3,
    "qwen2": _qwen2,
    "qwen3": _qwen3,
    "smollm3": _smollm3,
}


def _check_tensors(tensors: GGUFTensors, config: Config) -> None:
    """Raises `ConfigError` unless the file has each of the model's tensors, in its shape, and no other."""
    header, names = tensors.header, set(tensors.names())
    expected = _expected_shapes(tensors, config)
    for name, shape in expected.items():
        if name not in names:
            raise header.error(f"it lacks the tensor {name}")
        if tensors.shape(name) != shape:
            raise header.error(f"its {name} has the shape {tensors.shape(name)}, but its metadata implies {shape}")
    if unused := names - expected.keys():
        raise header.error(f"it has a tensor {min(unused)}, for which {config['architectures'][0]} has no place")


def _expected_shapes(tensors: GGUFTensors, config: Config) -> dict[str, tuple[int, ...]]:
    hidden, inner, head_dim = config["hidden_size"], config["intermediate_size"], config["head_dim"]
    queries, keys = config["num_attention_heads"] * head_dim, config["num_key_value_heads"] * head_dim
    module_shapes = {
        "self_attn.q_proj": (queries, hidden),
        "self_attn.k_proj": (keys, hidden),
        "self_attn.v_proj": (keys, hidden),
        "self_attn.qkv_proj": (queries + 2 * keys, hidden),
        "self_attn.o_proj": (hidden, queries),
        "self_attn.q_norm": (head_dim,),
        "self_attn.k_norm": (head_dim,),
        "mlp.gate_proj": (inner, hidden),
        "mlp.up_proj": (inner, hidden),
        "mlp.gate_up_proj": (2 * inner, hidden),
        "mlp.down_proj": (hidden, inner),
    }
    shapes = {"model.embed_tokens.weight": (config["vocab_size"], hidden), "model.norm.weight": (hidden,)}
    if not config["tie_word_embeddings"]:
        shapes["lm_head.weight"] = (config["vocab_size"], hidden)
    for name in ("rope_freqs", "rope_factors_long", "rope_factors_short"):
        if name in tensors:
            shapes[name] = (_num_rotated(tensors.header, config) // 2,)
    for module in tensors.family.modules.values():
        shape = module_shapes.get(module, (hidden,))
        for layer in range(min(config["num_hidden_layers"], len(tensors.header.tensors))):  # the count may be damaged
            shapes[f"model.layers.{layer}.{module}.weight"] = shape
            if _has_bias(config, module):
                shapes[f"model.layers.{layer}.{module}.bias"] = shape[:1]
    return shapes


def _has_bias(config: Config, module: str) -> bool:
    if not module.endswith("_proj"):
        return False
    if module.startswith("mlp."):
        return bool(config.get("mlp_bias"))
    if config["model_type"] == "qwen2":
        return module != "self_attn.o_proj"
    return bool(config.get("attention_bias"))
