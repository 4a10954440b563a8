"""Reads LoRA adapters that PEFT saved, and refuses those that would be served wrongly."""

import hashlib
import math
import re
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open

from endstop.config.model import AdapterConfig
from endstop.models.architecture import load_config
from endstop.models.checkpoint import hub_error, local_path, names_folder, read_json
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import Adapter
from endstop.protocol.validation import quote

CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"

LinearLayers = Mapping[str, tuple[int, int]]  # each one's outputs and inputs, by its name in transformers

_TENSOR_NAME = re.compile(r"base_model\.model\.(?P<layer>.+)\.lora_(?P<factor>[AB])\.weight")
_HUB_ID = re.compile(r"[\w-][\w.-]*/(?P<repository>[\w.-]+)")
_REPACKAGING = re.compile(r"^meta-|(-unsloth)?-bnb-[48]bit$")  # marks of a copy of the same model
# The settings of PEFT's LoRA that we lack. Any value that is not empty asks for one.
_LACKED_SETTINGS = {
    *("use_dora", "use_qalora", "use_bdlora", "lora_bias", "alora_invocation_tokens", "rank_pattern", "alpha_pattern"),
    *("modules_to_save", "trainable_token_indices", "layer_replication", "target_parameters"),
}
# PEFT adds each new variant as a setting `NAME_config`. These are the ones that matter only in training.
_TRAINING_VARIANTS = {"runtime", "megatron", "velora", "eva", "loftq", "corda", "astra", "lora_ga"}
_PLAIN_STARTS = (None, True, False, "gaussian", "eva", "orthogonal")  # as `init_lora_weights`


def adapter_folder(adapter_id: str, revision: str | None) -> Path:
    """Returns the folder with an adapter's two files, which it downloads if need be."""
    folder = local_path(adapter_id) if names_folder(adapter_id) else _download(adapter_id, revision)
    if not folder.is_dir():
        raise ConfigError(f"Cannot find the adapter {adapter_id}: there is no such folder.")
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / name).is_file():
            raise ConfigError(
                f"The adapter {adapter_id} has no {name}. Endstop serves what PEFT's save_pretrained writes by default."
            )
    return folder


def copy_adapter(adapter: Adapter, target: Path) -> None:
    """Copies an adapter's files to a folder. Raises `ConfigError` unless they are still those that were checked."""
    for name in (CONFIG_FILE, WEIGHTS_FILE):
        shutil.copyfile(adapter_folder(adapter.id, adapter.commit) / name, target / name)
    _check_unchanged(adapter, target)


def read_adapter(config: AdapterConfig, base_id: str, layers: LinearLayers) -> Adapter:
    """Describes an adapter. Raises `ConfigError` if it is for another base, or has a feature that we lack."""
    folder = adapter_folder(config.id, config.revision)
    settings = read_json(folder / CONFIG_FILE, {})
    try:
        _check_settings(settings)
        if config.check_base:
            _check_base(settings.get("base_model_name_or_path"), base_id)
        _check_tensors(folder / WEIGHTS_FILE, settings["r"], layers)
    except ConfigError as error:
        raise ConfigError(f"The adapter {config.name} cannot be served on {base_id}: {error}") from None
    rank = settings["r"]
    scale = settings["lora_alpha"] / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    return Adapter(
        config.name, config.id, None if names_folder(config.id) else folder.name, _digest(folder), rank, scale
    )


def stated_rank(config: AdapterConfig) -> int:
    """Returns the rank in an adapter's settings, or 0 if they have none. Only `read_adapter` checks them."""
    rank = read_json(adapter_folder(config.id, config.revision) / CONFIG_FILE, {}).get("r")
    return rank if isinstance(rank, int) else 0


def read_factors(adapter: Adapter) -> dict[str, tuple[Any, Any]]:
    """Returns the float32 tensors A and B by layer, such that the adapter adds B @ A to the layer's weight."""
    from safetensors.torch import load_file

    _check_unchanged(adapter, folder := adapter_folder(adapter.id, adapter.commit))
    tensors, factors = load_file(folder / WEIGHTS_FILE), {}
    for name, down in tensors.items():
        if (parts := _TENSOR_NAME.fullmatch(name)) and parts["factor"] == "A":
            up = tensors[name.removesuffix("A.weight") + "B.weight"]
            factors[parts["layer"]] = down.float(), up.float() * adapter.scale
    return factors


