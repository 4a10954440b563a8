"""Writes a tiny transformers model as a GGUF file, in the way of llama.cpp's converter."""

import json

import gguf
import numpy as np
from gguf import GGMLQuantizationType, TokenType

from tests.tiny import sentencepiece_tokenizer

_ARCHITECTURES = {"mistral": "llama", "gemma3_text": "gemma3"}  # any other has its model type's name
_INTERLEAVED = {"llama", "granite", "smollm3"}
_NUMBERS = {
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "block_count": "num_hidden_layers",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.sliding_window": "sliding_window",
}
_FLOATS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "final_logit_softcapping": "final_logit_softcapping",
}


def save_gguf(path, model, tokenizer=None, type=GGMLQuantizationType.F32, metadata=None, tensors=None):
    """Matrices get `type`, which `gguf.quantize` must know, unless their rows are not whole blocks: those stay F32.

    `metadata` and `tensors` replace what would be written, by GGUF name, and None leaves an entry out. A tensor is a
    float array, or a pair of raw blocks and their type. A Gemma 3's query_pre_attn_scalar must be its head_dim.
    """
    config = model.config
    architecture = _ARCHITECTURES.get(config.model_type, config.model_type)
    values = {f"{architecture}.{key}": value for key, value in _hyperparameters(model).items()}
    values |= vocabulary_metadata(tokenizer or sentencepiece_tokenizer(), config.vocab_size)
    arrays = _weights(model, architecture) | _rope_tensors(model) | (tensors or {})
    return write_gguf(path, {"general.architecture": architecture} | values | (metadata or {}), arrays, type)


def write_gguf(path, metadata, tensors=None, type=GGMLQuantizationType.F32):
    writer = gguf.GGUFWriter(path, metadata["general.architecture"])
    for key, value in metadata.items():
        if value is not None and key != "general.architecture":
            is_count = isinstance(value, int) and not isinstance(value, bool) and value >= 0
            writer.add_key_value(
                key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value)
            )
    for name, array in (tensors or {}).items():
        if isinstance(array, tuple):
            writer.add_tensor(name, array[0], raw_dtype=array[1])
        elif array is not None and array.ndim == 2 and array.shape[1] % gguf.GGML_QUANT_SIZES[type][0] == 0:
            writer.add_tensor(name, gguf.quantize(array, type), raw_dtype=type)
        elif array is not None:
            writer.add_tensor(name, array.astype(np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def vocabulary_metadata(tokenizer, size):
    """A tokenizer with byte fallback is written as SentencePiece, and any other as GPT-2's byte-level BPE."""
    model = json.loads(tokenizer.backend_tokenizer.to_str())["model"]
    tokens, types = [f"[PAD{index}]" for index in range(size)], [TokenType.UNUSED] * size
    for token, index in tokenizer.get_vocab().items():
        tokens[index], types[index] = token, TokenType.BYTE if token.startswith("<0x") else TokenType.NORMAL
    for index, token in tokenizer.added_tokens_decoder.items():
        types[index] = TokenType.CONTROL if token.special else TokenType.USER_DEFINED
    if tokenizer.unk_token_id is not None:
        types[tokenizer.unk_token_id] = TokenType.UNKNOWN
    values = {
        "tokens": tokens,
        "token_type": [int(each) for each in types],
        "bos_token_id": tokenizer.bos_token_id,
        "eos_token_id": tokenizer.eos_token_id,
        "unknown_token_id": tokenizer.unk_token_id,
        "add_bos_token": tokenizer.encode("") == [tokenizer.bos_token_id],
    }
    if model["byte_fallback"]:
        ranks = {"".join(merge): rank for rank, merge in enumerate(model["merges"])}
        values |= {"model": "llama", "scores": [-float(ranks.get(token, len(ranks))) for token in tokens]}
    else:
        values |= {"model": "gpt2", "pre": "gpt-2", "merges": [" ".join(merge) for merge in model["merges"]]}
    metadata = {f"tokenizer.ggml.{key}": value for key, value in values.items()}
    return metadata | {"tokenizer.chat_template": tokenizer.chat_template}


def _head_dim(config):
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


def _hyperparameters(model):
    config = model.config
    values = {key: getattr(config, name, None) for key, name in _NUMBERS.items()}
    values |= {key: float(value) for key, name in _FLOATS.items() if (value := getattr(config, name, None))}
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    values["rope.freq_base"] = float(rope["rope_theta"])
    values["rope.dimension_count"] = int(_head_dim(config) * rope.get("partial_rotary_factor", 1))
    values["rope.scaling.original_context_length"] = rope.get("original_max_position_embeddings")
    if rope["rope_type"] in ("linear", "yarn"):
        values |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": float(rope["factor"])}
    if rope["rope_type"] == "longrope":
        values["rope.scaling.attn_factor"] = float(model.model.rotary_emb.attention_scaling)
    if config.model_type == "gemma3_text":
        values["rope.freq_base_swa"] = float(config.rope_parameters["sliding_attention"]["rope_theta"])
        values["attention.sliding_window_pattern"] = [each == "sliding_attention" for each in config.layer_types]
    if config.model_type == "smollm3":
        values["attention.rope_pattern"] = [bool(each) for each in config.no_rope_layers]
    return values


def _weights(model, architecture):
    config = model.config
    known = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known[architecture], config.num_hidden_layers)
    arrays = {}
    for name, parameter in model.named_parameters():  # a tied head is not among them
        array = parameter.detach().float().numpy()
        if architecture in _INTERLEAVED and (".q_proj." in name or ".k_proj." in name):
            array = array.reshape(-1, 2, _head_dim(config) // 2, *array.shape[1:]).swapaxes(1, 2).reshape(array.shape)
        if architecture == "gemma3" and name.endswith("norm.weight"):
            array = array + 1
        arrays[names.get_name(name, try_suffixes=(".weight", ".bias"))] = array
    return arrays


def _rope_tensors(model):
    rope = model.config.rope_parameters
    if rope.get("rope_type") == "longrope":
        return {f"rope_factors_{span}.weight": np.array(rope[f"{span}_factor"]) for span in ("long", "short")}
    if rope.get("rope_type") == "llama3":
        head_dim = _head_dim(model.config)
        unscaled = rope["rope_theta"] ** -(np.arange(0, head_dim, 2) / head_dim)
        return {"rope_freqs.weight": unscaled / model.model.rotary_emb.inv_freq.float().numpy()}
    return {}
