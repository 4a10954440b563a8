"""Names all that a model's KV pages depend on, so that no replica reads pages that it would have computed otherwise."""

import hashlib

import xxhash

from endstop.config.fields import digest
from endstop.config.model import ModelConfig
from endstop.models.checkpoint import Checkpoint
from endstop.models.recipes import ModelInfo
from endstop.registry.recipe import code_fingerprint

_KEYS = {"dtype", "kv_dtype", "page_size", "max_model_len", "processor_args", "tensor_parallel_size"}
# Any other of vLLM's arguments might change a page.
_SCHEDULING_ARGS = {"max_num_seqs", "max_num_batched_tokens", "max_loras", "gpu_memory_utilization"}
_WEIGHT_SUFFIXES = (".safetensors", ".bin", ".gguf")


def page_namespace(config: ModelConfig, model: ModelInfo) -> str:
    """It reads the whole of a local checkpoint, so that copies on other nodes and at other paths get the same name."""
    engine_args = {key: value for key, value in config.vllm_args.items() if key not in _SCHEDULING_ARGS}
    checkpoints = [_contents(each) for each in (model.checkpoint, model.draft) if each]
    return digest(code_fingerprint(), checkpoints, config.model_dump(include=_KEYS), engine_args)


def _contents(checkpoint: Checkpoint) -> object:
    if commit := checkpoint.commit():
        return checkpoint.id, commit, checkpoint.trusts_code
    weights = {}
    for path in checkpoint.weights_folder().iterdir():
        if path.suffix in _WEIGHT_SUFFIXES:
            with path.open("rb") as file:
                weights[path.name] = hashlib.file_digest(file, xxhash.xxh3_128).hexdigest()
    return weights, checkpoint.metadata_digests(), checkpoint.trusts_code
