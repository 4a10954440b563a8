"""Reads from a checkpoint how its hidden states become one vector for each input."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, Self

from endstop.models.checkpoint import read_json
from endstop.protocol.errors import ConfigError

Activation = Literal["identity", "sigmoid", "softmax"]

# sentence-transformers' flags, in the order in which it joins their vectors.
_FLAGS = {
    "cls_token": "cls",
    "max_tokens": "max",
    "mean_tokens": "mean",
    "mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "weightedmean_tokens": "weightedmean",
    "lasttoken": "last",
}


@dataclass(frozen=True, slots=True)
class Dense:
    """A sentence-transformers Dense module: a linear layer and an activation, applied after pooling."""

    folder: str  # of its weights, within the checkpoint's
    activation: str  # a class in torch.nn
    has_residual: bool


@dataclass(frozen=True, slots=True)
class Embedder:
    """How an embedding model turns hidden states into a vector: its pooling modes, and the layers after them."""

    modes: tuple[str, ...]  # pooling modes, whose vectors are concatenated
    layers: tuple[Dense | None, ...]  # applied in turn; None scales to length 1
    dimensions: int
    prefix: str = ""  # the checkpoint's default prompt, which is put before every text
    lowers_case: bool = False
    prompts: dict[str, str] = field(default_factory=dict)  # those that a request may name in its place

    @property
    def is_normalised(self) -> bool:
        return self.layers[-1:] == (None,)

    @classmethod
    def load(cls, fields: dict[str, Any]) -> Self:
        """Rebuilds an `Embedder` from the output of `asdict`."""
        return replace(cls(**fields), layers=tuple(layer and Dense(**layer) for layer in fields["layers"]))


@dataclass(frozen=True, slots=True)
class Classifier:
    """The labels of a classifier or a reranker, and how its logits become scores."""

    labels: tuple[str, ...]
    activation: Activation  # from logits to scores


def read_classifier(folder: Path, config: Any) -> Classifier:
    labels = tuple(str(config.id2label[index]) for index in range(config.num_labels))
    stated = (
        read_json(folder / "config_sentence_transformers.json", {}).get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    problem = getattr(config, "problem_type", None)
    if len(labels) > 1 and problem != "regression":
        return Classifier(labels, "sigmoid" if problem == "multi_label_classification" else "softmax")
    is_raw = stated.endswith("Identity") if stated else problem == "regression"
    return Classifier(labels, "identity" if is_raw else "sigmoid")


def read_embedder(folder: Path, hidden_size: int, mode: str | None, default_mode: str) -> Embedder:
    """Returns the `Embedder` that the checkpoint's modules.json describes.

    `mode` overrules the checkpoint's pooling mode, and `default_mode` applies if neither gives one. With no
    sentence-transformers modules, the vector is pooled and normalised.
    """
    modules = read_json(folder / "modules.json", [])
    if not modules:
        return Embedder((mode or default_mode,), (None,), hidden_size)
    modes: tuple[str, ...] = (mode or default_mode,)
    layers: list[Dense | None] = []
    dimensions, pools_prefix = hidden_size, True
    try:
        for module in modules:
            kind, path = module["type"].rpartition(".")[2], module["path"]
            if not module["type"].startswith("sentence_transformers.") or not _is_inside(path):
                kind = module["type"]
            if kind == "Pooling":
                settings = _settings(folder, path)
                modes = (mode,) if mode else _modes(settings)
                dimensions, pools_prefix = hidden_size * len(modes), settings.get("include_prompt", True)
            elif kind == "Dense":
                settings = _settings(folder, path)
                layers.append(_dense(path, settings))
                dimensions = settings["out_features"]
            elif kind == "Normalize":
                layers.append(None)
            elif kind != "Dropout" and (kind, path) != ("Transformer", ""):
                raise ValueError(
                    f"it has a {kind} at {path or '.'!r}, and only Pooling, Dense and Normalize are served"
                )
        prefix, prompts = _read_prompts(folder)
        if prefix and not pools_prefix:
            raise ValueError("it keeps its default prompt out of the pooling, which is not served")
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        raise ConfigError(f"Cannot use {folder / 'modules.json'}: {error}.") from error
    lowers_case = bool(read_json(folder / "sentence_bert_config.json", {}).get("do_lower_case"))
    return Embedder(modes, tuple(layers), dimensions, prefix, lowers_case, prompts if pools_prefix else {})


def _is_inside(path: str) -> bool:
    """Returns whether `path` is the checkpoint's folder or a direct child of it."""
    return path == Path(path).name != ".."


def _settings(folder: Path, path: str) -> Any:
    if (settings := read_json(folder / path / "config.json", None)) is None:
        raise ValueError(f"{path}/config.json is missing")
    return settings


def _modes(settings: dict[str, Any]) -> tuple[str, ...]:
    flagged = [mode for flag, mode in _FLAGS.items() if settings.get(f"pooling_mode_{flag}")]
    stated = settings.get("pooling_mode") or flagged or "mean"
    modes = tuple(mode.replace("lasttoken", "last") for mode in ([stated] if isinstance(stated, str) else stated))
    if unknown := set(modes) - set(_FLAGS.values()):
        raise ValueError(f"the pooling mode {unknown.pop()} is unknown")
    return modes


def _dense(path: str, settings: dict[str, Any]) -> Dense:
    activation = settings.get("activation_function", "torch.nn.Tanh")
    if not activation.startswith("torch.nn."):
        raise ValueError(f"{path} has the activation {activation}, which is not torch's")
    if {settings.get("module_input_name"), settings.get("module_output_name")} - {None, "sentence_embedding"}:
        raise ValueError(f"{path} does not work on the sentence's embedding")
    return Dense(path, activation.rpartition(".")[2], settings.get("use_residual", False))


def _read_prompts(folder: Path) -> tuple[str, dict[str, str]]:
    """Returns the checkpoint's default prompt, and all its prompts by name."""
    settings = read_json(folder / "config_sentence_transformers.json", {})
    default = str(settings["prompts"][name]) if (name := settings.get("default_prompt_name")) else ""
    return default, settings.get("prompts") or {}
