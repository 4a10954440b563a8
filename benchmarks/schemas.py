"""Guidance over a folder of real schemas, with a random-token model and `jsonschema` as the judge.

python -m benchmarks.schemas FOLDER

Each file is JSON with a `schema` and a list of `tests`, each with `data` and `valid`, as in MaskBench.
"""

import argparse
import json
import time
from collections import Counter
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks.guiding import passes_unchanged, random_reply
from benchmarks.load import percentile_of
from benchmarks.server import SMALL_MODEL
from endstop.guidance import CompiledConstraint, TokenizerInfo, compile_constraint
from endstop.guidance.compiler import CompilerOutput, run_compiler
from endstop.guidance.matcher import new_matcher
from endstop.guidance.schema.plan import Plan
from endstop.guidance.schema.shapes import Array, Object
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import RequestError

_SPARE_TOKENS = (0, 5, 50)
_AMPLE = 1000  # tokens beyond an instance's own


class Trial:
    def __init__(self, info: TokenizerInfo, is_verbose: bool) -> None:
        self._info = info
        self._is_verbose = is_verbose
        self.counts: Counter[str] = Counter()
        self.first_mask_ms: list[float] = []

    def run(self, path: Path) -> None:
        case = json.loads(path.read_bytes())
        constraint = Constraint("schema", json.dumps(case["schema"], ensure_ascii=False))
        self._name = path.name
        start = time.perf_counter()
        try:
            compiled = compile_constraint(self._info, json_schema=case["schema"])
        except RequestError as error:
            self._count("schemas admitted", False, error.message)
            return
        guide = compiled.new_guide(_AMPLE)
        guide.take_forced(_AMPLE)
        guide.mask()
        self.first_mask_ms.append(1000 * (time.perf_counter() - start))
        self._count("schemas admitted", True)

        judge = jsonschema.validators.validator_for(case["schema"])(case["schema"])
        for spare in _SPARE_TOKENS:
            budget = (compiled.required_tokens or 0) + spare
            reply = random_reply(guide := compiled.new_guide(budget), self._info, budget, seed=spare)
            self._count("random runs with full masks", guide.fallback is None, guide.fallback or "")
            self._count("random runs valid", reply.is_finished and judge.is_valid(json.loads(reply.text)), reply.text)
        output = run_compiler(constraint, [])
        for test in case.get("tests", ()):
            if test["valid"]:
                self._try_instance(compiled, output, test["data"])

    def _try_instance(self, compiled: CompiledConstraint, output: CompilerOutput, instance: Any) -> None:
        text = _compact(instance)
        token_ids = self._info.encode(text.encode())
        if not self._is_matched(output, token_ids):
            self._count("valid instances that the matcher accepts", False, text)
            self.counts[f"  not accepted: {self._why_unmatched(output, instance)}"] += 1
            return
        self._count("valid instances that the matcher accepts", True)
        for name, spare in (("with an ample budget", _AMPLE), ("at their own length", 0)):
            passes = passes_unchanged(compiled, text, len(token_ids) + spare, keeps_reserve=bool(spare))
            self._count(f"of those, unchanged {name}", passes, text)

    def _is_matched(self, output: CompilerOutput, token_ids: list[int]) -> bool:
        matcher = new_matcher(self._info.llguidance, output.grammar)
        return matcher.consume_tokens(token_ids) and matcher.is_accepting()

    def _why_unmatched(self, output: CompilerOutput, instance: Any) -> str:
        plan = Plan.load(output.plan)
        for reason, variant in [
            ("properties in another order", _reordered(plan, [plan.root], instance)),
            (
                "an integer written with .0",
                json.loads(_compact(_reordered(plan, [plan.root], instance)), parse_float=_whole),
            ),
        ]:
            if self._is_matched(output, self._info.encode(_compact(variant).encode())):
                return reason
        return "another cause, such as a format's or a class's narrower reading"

    def _count(self, name: str, is_good: bool, detail: str = "") -> None:
        self.counts[name] += is_good
        self.counts[f"{name}/all"] += 1
        if self._is_verbose and not is_good:
            print(f"{self._name}: not among the {name}: {detail[:300]}")


def _compact(instance: Any) -> str:
    return json.dumps(instance, ensure_ascii=False, separators=(",", ":"))


def _whole(text: str) -> float:
    return int(float(text)) if float(text).is_integer() else float(text)


def _reordered(plan: Plan, nodes: list[int], value: Any) -> Any:
    """With each object's properties in the order of the shape that declares most of them."""
    shapes = [shape for node in nodes for shape in plan.nodes[node]]
    if isinstance(value, list):
        items = ([shape.item(index) for shape in shapes if isinstance(shape, Array)] for index in range(len(value)))
        return [_reordered(plan, inner, item) for inner, item in zip(items, value, strict=True)]
    if not isinstance(value, dict) or not (objects := [shape for shape in shapes if isinstance(shape, Object)]):
        return value
    best = max(objects, key=lambda shape: (value.keys() >= set(shape.required), len(value.keys() & shape.properties)))
    keys = dict.fromkeys([*(key for key in best.properties if key in value), *value])
    return {key: _reordered(plan, [shape.value(key) for shape in objects], value[key]) for key in keys}


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=SMALL_MODEL, help="for its vocabulary")
    parser.add_argument("--verbose", action="store_true", help="list each failure")
    args = parser.parse_args()
    trial = Trial(TokenizerInfo.from_pretrained(args.model), args.verbose)
    for file in sorted(args.folder.glob("*.json")):
        trial.run(file)
    for name, count in trial.counts.items():
        if total := trial.counts[f"{name}/all"]:
            print(f"{name}: {count} of {total} ({count / total:.1%})")
        elif not name.endswith("/all"):
            print(f"{name}: {count}")
    p50, p99 = (percentile_of(trial.first_mask_ms, percentile) for percentile in (50, 99))
    print(f"from a new schema to its first mask, in one process: p50 {p50:.1f} ms, p99 {p99:.1f} ms")
