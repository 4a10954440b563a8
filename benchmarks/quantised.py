"""Endstop beside llama-server through HTTP, both given the same GGUF file.

python -m benchmarks.quantised --llama-server PROGRAM FILE.gguf...

Free text is 32 tokens in and 96 out, sampled at llama-server's defaults. Extraction is that of `benchmarks.peers`. Each
cell also gives Endstop's shares of the two limits in `benchmarks.roofline`.

To compare AVX2 code on a newer CPU, set `NUMBA_CPU_NAME=haswell NUMBA_CPU_FEATURES=+avx,+avx2,+fma,+f16c`, and build
llama.cpp with GGML_NATIVE off, and GGML_AVX2, GGML_FMA, GGML_F16C and GGML_BMI2 on.
"""

import argparse
import asyncio
import random
import statistics
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.load import Body, Run, free_text, run_load
from benchmarks.peers.workloads import EXTRACTION, Workload, prose_tokens, workloads
from benchmarks.roofline import ModelWork, Roofline, measure_roofline, model_work
from benchmarks.server import Server, endstop_serve, running
from endstop.models.checkpoint import Checkpoint
from endstop.models.tokenizers.loading import load_tokenizer
from endstop.stages.engine_loader import usable_cores
from endstop_cli.environment import free_ports

_FREE_TEXT, _PROMPT = "sampled free text", "512-token prompt"
_SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}  # llama-server's defaults
_POOL_TOKENS = 8192
_NUM_REQUESTS = {1: 4, 16: 16}


class Cell(NamedTuple):
    workload: str
    clients: int


class Result(NamedTuple):
    speed: float  # tokens a second for free text and for prompts, and valid documents a second for extraction
    run: Run
    num_steps: int  # Endstop's forward passes
    roofline: Roofline  # just after the run, since a shared machine's limits change by the minute

    def shares(self, work: ModelWork) -> tuple[float, float]:
        """Returns its shares of the machine's read rate and multiply rate. Rejected drafts do not count."""
        num_sampled = sum(timing.num_tokens for timing in self.run.timings)
        num_tokens = sum(timing.num_prefilled + timing.num_tokens - 1 for timing in self.run.timings)
        num_products = num_tokens * work.products_per_token + num_sampled * work.products_per_sample
        return (
            self.num_steps * work.bytes_per_step / self.run.wall_s / self.roofline.bytes_per_s,
            num_products / self.run.wall_s / self.roofline.products_per_s,
        )


Round = dict[str, dict[Cell, Result]]  # by contender

_TARGETS = {
    Cell(_FREE_TEXT, 1): 1.05,
    Cell(_FREE_TEXT, 16): 1.8,
    Cell(_PROMPT, 1): 1.8,
    Cell(EXTRACTION, 1): 2.0,
    Cell(EXTRACTION, 16): 2.0,
}
_OURS = {"graph": [], "in-process": ["--in-process"]}
# Each set of its flags, and the cells that it runs with them. Where it has two tries, the faster counts.
_LLAMA_FLAGS = {
    "--parallel 1 --ctx-size 2048 --cache-ram 0": [Cell(_FREE_TEXT, 1), Cell(_PROMPT, 1), Cell(EXTRACTION, 1)],
    "--parallel 1 --ctx-size 2048 --cache-ram 0 --spec-type ngram-cache": [Cell(EXTRACTION, 1)],
    f"--parallel 16 --ctx-size {_POOL_TOKENS}": [Cell(_FREE_TEXT, 16), Cell(EXTRACTION, 16)],
}


def _workloads(model: str, tokenizer: Any, seed: int) -> dict[str, Workload]:
    """Each has requests for a warm-up, under the concurrency 0, and for 1 and 16 clients."""
    rng, tokens = random.Random(seed), prose_tokens(tokenizer)
    starts = iter(rng.sample(range(0, len(tokens) - 512, 64), 64))

    def passages(count: int, length: int, num_new: int) -> list[Body]:
        prompts = [tokens[(start := next(starts)) : start + length] for _ in range(count)]
        return [free_text(model, prompt, num_new) | _SAMPLING | {"seed": seed} for prompt in prompts]

    counts = {0: 1} | _NUM_REQUESTS
    extraction = next(each for each in workloads(model, tokenizer, seed) if each.name == EXTRACTION)
    return {
        _FREE_TEXT: Workload(_FREE_TEXT, {clients: passages(count, 32, 96) for clients, count in counts.items()}),
        _PROMPT: Workload(_PROMPT, {0: passages(1, 64, 1), 1: passages(2, 512, 1)}),
        EXTRACTION: Workload(EXTRACTION, {clients: extraction.bodies[clients][:n] for clients, n in counts.items()}),
    }


