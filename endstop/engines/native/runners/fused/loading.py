"""Builds a `FusedRunner` from a checkpoint, once a miniature of the model has shown that the kernels get it right."""

import copy
import logging
from pathlib import Path
from typing import Any

import torch
import transformers
from numba.core import event

from endstop.engines.file_lock import file_lock
from endstop.engines.native.kernels.simd import HAS_FLOAT16
from endstop.engines.native.runners.check import check_fused_runner
from endstop.engines.native.runners.fused.cache import WeightCache
from endstop.engines.native.runners.fused.matrices import Store
from endstop.engines.native.runners.fused.model import pack_model
from endstop.engines.native.runners.fused.runner import FusedRunner
from endstop.engines.native.runners.fused.sources import ModelTensors, SafetensorsTensors, TensorSource
from endstop.engines.native.weights import load_model
from endstop.logs import COMPILING_NOTICE
from endstop.models.architecture import Architecture, load_config
from endstop.models.families import FAMILIES
from endstop.models.gguf.tensors import GGUF_NAME, GGUFTensors
from endstop.protocol.errors import ConfigError

logger = logging.getLogger(__name__)

_MINIATURE_SIZE = 32  # of the vocabulary, and of the MLP


def load_fused_runner(
    folder: Path,
    architecture: Architecture,
    decoder: Any | None,
    dtype: str,
    kv_dtype: str,
    num_threads: int,
    cache: WeightCache | None,
) -> FusedRunner:
    """`decoder` is the transformers model, if it had to be loaded to be split from a vision tower."""
    if kv_dtype == "float16" and not HAS_FLOAT16:
        raise ConfigError("kv_dtype is float16, but this CPU lacks the F16C instructions. Leave kv_dtype out.")
    config = load_config(folder) if decoder is None else decoder.config
    miniature = _miniature(config)
    source, files = _open_source(folder, architecture, miniature) if decoder is None else (_tensors_of(decoder), [])
    model = pack_model(config, miniature, source, dtype, _store(cache, files) if cache and files else None)

    is_half = kv_dtype == "float16" or (kv_dtype == "auto" and model.is_quantised and HAS_FLOAT16)
    pool_dtype = torch.float16 if is_half else torch.float32
    _check_kernels(miniature, pool_dtype)
    return FusedRunner(model, num_threads, pool_dtype)


def _open_source(folder: Path, architecture: Architecture, miniature: Any) -> tuple[TensorSource, list[Path]]:
    """Returns the checkpoint's tensors, and the files that they are read from."""
    if (path := folder / GGUF_NAME).exists():
        return GGUFTensors(path), [path]
    source = SafetensorsTensors(folder)
    names_its_file = getattr(miniature.config, "transformers_weights", None)
    if not names_its_file and all(name in source for name, _ in miniature.named_parameters()):
        return source, source.files
    # transformers reads pickled weights and old names too, and says what is missing.
    return _tensors_of(load_model(folder, architecture, "auto")), []


def _tensors_of(model: Any) -> ModelTensors:
    """Returns a model's tensors. A tied LM head is left out, as it is of a file."""
    return ModelTensors({name: parameter.detach() for name, parameter in model.named_parameters()})


def _store(cache: WeightCache, files: list[Path]) -> Store:
    statuses = [(path.resolve(), path.stat()) for path in files]
    # A copy that keeps the times of the old file still changes ctime.
    identity = [(str(path), each.st_size, each.st_mtime_ns, each.st_ctime_ns) for path, each in statuses]
    return lambda layout, num_bytes, make_pieces: cache.get(repr((identity, layout)), num_bytes, make_pieces)


def _miniature(config: Any) -> Any:
    """Returns a transformers model with random weights, and with all of the config's settings but its widths."""
    small = copy.deepcopy(config)
    head_size = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    small.hidden_size, small.num_attention_heads, small.num_key_value_heads = 2 * head_size, 2, 1
    small.vocab_size, small.pad_token_id, small.return_dict = _MINIATURE_SIZE, None, True
    setattr(small, FAMILIES[config.model_type].mlp_size_key, _MINIATURE_SIZE)
    transformers.logging.set_verbosity_error()  # it would warn of special tokens outside the vocabulary
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = transformers.AutoModelForCausalLM.from_config(small, dtype=torch.float32, attn_implementation="eager")
        for parameter in model.parameters():
            if parameter.dim() == 1:  # a norm or a bias, which would else be all ones or zeros
                parameter.add_(torch.randn_like(parameter), alpha=0.1)
            else:
                parameter.normal_(std=0.5 * parameter.shape[1] ** -0.5)
    return model.eval()


class _CompileNotice(event.Listener):  # type: ignore[misc]
    """Says why a start is slow. Kernels that are found in numba's cache raise no event."""

    has_logged = False

    def on_start(self, _: Any) -> None:
        if not self.has_logged:
            self.has_logged = True
            logger.info("%s That takes about a minute, and later starts reuse them.", COMPILING_NOTICE)

    def on_end(self, _: Any) -> None:
        """Only the first start matters."""


def _check_kernels(miniature: Any, kv_dtype: torch.dtype) -> None:
    """Raises `ConfigError` unless the kernels give the miniature's logits. Compiles them, so that no request waits."""
    runner = FusedRunner(pack_model(miniature.config, miniature, _tensors_of(miniature), "auto", None), 1, kv_dtype)
    # The first replica leaves them in numba's cache for the others.
    with file_lock("kernels"), event.install_listener("numba:compile", _CompileNotice()):
        check_fused_runner(runner, miniature)
