"""What `make test-gpu` runs: each part in a process of its own, and then a report of them all.

python -m tests.gpu.report --model ID
"""

import argparse
import re
import subprocess
import sys
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from xml.etree import ElementTree

import torch

_GUARANTEE = "tests/engines/contract/test_guarantee.py"
_ADAPTERS = "tests/stages/test_adapters.py"
_CONTRACT = ["tests/engines/contract", "--ignore", _GUARANTEE]
SUITES = {
    "Native attention, sampler and models": ["tests/engines/native", "tests/gpu", _ADAPTERS, "-m", "gpu"],
    "Contract, native": [*_CONTRACT, "-m", "gpu and not vllm"],
    "Contract, vLLM": [*_CONTRACT, "-m", "gpu and vllm"],
    "Guarantee, native": [_GUARANTEE, "-m", "gpu and not vllm"],
    "Guarantee, vLLM": [_GUARANTEE, "-m", "gpu and vllm"],
}
_BENCHMARK_RESULT = re.compile(r"^endstop, |Endstop has")
_MAX_DETAILS = 12  # lines under each part


@dataclass(frozen=True)
class Outcome:
    name: str
    status: str  # "passed", "FAILED" or "SKIPPED"
    summary: str
    details: list[str]


def run_logged(command: list[str], log: Path) -> int:
    """Runs a command with its output both shown and kept, and returns its exit status."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "errors": "replace"}
    with log.open("w") as file, subprocess.Popen(command, **options) as process:
        for line in process.stdout:
            print(line, end="", flush=True)
            file.write(line)
    return process.returncode


def run_suite(name: str, arguments: list[str], folder: Path) -> Outcome:
    """Runs pytest. A suite passes only if pytest succeeds and some test really ran."""
    stem = folder / re.sub(r"\W+", "-", name.lower())
    results = stem.with_suffix(".xml")
    results.unlink(missing_ok=True)
    command = [sys.executable, "-m", "pytest", "--verbose", f"--junitxml={results}", *arguments]
    status = run_logged(command, stem.with_suffix(".log"))
    if not results.exists():
        return Outcome(name, "FAILED", f"pytest ended with status {status} and no results", [])

    num_passed, failures, skips = 0, [], Counter()
    for case in ElementTree.parse(results).iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            failures.append(f"failed: {case.get('name')}")
        elif (skip := case.find("skipped")) is not None:
            skips[skip.get("message")] += 1
        else:
            num_passed += 1
    summary = f"{num_passed} passed, {len(failures)} failed, {skips.total()} skipped"
    details = [*failures, *(f"skipped {count}: {reason}" for reason, count in skips.items())]
    if status != 0:
        return Outcome(name, "FAILED", summary, details or [f"pytest ended with status {status}"])
    return Outcome(name, "passed" if num_passed else "SKIPPED", summary, details)


def run_benchmark(command: list[str], folder: Path) -> Outcome:
    """Runs the benchmark, which passes if it runs to its end. Its figures are for the reader to judge."""
    name, log = "Benchmark beside vllm serve", folder / "benchmark.log"
    status = run_logged(command, log)
    lines = log.read_text().splitlines()
    if status != 0:
        return Outcome(name, "FAILED", f"it ended with status {status}", lines[-1:])
    return Outcome(name, "passed", "it ran to its end", list(filter(_BENCHMARK_RESULT.search, lines)))


def finish(heading: str, outcomes: list[Outcome], folder: Path) -> int:
    """Prints and saves the report, and returns the exit status, which is 0 only if every part passed."""
    lines = [heading]
    for outcome in outcomes:
        lines.append(f"{outcome.status:8}{outcome.name}: {outcome.summary}")
        lines += [f"          {detail}" for detail in outcome.details[:_MAX_DETAILS]]
        if len(outcome.details) > _MAX_DETAILS:
            lines.append(f"          and {len(outcome.details) - _MAX_DETAILS} more")
    report = "\n".join(lines) + "\n"
    (folder / "report.txt").write_text(report)
    print(f"\n{report}This report and each part's log are in {folder}.")
    return int(any(outcome.status != "passed" for outcome in outcomes))


def main(model: str, folder: Path) -> int:
    if not torch.cuda.is_available():
        sys.exit(f"torch {torch.__version__} finds no CUDA device. It needs a CUDA build, and a driver new enough.")
    folder.mkdir(parents=True, exist_ok=True)
    outcomes = [run_suite(name, arguments, folder) for name, arguments in SUITES.items()]
    outcomes.append(run_benchmark([sys.executable, "-m", "benchmarks.gpu_pace", "--model", model], folder))
    # Asking for the name takes some of the GPU's memory, so it waits until the parts are over.
    return finish(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, {model}", outcomes, folder)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", required=True, help="for the benchmark")
    parser.add_argument("--folder", type=Path, default=Path("build/test-gpu"), help="for the report and the logs")
    args = parser.parse_args()
    sys.exit(main(args.model, args.folder))
