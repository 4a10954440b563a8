"""Guidance over a folder of real schemas, with a random-token model and `jsonschema` as the judge.

python -m benchmarks.schemas FOLDER

Each file is JSON with a `schema` and a list of `tests`, each with `data` and `valid`, as in MaskBench.
"""

import argparse
import contextlib
import json
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks.guiding import passes_unchanged, random_reply
from benchmarks.load import percentile_of
from benchmarks.server import SMALL_MODEL
from endstop.guidance import CompiledConstraint, TokenizerInfo, compile_constraint
from endstop.protocol.errors import RequestError

_SPARE_TOKENS = (0, 5, 50)
_AMPLE = 1000  # tokens beyond an instance's own
_LAYOUTS: dict[str, dict[str, Any]] = {"compact": {"separators": (",", ":")}, "indented": {"indent": 2}}


class Trial:
    def __init__(self, info: TokenizerInfo, is_verbose: bool) -> None:
        self._info = info
        self._is_verbose = is_verbose
        self.counts: Counter[str] = Counter()

    def run(self, path: Path) -> None:
        case = json.loads(path.read_bytes())
        self._name = path.name
        try:
            compiled = compile_constraint(self._info, json_schema=case["schema"])
        except RequestError as error:
            self._count("schemas admitted", False, error.message)
            return
        self._count("schemas admitted", True)

        judge = jsonschema.validators.validator_for(case["schema"])(case["schema"])
        for spare in _SPARE_TOKENS:
            budget = (compiled.required_tokens or 0) + spare
            reply = random_reply(guide := compiled.new_guide(budget), self._info, budget, seed=spare)
            self._count("random runs with full masks", guide.fallback is None, guide.fallback or "")
            self._count("random runs valid", reply.is_finished and judge.is_valid(json.loads(reply.text)), reply.text)
        for test in case.get("tests", ()):
            self._try_instance(compiled, test["data"], test["valid"])

    def _try_instance(self, compiled: CompiledConstraint, instance: Any, is_valid: bool) -> None:
        for layout, options in _LAYOUTS.items():
            text = json.dumps(instance, ensure_ascii=False, **options)
            length = len(self._info.encode(text.encode()))
            passes = passes_unchanged(compiled, text, length + _AMPLE)
            if not is_valid:
                self._count(f"invalid instances refused, {layout}", not passes, text)
                continue
            self._count(f"valid instances written, {layout}", passes, text)
            if passes and layout == "compact":
                passes = passes_unchanged(compiled, text, length, keeps_reserve=False)
                self._count("compact instances also written at their own length, with no reserve", passes, text)

    def _count(self, name: str, is_good: bool, detail: str = "") -> None:
        self.counts[name] += is_good
        self.counts[f"{name}/all"] += 1
        if self._is_verbose and not is_good:
            print(f"{self._name}: not among the {name}: {detail[:300]}")


def _first_mask_ms(info: TokenizerInfo, paths: list[Path]) -> Iterator[float]:
    for schema in (json.loads(path.read_bytes())["schema"] for path in paths):
        start = time.perf_counter()
        with contextlib.suppress(RequestError):
            guide = compile_constraint(info, json_schema=schema).new_guide(_AMPLE)
            guide.take_forced(_AMPLE)
            guide.mask()
            yield 1000 * (time.perf_counter() - start)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=SMALL_MODEL, help="for its vocabulary")
    parser.add_argument("--verbose", action="store_true", help="list each failure")
    args = parser.parse_args()
    info, files = TokenizerInfo.from_pretrained(args.model), sorted(args.folder.glob("*.json"))
    times = list(_first_mask_ms(info, files))
    p50, p99 = (percentile_of(times, percentile) for percentile in (50, 99))
    print(f"from a new schema to its first mask, in one process: p50 {p50:.1f} ms, p99 {p99:.1f} ms", flush=True)
    trial = Trial(info, args.verbose)
    for file in files:
        trial.run(file)
    for name, count in trial.counts.items():
        if total := trial.counts[f"{name}/all"]:
            print(f"{name}: {count} of {total} ({count / total:.1%})")
