"""Endstop's graph beside `vllm serve` at a GPU's pace: tokens a second, gaps between chunks, and CPU for each token.

python -m benchmarks.gpu_pace                 a simulation, in the environment that `make test-vllm` builds
python -m benchmarks.gpu_pace --model ID      a real model on a real GPU

In the simulation all of vLLM is real but its worker, which `stand_in.py` replaces for both servers.
"""

import argparse
import asyncio
import itertools
import json
import os
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import jsonschema

from benchmarks.gpu_pace import servers
from benchmarks.gpu_pace.checkpoint import STEP_FILE, make_stand_in_importable, write_checkpoint
from benchmarks.gpu_pace.clients import Measurement, measure
from benchmarks.gpu_pace.workload import Task, make_task
from benchmarks.load import Body, percentile_of, run_load
from benchmarks.server import Server

_FREE_TOKENS = 256  # on a real model, about as many as a guided reply has

Key = tuple[str, float | None, int, str]  # the server, the step in ms, the streams, and "free" or "guided"


def bodies(tasks: list[Task], kind: str, max_tokens: int, is_simulated: bool) -> Iterator[Body]:
    for count, (index, task) in enumerate(itertools.cycle(enumerate(tasks))):
        prompt = (
            f"Record {count}. Make up a short, plausible example with these fields: {list(task.schema['properties'])}"
        )
        body: Body = {"model": servers.MODEL_NAME, "messages": [{"role": "user", "content": prompt}]}
        body["max_tokens"] = max_tokens
        if kind == "guided":
            body["response_format"] = {"type": "json_schema", "json_schema": {"name": "record", "schema": task.schema}}
        if is_simulated:
            body["seed"] = index
        elif kind == "free":
            body |= {"max_tokens": _FREE_TOKENS, "ignore_eos": True}
        yield body


def is_right(body: Body, text: str, tasks: list[Task]) -> bool:
    """A simulated reply must be its script, and a real one must be valid."""
    if "seed" in body:
        return bool(text == tasks[body["seed"]].document)
    try:
        if "response_format" in body:
            jsonschema.validate(json.loads(text), body["response_format"]["json_schema"]["schema"])
    except (ValueError, jsonschema.ValidationError):
        return False
    return True


def report(key: Key, result: Measurement, tasks: list[Task]) -> float:
    """Prints one run, and returns its tokens a second."""
    name, step_ms, num_streams, kind = key
    num_tokens = result.num_tokens()
    speed = num_tokens / (result.end - result.start)
    num_right = sum(is_right(stream.body, stream.read()[0], tasks) for stream in result.streams)
    cpu = ", ".join(f"{role} {1e6 * seconds / num_tokens:.0f}" for role, seconds in sorted(result.cpu_s.items()))
    print(
        f"{name}, {f'{step_ms:g} ms a step, ' if step_ms else ''}{num_streams} {kind}: {speed:.0f} tokens/s, "
        f"p99 gap {1000 * percentile_of(result.gaps_s(), 99):.0f} ms, {num_right} of {len(result.streams)} right; "
        f"CPU µs a token: {cpu}; {sum(result.cpu_s.values()) / (result.end - result.start):.2f} cores in all",
        flush=True,
    )
    if name == "endstop" and num_right < len(result.streams):
        raise SystemExit("Some of Endstop's replies were wrong.")
    return speed


def run_server(name: str, server: Server, model: str, tasks: list[Task], args: argparse.Namespace) -> dict[Key, float]:
    is_simulated = args.model is None
    speeds: dict[Key, float] = {}
    processes = servers.processes_by_role(server, name == "endstop")
    read_cpu = partial(servers.cpu_s, processes)
    for step_ms in args.step_ms if is_simulated else [None]:
        if is_simulated:
            (Path(model) / STEP_FILE).write_text(str(step_ms))
        if not speeds and "guided" in args.kinds:  # each server compiles the schemas, and keeps what it can
            first = itertools.islice(bodies(tasks, "guided", args.max_tokens, is_simulated), len(tasks))
            asyncio.run(run_load(f"{server.url}/v1", first, len(tasks)))
        for num_streams, kind in itertools.product(args.streams, args.kinds):
            load = bodies(tasks, kind, args.max_tokens, is_simulated)
            with servers.limited(processes.get("ingress", []), args.ingress_share):
                result = asyncio.run(measure(server.url, load, num_streams, args.seconds, read_cpu))
            key = name, step_ms, num_streams, kind
            speeds[key] = report(key, result, tasks)
    return speeds


def print_ratios(speeds: dict[Key, float]) -> None:
    for (name, step_ms, num_streams, kind), speed in speeds.items():
        rivals = [key for key in speeds if key[0] != name and key[1:] == (step_ms, num_streams, kind)]
        ratios = [f"{speed / speeds[key]:.2f}x {key[0]}" for key in rivals]
        if kind == "guided" and (free := speeds.get((name, step_ms, num_streams, "free"))):
            ratios.append(f"{speed / free:.2f}x its own free")
        if name == "endstop" and ratios:
            print(
                f"{f'{step_ms:g} ms a step, ' if step_ms else ''}{num_streams} {kind}: Endstop has {', '.join(ratios)}"
            )


def main(args: argparse.Namespace) -> None:
    tasks, is_simulated = [make_task(seed) for seed in range(args.schemas)], args.model is None
    print(
        f"{'A SIMULATION: no GPU and no model' if is_simulated else args.model}, on {os.cpu_count()} cores", flush=True
    )
    make_stand_in_importable()
    speeds: dict[Key, float] = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        model = args.model or str(write_checkpoint(folder / "model", [task.document for task in tasks]))
        for name in args.servers:
            if name == "endstop":
                starting = servers.start_endstop(folder, model, is_simulated, args.ingress_replicas)
            else:
                starting = servers.start_vllm(
                    folder, model, is_simulated, name.partition(":")[2] or "auto", args.stream_interval
                )
            with starting as server:
                speeds |= run_server(name, server, model, tasks, args)
    print_ratios(speeds)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", help="a real model, for a machine with a GPU")
    parser.add_argument("--servers", nargs="+", default=["endstop", "vllm"], help="vllm:BACKEND sets its guidance")
    parser.add_argument("--step-ms", type=float, nargs="+", default=[10, 20])
    parser.add_argument("--streams", type=int, nargs="+", default=[1, 64, 256])
    parser.add_argument("--kinds", nargs="+", choices=["free", "guided"], default=["free", "guided"])
    parser.add_argument("--schemas", type=int, default=128)
    parser.add_argument("--max-tokens", type=int, default=1024)
    parser.add_argument("--seconds", type=float, default=9, help="measured in each run")
    parser.add_argument("--stream-interval", type=int, default=1, help="tokens in each of vllm serve's chunks")
    parser.add_argument("--ingress-replicas", type=int, default=1)
    parser.add_argument("--ingress-share", type=float, default=1, help="of the time, in which each replica may run")
    main(parser.parse_args())
