"""Contenders behind HTTP. Each runs only during its own turn, so that none idles on another's cores."""

import shlex
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import partial
from pathlib import Path

from benchmarks.load import run_load
from benchmarks.peers.contender import POOL_TOKENS, Turn
from benchmarks.server import Server, endstop_serve, running
from endstop.stages.engine_loader import usable_cores
from endstop_cli.environment import free_ports

# The fastest of those tried, by concurrency. Its own speculation helps one client, and halves the speed of sixteen.
_LLAMA_FLAGS = {
    1: "--parallel 1 --ctx-size 2048 --cache-ram 0 --spec-type ngram-cache",
    16: f"--parallel 16 --ctx-size {POOL_TOKENS}",
}


@asynccontextmanager
async def endstop(settings: list[str], model: str) -> AsyncIterator[Turn]:
    options = [f"--set={each}" for each in (f"kv_cache_tokens={POOL_TOKENS}", *settings)]
    with tempfile.TemporaryDirectory() as folder, endstop_serve(Path(folder), model, *options) as server:
        yield _turn(server)


@asynccontextmanager
async def peer(template: str, model: str) -> AsyncIterator[Turn]:
    """The command may have {port}, {model}, and {name}, which is the model without its owner."""
    (port,) = free_ports(1)
    for key, value in {"port": str(port), "model": model, "name": Path(model).name}.items():
        template = template.replace(f"{{{key}}}", value)
    with tempfile.TemporaryDirectory() as folder, running(shlex.split(template), port, Path(folder, "log")) as server:
        yield _turn(server)


def llama_command(program: Path, gguf_folder: Path, weights: str, concurrency: int) -> str:
    start = shlex.join([str(program), "--model", str(gguf_folder / f"{{name}}-{weights}.gguf")])
    common = f"--host 127.0.0.1 --port {{port}} --threads {usable_cores()} --flash-attn on"
    return f"{start} {common} {_LLAMA_FLAGS[concurrency]}"


def _turn(server: Server) -> Turn:
    return Turn(partial(run_load, f"{server.url}/v1"), partial(server.memory_gib, "pss"))
