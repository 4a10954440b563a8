"""The time and the memory that loading a model takes in `endstop serve --in-process`, at a first start and a second.

python -m benchmarks.loading HuggingFaceTB/SmolLM3-3B --set dtype=int4
"""

import argparse
import asyncio
import re
import tempfile
from pathlib import Path

from benchmarks.load import run_load
from benchmarks.server import Server, endstop_serve


def _status_gib(server: Server, field: str) -> float:
    """Reads a field of Linux's status of the server's own process, which holds the model."""
    return int(re.findall(rf"{field}:\s*(\d+)", Path(f"/proc/{server.process.pid}/status").read_text())[0]) / 2**20


def _main(model: str, settings: list[str]) -> None:
    messages = [{"role": "user", "content": "Name the three largest cities of Japan."}]
    body = {"model": model, "messages": messages, "max_tokens": 64, "temperature": 0, "enable_thinking": False}
    with tempfile.TemporaryDirectory() as name:
        for start in ("first", "second"):
            with endstop_serve(Path(name), "--in-process", model, *(f"--set={each}" for each in settings)) as server:
                weights = sum(path.stat().st_size for path in Path(name).glob("cache/weights/*")) / 2**30
                peak, idle = _status_gib(server, "VmHWM"), _status_gib(server, "VmRSS") - weights
                run = asyncio.run(run_load(f"{server.url}/v1", [body], 1))
                print(
                    f"{start} start: {server.startup_s:.0f} s; weights {weights:.2f} GiB, idle {idle:.2f} GiB besides, "
                    f"peak {peak:.2f} GiB, which is idle plus {(peak - idle) / weights:.2f}x the weights; after a "
                    f"reply at {run.tokens_per_s:.1f} tokens/s, {server.memory_gib('pss'):.2f} GiB PSS in all"
                )
    print(f"The reply: {run.timings[0].text!r}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.loading")
    parser.add_argument("model")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE", help="as for endstop serve")
    args = parser.parse_args()
    _main(args.model, args.set)
