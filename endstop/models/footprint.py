"""Works out the least memory that a model's weights take on a CPU, without downloading them."""

import math
from typing import NamedTuple

from endstop.config.model import ModelConfig
from endstop.models.checkpoint import Checkpoint, local_path, read_json
from endstop.models.families import FAMILIES

BYTES_PER_WEIGHT = {"float32": 4, "float16": 2, "bfloat16": 2, "int8": 8.5 / 8, "int4": 4.5 / 8}

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


class Footprint(NamedTuple):
    num_bytes: int  # 0 if it cannot be told
    by_dtype: dict[str, int]  # under each `dtype` that the model could be given instead


def estimate_footprint(config: ModelConfig) -> Footprint:
    checkpoint = Checkpoint.of(config)
    if checkpoint.is_gguf:
        if checkpoint.is_local:
            return Footprint(local_path(checkpoint.absolute_id()).stat().st_size, {})
        repo, _, name = config.id.partition(":")
        return Footprint(_size_on_hub(repo, name, config.revision), {})
    settings, stored_bytes = read_json(checkpoint.metadata_folder() / "config.json", {}), _stored_bytes(checkpoint)
    stored_dtype = str(settings.get("dtype") or settings.get("torch_dtype"))
    if settings.get("quantization_config") or stored_dtype not in BYTES_PER_WEIGHT:
        return Footprint(stored_bytes, {})
    num_weights = stored_bytes / BYTES_PER_WEIGHT[stored_dtype]
    family = (settings.get("text_config") or settings).get("model_type")
    is_fused = family in FAMILIES and config.engine_args.fused and config.task in ("auto", "generate")
    sizes = {dtype: math.ceil(num_weights * size) for dtype, size in BYTES_PER_WEIGHT.items()}
    default = stored_dtype if is_fused or config.engine == "vllm" else "float32"
    choices = ("bfloat16", "int8", "int4") if is_fused else ("bfloat16",)
    return Footprint(
        sizes[default if config.dtype == "auto" else config.dtype], {each: sizes[each] for each in choices}
    )


def _stored_bytes(checkpoint: Checkpoint) -> int:
    folder = checkpoint.metadata_folder()
    for name in _WEIGHT_FILES:
        if (folder / name).exists():
            return (folder / name).stat().st_size
        if total := (read_json(folder / f"{name}.index.json", {}).get("metadata") or {}).get("total_size"):
            return int(total)
    return 0 if checkpoint.is_local else _size_on_hub(checkpoint.id, _WEIGHT_FILES[0], checkpoint.commit())


def _size_on_hub(repo: str, name: str, revision: str | None) -> int:
    from huggingface_hub import get_hf_file_metadata, hf_hub_url, try_to_load_from_cache

    try:
        if isinstance(path := try_to_load_from_cache(repo, name, revision=revision), str):
            return local_path(path).stat().st_size
        return get_hf_file_metadata(hf_hub_url(repo, name, revision=revision)).size or 0
    except Exception:  # the download will meet the same fault, and name it
        return 0
