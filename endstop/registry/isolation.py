"""Runs a build in a process of its own, which can be stopped for real and takes its imports and memory with it."""

import asyncio
import contextlib
import os
import pickle
import resource
import sys
from collections.abc import Callable
from typing import Any, TypeVar

T = TypeVar("T")


async def run_isolated(function: Callable[..., T], *args: Any, timeout_s: float, max_bytes: int | None = None) -> T:
    """Gives what `function` returns, or raises what it raises.

    Raises `TimeoutError` past the deadline, and `MemoryError` if the process dies, as it does past `max_bytes`.
    """
    environment = os.environ | {
        "PYTHONPATH": os.pathsep.join(sys.path),
        "OPENBLAS_NUM_THREADS": "1",  # each thread reserves address space, which is what the cap counts
        "TRANSFORMERS_VERBOSITY": "error",
    }
    pipe = asyncio.subprocess.PIPE
    process = await asyncio.create_subprocess_exec(
        sys.executable, "-P", "-m", __name__, stdin=pipe, stdout=pipe, env=environment
    )
    try:
        output, _ = await asyncio.wait_for(process.communicate(pickle.dumps((function, args, max_bytes))), timeout_s)
    finally:
        with contextlib.suppress(ProcessLookupError):
            process.kill()
        await process.wait()
    if not output:
        raise MemoryError(f"The build's process ended with status {process.returncode}.")
    result: T | Exception = pickle.loads(output)
    if isinstance(result, Exception):
        raise result
    return result


def _main() -> None:
    results = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # so that a stray print cannot spoil the result
    sys.modules["torch"] = None  # type: ignore[assignment]  # no build needs it, and transformers loads 3x faster
    function, args, max_bytes = pickle.load(sys.stdin.buffer)
    if max_bytes and sys.platform == "linux":
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        resource.setrlimit(resource.RLIMIT_AS, (max_bytes, max_bytes))
    try:
        result = function(*args)
    except Exception as error:
        result = error
    results.write(pickle.dumps(result))
    results.close()
    os._exit(0)


if __name__ == "__main__":
    _main()