def read_linear_layers(folder: Path, trusts_code: bool) -> dict[str, tuple[int, int]]:
    """Returns the `LinearLayers` of a decoder that an adapter may change. It reads no weights."""
    import torch
    import transformers

    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            load_config(folder, trusts_code), trust_remote_code=trusts_code
        )
    layers = {}
    for name, module in model.named_modules():
        # An expert sees only some of a batch's rows, so they could not be told apart by adapter.
        if module is model.get_output_embeddings() or ".experts." in name:
            continue
        if isinstance(module, torch.nn.Linear):
            layers[name] = module.out_features, module.in_features
        elif isinstance(module, transformers.pytorch_utils.Conv1D):
            layers[name] = module.nf, module.nx
    return layers


def _download(adapter_id: str, revision: str | None) -> Path:
    from huggingface_hub import snapshot_download, try_to_load_from_cache

    paths = [try_to_load_from_cache(adapter_id, name, revision=revision) for name in (CONFIG_FILE, WEIGHTS_FILE)]
    if all(isinstance(path, str) for path in paths):
        return Path(str(paths[0])).parent
    try:
        return Path(snapshot_download(adapter_id, revision=revision, allow_patterns=[CONFIG_FILE, WEIGHTS_FILE]))
    except Exception as error:
        raise hub_error("adapter", adapter_id, "folder", error) from error


def _check_unchanged(adapter: Adapter, folder: Path) -> None:
    if _digest(folder) != adapter.digest:
        raise ConfigError(f"The files of the adapter {adapter.name} have changed since the server read them.")


def _digest(folder: Path) -> str:
    digest = hashlib.sha256((folder / CONFIG_FILE).read_bytes())
    with (folder / WEIGHTS_FILE).open("rb") as file:
        return hashlib.file_digest(file, lambda: digest).hexdigest()


def _check_settings(settings: dict[str, Any]) -> None:
    if (kind := settings.get("peft_type")) != "LORA":
        raise ConfigError(f"its peft_type is {quote(kind)}, and only LORA is served.")
    lacked = [name for name, value in settings.items() if value and (name in _LACKED_SETTINGS or _is_variant(name))]
    if settings.get("bias", "none") != "none":
        lacked.append("bias")
    if lacked:
        raise ConfigError(
            f"its {lacked[0]} is {quote(settings[lacked[0]])}, which Endstop lacks. "
            "Merge it into its base with PEFT, and serve the result as a model."
        )
    if (start := settings.get("init_lora_weights")) not in _PLAIN_STARTS:
        raise ConfigError(
            f"its init_lora_weights is {quote(start)}, which may have changed the base's own weights. "
            "Have PEFT convert it to a plain LoRA, or merge it."
        )
    if type(settings.get("r")) is not int or settings["r"] < 1 or type(settings.get("lora_alpha")) not in (int, float):
        raise ConfigError(f"its {CONFIG_FILE} lacks a positive r, or a lora_alpha.")


def _is_variant(setting: str) -> bool:
    return setting.endswith("_config") and setting.removesuffix("_config") not in _TRAINING_VARIANTS


def _check_base(trained_on: object, base_id: str) -> None:
    """Only names on the hub are compared, and without their owners, who may be mirrors. A path says nothing."""
    theirs, ours = (_HUB_ID.fullmatch(str(name)) for name in (trained_on, base_id))
    if not (theirs and ours) or names_folder(base_id):
        return
    if len({_REPACKAGING.sub("", name["repository"].lower()) for name in (theirs, ours)}) > 1:
        raise ConfigError(f"it was trained on {trained_on}. If that is the same model, set its check_base to false.")


def _check_tensors(path: Path, rank: int, layers: LinearLayers) -> None:
    try:
        with safe_open(path, "np") as file:
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except (OSError, SafetensorError) as error:
        raise ConfigError(f"{WEIGHTS_FILE} cannot be read: {error}.") from None
    if not shapes:
        raise ConfigError(f"{WEIGHTS_FILE} has no tensors.")
    for name in shapes:
        if not (parts := _TENSOR_NAME.fullmatch(name)) or parts["layer"] not in layers:
            raise ConfigError(
                f"it has {name}, which is no LoRA factor of a linear layer of this model. It is for another base, "
                "or changes the embeddings, the LM head or experts, which Endstop lacks."
            )
        num_outputs, num_inputs = layers[parts["layer"]]
        for factor, wanted in (("A", (rank, num_inputs)), ("B", (num_outputs, rank))):
            if (found := shapes.get(f"base_model.model.{parts['layer']}.lora_{factor}.weight")) is None:
                raise ConfigError(f"it lacks lora_{factor} of {parts['layer']}.")
            if found != wanted:
                raise ConfigError(
                    f"lora_{factor} of {parts['layer']} has the shape {found}, but this model and its r need {wanted}. "
                    "It is for another base."
                )
