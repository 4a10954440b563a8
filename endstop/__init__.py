"""Endstop's logic, as plain Python. Nothing in this package imports Ray."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from endstop.protocol.errors import ConfigError, RequestError

if TYPE_CHECKING:
    from endstop.llm import LLM, Result

__all__ = ["LLM", "ConfigError", "RequestError", "Result"]


def __getattr__(name: str) -> Any:
    """Every replica imports this package, and none needs `endstop.llm`."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("endstop.llm"), name)
