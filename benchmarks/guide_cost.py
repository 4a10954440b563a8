"""What a guide's mask and accept cost for each token, beside llguidance's own matcher for the same schema.

python -m benchmarks.guide_cost FOLDER

The folder is as for `benchmarks.schemas`. Each schema is new to both, and each valid instance is written once, in the
model's own tokens. An instance counts only if both take all of it. Compiling is left out.
"""

import argparse
import json
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from llguidance import LLMatcher, LLTokenizer

from benchmarks.load import percentile_of
from endstop.guidance import CompiledConstraint, TokenizerInfo, compile_constraint
from endstop.models.checkpoint import Checkpoint
from endstop.protocol.constraints import JsonStyle
from endstop.protocol.errors import RequestError

_MODEL = "ibm-granite/granite-4.0-350m"
_AMPLE = 4096  # tokens beyond an instance's own
_TIGHT = 16
_LAYOUTS: dict[str, dict[str, Any]] = {"compact": {"separators": (",", ":")}, "spaced": {}, "indented": {"indent": 2}}
_RUNS: list[tuple[str, JsonStyle, int]] = [
    ("compact", "flexible", _AMPLE),
    ("spaced", "flexible", _AMPLE),
    ("indented", "flexible", _AMPLE),
    ("compact", "compact", _AMPLE),
    ("compact", "flexible", 256),
    ("compact", "flexible", _TIGHT),
]
_LONG_BYTES = 100_000
_RECORD = {
    "type": "object",
    "properties": {"id": {"type": "integer"}, "name": {"type": "string"}, "tags": {"items": {"type": "string"}}},
    "required": ["id", "name", "tags"],
}
_LONG_SCHEMAS = {
    "records": {"type": "array", "items": _RECORD},
    "unique records": {"type": "array", "items": _RECORD, "uniqueItems": True},
    "records under a not": {"type": "array", "items": _RECORD | {"not": {"properties": {"tags": {"const": ["x"]}}}}},
    "records in a map": {"type": "object", "additionalProperties": _RECORD},
    "records, with a not on the whole": {"type": "array", "items": _RECORD, "not": {"items": {"required": ["x"]}}},
}


class Timer:
    """Times either library over a list of tokens. It returns each token's seconds, up to the first that is refused."""

    def __init__(self, model: str) -> None:
        self.info = TokenizerInfo.from_pretrained(model)
        source = (Checkpoint(model).weights_folder() / "tokenizer.json").read_text()
        self._tokenizer = LLTokenizer(source, eos_token=self.info.end_ids[0])
        self._row = np.zeros(-(-self.info.vocab_size // 32), np.int32)

    def matcher_for(self, schema: Any) -> LLMatcher:
        return LLMatcher(self._tokenizer, LLMatcher.grammar_from_json_schema(json.dumps(schema)), log_level=0)

    def llguidance(self, start: LLMatcher, token_ids: Sequence[int]) -> list[float]:
        matcher, address, size = start.deep_copy(), self._row.ctypes.data, self._row.nbytes
        return self._time(lambda: matcher.unsafe_compute_mask_ptr(address, size), matcher.consume_token, token_ids)

    def endstop(self, compiled: CompiledConstraint, token_ids: Sequence[int], num_spare: int) -> list[float]:
        guide = compiled.guide(max(len(token_ids) + num_spare, compiled.required_tokens or 0))
        return self._time(lambda: guide.fill_bitmask(self._row), guide.accept, token_ids)

    def _time(self, fill: Callable[[], None], accept: Callable[[int], bool], token_ids: Sequence[int]) -> list[float]:
        times = []
        for token_id in token_ids:
            start = time.perf_counter()
            fill()
            is_taken = accept(token_id)
            elapsed = time.perf_counter() - start
            if not is_taken:
                break
            times.append(elapsed)
        return times


def _cases(
    timer: Timer, paths: list[Path], style: JsonStyle
) -> Iterator[tuple[CompiledConstraint, LLMatcher, list[Any]]]:
    for case in (json.loads(path.read_bytes()) for path in paths):
        instances = [test["data"] for test in case.get("tests", ()) if test["valid"]]
        try:
            compiled = compile_constraint(timer.info, json_schema=case["schema"], json_style=style)
            matcher = timer.matcher_for(case["schema"])
        except (RequestError, ValueError):
            continue
        if not matcher.is_error():
            yield compiled, matcher, instances


def real_schemas(timer: Timer, paths: list[Path], layout: str, style: JsonStyle, num_spare: int) -> str:
    ours: list[float] = []
    theirs: list[float] = []
    num_instances = 0
    for compiled, matcher, instances in _cases(timer, paths, style):
        for instance in instances:
            token_ids = timer.info.encode(json.dumps(instance, ensure_ascii=False, **_LAYOUTS[layout]).encode())
            alone, guided = timer.llguidance(matcher, token_ids), timer.endstop(compiled, token_ids, num_spare)
            # Under a tight budget the guide may step in, and then the tokens up to there count.
            if len(alone) == len(token_ids) and (len(guided) == len(token_ids) or num_spare == _TIGHT):
                ours += guided
                theirs += alone[: len(guided)]
                num_instances += 1
    summaries = (
        f"{name} mean {1e6 * np.mean(times):.0f}, p50 {1e6 * percentile_of(times, 50):.0f}, "
        f"p99 {1e6 * percentile_of(times, 99):.0f} µs"
        for name, times in (("Endstop", ours), ("llguidance", theirs))
    )
    return (
        f"{sum(ours) / sum(theirs):.2f}x over {len(ours)} tokens of {num_instances} instances; {'; '.join(summaries)}"
    )


def long_document(timer: Timer, schema: Any) -> str:
    records: list[str] = []
    while sum(map(len, records)) < _LONG_BYTES:
        number = 1000 + len(records)
        records.append(json.dumps({"id": number, "name": f"Item {number} of the list", "tags": ["red", f"t{number}"]}))
    if schema["type"] == "object":
        text = "{" + ", ".join(f'"key_{index}": {record}' for index, record in enumerate(records)) + "}"
    else:
        text = f"[{', '.join(records)}]"
    token_ids = timer.info.encode(text.encode())
    runs = [timer.endstop(compile_constraint(timer.info, json_schema=schema), token_ids, _AMPLE) for _ in range(3)]
    tenth = len(token_ids) // 10
    early, late = (
        1e6 * np.median([np.mean(times[part]) for times in runs])
        for part in (slice(tenth, 2 * tenth), slice(9 * tenth, None))
    )
    return f"{late / early:.2f}x; {early:.0f} µs in the second tenth, {late:.0f} µs in the last"


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", default=_MODEL, help="for its vocabulary")
    args = parser.parse_args()
    timer, files = Timer(args.model), sorted(args.folder.glob("*.json"))
    for layout, style, num_spare in _RUNS:
        label = f"{layout} instances, json_style {style}, {num_spare} tokens to spare"
        print(f"{label}: {real_schemas(timer, files, layout, style, num_spare)}", flush=True)
    for name, schema in _LONG_SCHEMAS.items():
        print(f"100 KB of {name}, late against early: {long_document(timer, schema)}", flush=True)