def _measure(server: Server, work: dict[str, Workload], cells: list[Cell], is_ours: bool) -> dict[Cell, Result]:
    def steps_so_far() -> int:
        return sum(replica.get("steps", 0) for replica in server.stats()["replicas"]) if is_ours else 0

    results, url = {}, f"{server.url}/v1"
    for name in dict.fromkeys(cell.workload for cell in cells):
        workload = work[name]
        asyncio.run(run_load(url, workload.bodies[0], 1))
        for cell in (cell for cell in cells if cell.workload == name):
            first_step = steps_so_far()
            run = asyncio.run(run_load(url, workload.bodies[cell.clients], cell.clients))
            amounts = {
                _FREE_TEXT: sum(timing.num_tokens for timing in run.timings),
                _PROMPT: 512 * len(run.timings),
                EXTRACTION: sum(map(workload.is_valid, run.timings)),
            }
            results[cell] = Result(amounts[name] / run.wall_s, run, steps_so_far() - first_step, measure_roofline())
    return results


@contextmanager
def _llama_server(program: Path, model: str, flags: str, folder: Path) -> Iterator[Server]:
    (port,) = free_ports(1)
    common = f"--host 127.0.0.1 --port {port} --threads {usable_cores()} --flash-attn on {flags}"
    with running([str(program), "--model", model, *common.split()], port, folder / "llama.log") as server:
        yield server


def _round(args: argparse.Namespace, model: str, seed: int, folder: Path) -> Round:
    """Runs one contender at a time. llama-server's turn is between ours."""
    work = _workloads(model, load_tokenizer(Checkpoint(model).metadata_folder()), seed)
    cells = [cell for cell in _TARGETS if cell.workload in args.workloads and cell.clients in args.clients]
    results: Round = defaultdict(dict)
    for name in (args.modes[0], "llama-server", *args.modes[1:]):
        if name in _OURS:
            with endstop_serve(folder, model, f"--set=kv_cache_tokens={_POOL_TOKENS}", *_OURS[name]) as server:
                results[name] = _measure(server, work, cells, is_ours=True)
        else:
            for flags, own_cells in _LLAMA_FLAGS.items():
                if wanted := [cell for cell in own_cells if cell in cells]:
                    with _llama_server(args.llama_server, model, flags, folder) as server:
                        for cell, result in _measure(server, work, wanted, is_ours=False).items():
                            if cell not in results[name] or result.speed > results[name][cell].speed:
                                results[name][cell] = result
        print(f"round {seed + 1}, {name}:", *(f"{results[name][cell].speed:.3g}" for cell in cells), flush=True)
    return results


def _report(file: Path, rounds: list[Round], modes: list[str]) -> None:
    work, rooflines = model_work(file), [result.roofline for each in rounds for result in each[modes[0]].values()]
    print(f"{file.name}, with a median of {Roofline(*map(statistics.median, zip(*rooflines, strict=True)))}:")
    for cell in rounds[0][modes[0]]:
        theirs = [each["llama-server"][cell].speed for each in rounds]
        print(f"  {cell.workload} at {cell.clients}: llama-server {statistics.median(theirs):.3g}/s")
        for mode in modes:
            ours = [each[mode][cell] for each in rounds]
            ratios = [result.speed / other for result, other in zip(ours, theirs, strict=True)]
            median = statistics.median(ratios)
            verdict = "" if median >= _TARGETS[cell] else " missed"
            reads, products = map(statistics.median, zip(*(each.shares(work) for each in ours), strict=True))
            print(
                f"    {mode} {median:.2f}x ({min(ratios):.2f} to {max(ratios):.2f}){verdict}, "
                f"{reads:.0%} of reads and {products:.0%} of products",
                flush=True,
            )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.quantised")
    parser.add_argument("files", nargs="+", type=Path, metavar="FILE.gguf")
    parser.add_argument("--llama-server", type=Path, required=True, metavar="PROGRAM")
    parser.add_argument("--modes", nargs="+", choices=list(_OURS), default=list(_OURS))
    names = [_FREE_TEXT, _PROMPT, EXTRACTION]
    parser.add_argument("--workloads", nargs="+", choices=names, default=names)
    parser.add_argument("--clients", nargs="+", type=int, choices=list(_NUM_REQUESTS), default=list(_NUM_REQUESTS))
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for file in args.files:
        with tempfile.TemporaryDirectory() as name:
            results = [_round(args, str(file.absolute()), seed, Path(name)) for seed in range(args.rounds)]
        _report(file, results, args.modes)
