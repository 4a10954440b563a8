"""Opens the registry that a config describes."""

from endstop.config import ServerConfig
from endstop.guidance import compiler
from endstop.registry.store import RegistryStore
from endstop.registry.workers import Limits, WorkerPool


def open_registry(config: ServerConfig) -> RegistryStore:
    compilers = WorkerPool(Limits(config.compile_timeout_s, config.compile_memory_bytes), (compiler.__name__,))
    compilers.warm_up()
    return RegistryStore(config.cache_path, compilers)
