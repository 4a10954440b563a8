"""Reads a checkpoint's config to find its task, its transformers class and its context length."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import import_module
from pathlib import Path
from typing import Any, Self

from endstop.models import context, families
from endstop.models.checkpoint import read_json
from endstop.models.pooling import Classifier, Embedder, read_classifier, read_embedder
from endstop.protocol.errors import ConfigError

_ROPE_BASE = {"rope_theta", "partial_rotary_factor"}
_CLASSIFIER = "ForSequenceClassification"
_AUTO_CLASSES = {"": "AutoModel", "FOR_CAUSAL_LM_": "AutoModelForCausalLM"}
# The defaults that generation_config.json may set, each with its range check and that range in words.
SAMPLING_FIELDS: dict[str, tuple[Callable[[float], bool], str]] = {
    "temperature": (lambda value: value >= 0, "a number from 0 up"),
    "top_p": (lambda value: 0 <= value <= 1, "a number from 0 to 1"),
    "top_k": (lambda value: isinstance(value, int) and value >= -1, "an integer from -1 up"),
    "min_p": (lambda value: 0 <= value <= 1, "a number from 0 to 1"),
    "repetition_penalty": (lambda value: value > 0, "a number above 0"),
}


@dataclass(frozen=True, slots=True)
class Architecture:
    """What a checkpoint is and how to run it, as plain data that can be sent between processes."""

    class_name: str  # in transformers; an Auto class, if the checkpoint's own code is trusted and has the real one
    context_length: int
    is_llama_family: bool  # one of `FAMILIES`, with no feature that the fused CPU kernels lack
    sampling_defaults: dict[str, Any]
    takes_images: bool = False
    task: str = "generate"
    embedder: Embedder | None = None
    classifier: Classifier | None = None
    commit: str | None = None  # the checkpoint's commit on the hub; None for a local folder
    draft_commit: str | None = None  # the same for the speculative draft model
    long_context_length: int | None = None  # with LongRoPE, the most that `max_model_len` may ask for
    context_overrides: dict[str, Any] = field(default_factory=dict)  # see the function of that name

    @classmethod
    def load(cls, fields: dict[str, Any]) -> Self:
        """Rebuilds an `Architecture` from the output of `asdict`, in which every sequence must be a tuple."""
        embedder, classifier = fields["embedder"], fields["classifier"]
        return replace(
            cls(**fields),
            embedder=embedder and Embedder.load(embedder),
            classifier=classifier and Classifier(**classifier),
        )

    def limit_context(self, max_model_len: int | None) -> int:
        """Returns `max_model_len`, or the model's context if it is None. Raises `ConfigError` if it is too long."""
        longest = self.long_context_length or self.context_length
        if max_model_len is not None and max_model_len > longest:
            raise ConfigError(f"max_model_len is {max_model_len}, but the model's context is {longest}.")
        return max_model_len or self.context_length


def resolve_architecture(
    folder: Path,
    task: str = "auto",
    pooling: str | None = None,
    overrides: dict[str, Any] | None = None,
    trusts_code: bool = False,
) -> Architecture:
    """Returns the `Architecture` of the checkpoint in `folder`. Raises `ConfigError` if it cannot do the task.

    A generative checkpoint can serve `embed`: it gets its class without the LM head, and a pooling mode.
    """
    config = load_config(folder, trusts_code)
    _override(config, overrides or {})
    return replace(
        _architecture_for(folder, config, task, pooling),
        long_context_length=context.long_context_length(config.get_text_config()),
        context_overrides=context.context_overrides(config),
    )


def _architecture_for(folder: Path, config: Any, task: str, pooling: str | None) -> Architecture:
    text_config = config.get_text_config()
    generator = _generator_class(config)
    task = _infer_task(folder, config, generator) if task == "auto" else task
    if pooling and task != "embed":
        raise ConfigError(f"pooling is {pooling}, but that is for embeddings, and the model's task is {task}.")
    takes_images = hasattr(config, "vision_config") and task in ("generate", "embed") and has_processor(folder)
    if task == "generate":
        if generator is None:
            raise ConfigError(f"The checkpoint is a {_saved_class(config)}, not a decoder that generates text.")
        is_llama_family = not generator.startswith("AutoModel") and families.is_llama_family(text_config)
        sampling_defaults = _sampling_defaults(generation_settings(folder))
        context_length = context.context_length(text_config)
        return Architecture(generator, context_length, is_llama_family, sampling_defaults, takes_images)

    context_length = context.context_length(text_config) if generator else _encoder_length(folder, text_config)
    context_length = read_json(folder / "sentence_bert_config.json", {}).get("max_seq_length") or context_length
    if task == "embed":
        embedder = read_embedder(folder, text_config.hidden_size, pooling, "last" if generator else "mean")
        return Architecture(_headless_class(config), context_length, False, {}, takes_images, task, embedder=embedder)
    if not _saved_class(config).endswith(_CLASSIFIER):
        raise ConfigError(f"task is {task}, but the checkpoint is a {_saved_class(config)}, with no head for that.")
    if task == "rerank" and config.num_labels != 1:
        raise ConfigError(f"task is rerank, which needs one label, but the checkpoint has {config.num_labels}.")
    classifier = read_classifier(folder, config)
    name = f"AutoModel{_CLASSIFIER}" if f"AutoModel{_CLASSIFIER}" in config.auto_map else _saved_class(config)
    return Architecture(name, context_length, False, {}, False, task, classifier=classifier)


