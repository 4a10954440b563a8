"""Runs every contender through the workloads in turns, and writes results.json, results.md and chart.svg.

python -m benchmarks.peers --llama-server PROGRAM --gguf FOLDER

The folder has NAME-f16.gguf for each model, and NAME-q8_0.gguf for a comparison with `dtype: int8`. One contender runs
at a time. Every request is greedy and streamed, and no prompt comes twice. In extraction, both servers read the same
prompt and allow the model its own whitespace, and `jsonschema` judges. Prompt lookup gains most on repetitive text,
which a small greedy model often writes. With so few requests, p99 is in effect the slowest.
"""

import argparse
import asyncio
import itertools
import json
import statistics
from collections.abc import AsyncIterator
from dataclasses import asdict
from functools import partial
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.peers import in_process, report, servers
from benchmarks.peers.contender import Contender
from benchmarks.peers.results import (
    ENDSTOP,
    ENDSTOP_INT8,
    ENGINE,
    GENERATE,
    LLAMA_F16,
    LLAMA_Q8,
    NO_LOOKUP,
    Result,
    by_cell,
    has_target,
)
from benchmarks.peers.workloads import CONCURRENCIES, EXTRACTION, FREE_TEXT, NAMES, WARM_UP, Workload, workloads
from benchmarks.server import MODELS


def _contenders(args: argparse.Namespace) -> list[Contender]:
    """In an order that keeps the two sides of each ratio close in time."""

    def llama(name: str, weights: str, *only: str) -> list[Contender]:
        command = partial(servers.llama_command, args.llama_server, args.gguf, weights)
        concurrencies = CONCURRENCIES[::-1] if args.llama_server else ()
        return [Contender(name, partial(servers.peer, command(each)), only, (each,)) for each in concurrencies]

    def guided(name: str, guidance: in_process.Guidance) -> Contender:
        return Contender(f"{GENERATE}, {name}", partial(in_process.generate, guidance), (EXTRACTION,))

    everyone = [
        *(Contender(name, partial(servers.peer, command)) for name, command in args.peer),
        *llama(LLAMA_F16, "f16"),
        Contender(ENDSTOP, partial(servers.endstop, [])),
        Contender(ENGINE, partial(in_process.engine_alone, True), (FREE_TEXT,)),
        Contender(NO_LOOKUP, partial(in_process.engine_alone, False), (FREE_TEXT,)),
        Contender(GENERATE, partial(in_process.generate, None), (FREE_TEXT,)),
        Contender(ENDSTOP_INT8, partial(servers.endstop, ["dtype=int8"]), (FREE_TEXT,)),
        *llama(LLAMA_Q8, "q8_0", FREE_TEXT),
        guided("outlines", in_process.with_outlines),
        guided("lm-format-enforcer", in_process.with_format_enforcer),
    ]
    if unknown := set(args.only) - {each.name for each in everyone}:
        raise SystemExit(f"error: --only has {min(unknown)!r}, which is none of {[each.name for each in everyone]}.")
    return [each for each in everyone if each.name in args.only or not args.only]


async def _take_turn(
    contender: Contender, model: str, work: list[Workload], round_: int, targets_only: bool
) -> AsyncIterator[Result]:
    cells = [
        (workload, concurrency)
        for workload, concurrency in itertools.product(work, contender.concurrencies)
        if (workload.name in contender.only or not contender.only)
        and (has_target(contender.name, workload.name, concurrency) or not targets_only)
    ]
    if not cells:
        return
    async with contender.start(model) as turn:
        for workload, own_cells in itertools.groupby(cells, lambda cell: cell[0]):
            await turn.run(workload.bodies[WARM_UP], 1)
            for _, concurrency in own_cells:
                bodies = workload.bodies[concurrency]
                run = await turn.run(bodies, concurrency)
                num_valid = sum(map(workload.is_valid, run.timings))
                yield Result(
                    model=Path(model).name,
                    workload=workload.name,
                    concurrency=concurrency,
                    contender=contender.name,
                    round=round_,
                    tokens_per_reply=statistics.fmean(each.num_tokens for each in run.timings),
                    tokens_per_s=run.tokens_per_s,
                    valid_per_s=num_valid / run.wall_s,
                    first_token_p50_ms=run.first_token_ms(50),
                    first_token_p99_ms=run.first_token_ms(99),
                    num_valid=num_valid,
                    num_replies=len(run.timings),
                    memory_gib=turn.memory_gib(),
                )


async def _main(args: argparse.Namespace) -> None:
    contenders, results = _contenders(args), []
    args.output.mkdir(parents=True, exist_ok=True)
    for round_, model in itertools.product(range(args.rounds), args.models):
        work = workloads(model, AutoTokenizer.from_pretrained(model), seed=round_)
        work = [each for each in work if each.name in args.workloads]
        for contender in contenders:
            async for result in _take_turn(contender, model, work, round_, round_ > 0 and not args.repeat_all):
                results.append(result)
                what = f"{result.model}, {result.contender}, {result.workload} at {result.concurrency}"
                print(f"round {round_ + 1}, {what}: {result.valid_per_s:.2f} valid replies a second", flush=True)
                (args.output / "results.json").write_text(json.dumps([asdict(each) for each in results], indent=1))
    (args.output / "results.md").write_text(report.tables(by_cell(results)))
    if served := [each for each in results if each.memory_gib is not None]:
        report.draw(by_cell(served), args.output / "chart.svg")
    print(f"The results are in {args.output}.")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers")
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--llama-server", type=Path, metavar="PROGRAM")
    parser.add_argument("--gguf", type=Path, default=Path(), help="the folder with NAME-f16.gguf and NAME-q8_0.gguf")
    parser.add_argument(
        "--peer", nargs=2, action="append", default=[], metavar=("NAME", "COMMAND"), help=servers.peer.__doc__
    )
    parser.add_argument("--only", nargs="+", default=[], metavar="CONTENDER")
    parser.add_argument("--workloads", nargs="+", choices=NAMES, default=NAMES)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--repeat-all", action="store_true", help="by default, what has no target runs only once")
    parser.add_argument("--output", type=Path, default=Path("build/peers"))
    asyncio.run(_main(parser.parse_args()))
