"""Chooses which engine a replica runs: the native one or vLLM."""

from importlib.util import find_spec
from typing import Literal, NamedTuple

from endstop.config.model import ModelConfig
from endstop.protocol.errors import ConfigError


class EngineChoice(NamedTuple):
    """An engine, and the reason for choosing it as a clause for a message."""

    engine: Literal["native", "vllm"]
    reason: str


def is_vllm_installed() -> bool:
    return find_spec("vllm") is not None


def choose_engine(config: ModelConfig, has_gpu: bool, has_vllm: bool) -> EngineChoice:
    """Returns the engine for a replica. Raises `ConfigError` if the config needs vLLM and vLLM cannot be used.

    Call it on the replica's own node, since the head node may have neither a GPU nor vLLM.
    """
    if config.engine == "native":
        return EngineChoice("native", "engine is native")
    if has_vllm and config.engine == "vllm":
        return EngineChoice("vllm", "engine is vllm")
    if has_vllm and has_gpu:
        return EngineChoice("vllm", "it has a GPU and vLLM is installed")
    reason = "vLLM is not installed on its node" if has_gpu or config.engine == "vllm" else "it has no GPU"
    if need := config.vllm_only_setting:
        remedy = "Run pip install '.[vllm]' in Endstop's folder there" if not has_vllm else "Set device to cuda"
        raise ConfigError(f"{config.name} needs vLLM for {need}, but {reason}. {remedy}, or remove that setting.")
    return EngineChoice("native", reason)