def _override(config: Any, changes: dict[str, Any]) -> None:
    """Applies `changes` to the config in place, as vLLM's `hf_overrides` does. That is how a context is extended."""
    for name, value in changes.items():
        if name in config.sub_configs and isinstance(value, dict):
            _override(getattr(config, name), value)
        elif name in ("rope_scaling", "rope_parameters") and isinstance(value, dict):
            # Model cards give the scaling alone. Without the checkpoint's own base, the positions would all be wrong.
            own = getattr(config, "rope_parameters", None) or {}
            config.rope_parameters = {key: own[key] for key in own.keys() & _ROPE_BASE} | value
        else:
            setattr(config, name, value)


def _saved_class(config: Any) -> str:
    return str((config.architectures or [config.model_type])[0])


def _auto_class(kind: str, config: Any) -> str | None:
    """Returns the name of the class that transformers' `MODEL_{kind}MAPPING_NAMES` has for the config, or None.

    If the checkpoint brings trusted code for that kind, it returns the Auto class that loads the code.
    """
    if _AUTO_CLASSES.get(kind) in config.auto_map:
        return _AUTO_CLASSES[kind]
    modeling_auto = import_module("transformers.models.auto.modeling_auto")  # its package would ask for torch
    name: str | tuple[str, ...] | None = getattr(modeling_auto, f"MODEL_{kind}MAPPING_NAMES").get(config.model_type)
    return name[0] if isinstance(name, tuple) else name


def _generator_class(config: Any) -> str | None:
    """Returns the name of the class that generates text, or None if the checkpoint was not saved as a decoder."""
    name = _auto_class("FOR_IMAGE_TEXT_TO_TEXT_", config) if hasattr(config, "vision_config") else None
    name = _auto_class("FOR_CAUSAL_LM_", config) or name
    saved_as = config.architectures or [name]
    own_name = config.auto_map.get(name, "").rpartition(".")[2]
    is_generative = any(
        each in (name, own_name) or each.endswith("ForConditionalGeneration") for each in saved_as if each
    )
    return name if is_generative and not config.is_encoder_decoder else None


def _infer_task(folder: Path, config: Any, generator: str | None) -> str:
    saved_as = _saved_class(config)
    if saved_as.endswith(_CLASSIFIER):
        return "rerank" if config.num_labels == 1 else "classify"
    if (folder / "modules.json").exists():
        return "embed"
    if generator:
        return "generate"
    if saved_as.endswith(("Model", "ForMaskedLM", "ForPreTraining")) and hasattr(config, "vocab_size"):
        return "embed"
    raise ConfigError(f"The checkpoint is a {saved_as}, not a decoder, a text encoder or a sequence classifier.")


def _headless_class(config: Any) -> str:
    if _saved_class(config).endswith("EncoderModel"):
        return _saved_class(config)
    if config.is_encoder_decoder or (name := _auto_class("", config)) is None:
        raise ConfigError(f"The checkpoint is a {_saved_class(config)}, which cannot be made to give embeddings.")
    return name


def has_processor(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("preprocessor_config.json", "processor_config.json"))


def _encoder_length(folder: Path, config: Any) -> int:
    """Returns the most tokens that an encoder takes.

    RoBERTa and its kin number their positions from the padding id, and so have fewer than they state.
    """
    is_offset = "roberta" in config.model_type or config.model_type in ("camembert", "mpnet", "longformer")
    length = context.context_length(config) - (config.pad_token_id + 1 if is_offset else 0)
    return int(min(length, read_json(folder / "tokenizer_config.json", {}).get("model_max_length") or length))


def load_config(folder: Path, trusts_code: bool = False) -> Any:
    """Returns the transformers config.

    Its `auto_map`, of the checkpoint's own classes, is empty unless `trusts_code`.
    """
    from transformers import AutoConfig

    try:
        config = AutoConfig.from_pretrained(folder, trust_remote_code=trusts_code)
    except Exception as error:
        raise ConfigError(f"Cannot read {folder / 'config.json'}: {describe_load_error(error)}") from error
    config.auto_map = (trusts_code and getattr(config, "auto_map", None)) or {}
    return config


def describe_load_error(error: Exception) -> str:
    """Returns a transformers loading error as one line, for the end of a `ConfigError`."""
    if "trust_remote_code=True" in str(error):
        return "it needs code that comes with the model. If you trust that code, set the model's trust_remote_code."
    return " ".join(str(error).split())


def generation_settings(folder: Path) -> dict[str, Any]:
    """Returns the values in generation_config.json, if there is one.

    `GenerationConfig` is not used, since it would add defaults that nobody chose, such as a top_k of 50.
    """
    return dict(read_json(folder / "generation_config.json", {}))


def _sampling_defaults(settings: dict[str, Any]) -> dict[str, Any]:
    defaults = {name: settings[name] for name in SAMPLING_FIELDS if settings.get(name) is not None}
    for name, value in defaults.items():
        is_in_range, rule = SAMPLING_FIELDS[name]
        if not (isinstance(value, int | float) and is_in_range(value)):
            raise ConfigError(f"The model's generation_config.json has a {name} of {value!r}, but it must be {rule}.")
    if settings.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
