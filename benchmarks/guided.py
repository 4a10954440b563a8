"""Guided output beside free text through HTTP, and what a new schema adds to the first token.

python -m benchmarks.guided [--schemas FOLDER]
"""

import argparse
import asyncio
import json
import statistics
import tempfile
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks.extraction import people
from benchmarks.load import Body, Run, free_text, percentile_of, random_prompts, run_load
from benchmarks.server import SMALL_MODEL, endstop_serve

_TOKENS = 64  # in a prompt, and the budget of a reply
_STRING, _INTEGER, _BOOLEAN = {"type": "string"}, {"type": "integer"}, {"type": "boolean"}
_YEARS = _INTEGER | {"minimum": 0, "maximum": 120}  # unbounded, a small model writes zeros until the budget ends


def _record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


_REVIEW = _record(criteria={"type": "array", "items": _STRING, "minItems": 1}, response=_STRING)
_PERSON = _record(name=_STRING | {"minLength": 2, "maxLength": 5}, age=_INTEGER)
_EIGHT_FIELDS = _record(
    first_name=_STRING,
    last_name=_STRING,
    age=_YEARS,
    occupation=_STRING,
    is_retired=_BOOLEAN,
    has_children=_BOOLEAN,
    marital_status={"enum": ["single", "married", "unknown"]},
    years_of_experience=_YEARS,
)


async def _pair(url: str, model: str, schema: Any, count: int, concurrency: int, temperature: float) -> tuple[Run, Run]:
    """A guided run, and a free one with replies of the same lengths. No prompt is in the prefix cache."""
    sampling = {"temperature": temperature}
    guided_fields = sampling | {"guided_json": schema, "ignore_eos": False}
    guided = await run_load(
        url,
        [free_text(model, prompt, _TOKENS) | guided_fields for prompt in random_prompts(count, _TOKENS)],
        concurrency,
    )
    prompts = zip(random_prompts(count, _TOKENS), guided.timings, strict=True)
    free = await run_load(
        url, [free_text(model, prompt, like.num_tokens) | sampling for prompt, like in prompts], concurrency
    )
    for timing in guided.timings:
        jsonschema.validate(json.loads(timing.text), schema)
    return guided, free


async def _throughput(url: str, model: str, repeats: int) -> None:
    for name, schema in {"review": _REVIEW, "person": _PERSON}.items():
        await _pair(url, model, schema, 2, 2, 1)  # warm-up
        for temperature in (0, 1):
            for concurrency, count in ((1, 3), (16, 32)):
                pairs = [await _pair(url, model, schema, count, concurrency, temperature) for _ in range(repeats)]
                ratio = statistics.median(guided.tokens_per_s / free.tokens_per_s for guided, free in pairs)
                rate = statistics.median(guided.tokens_per_s for guided, _ in pairs)
                print(
                    f"{name}, temperature {temperature}, concurrency {concurrency}: {rate:.0f} tokens/s, {ratio:.2f}x"
                )


async def _decoding(url: str, model: str) -> None:
    """The time for a whole reply, with its prompt already in the prefix cache."""
    ratios = []
    for *_, text in people()[::3]:
        messages = [{"role": "user", "content": f"{text}\n\nDescribe this person in JSON."}]
        body: Body = {"model": model, "messages": messages, "temperature": 0, "show_schema": False}
        await run_load(url, [body | {"max_tokens": 1}], 1)
        (guided,) = (await run_load(url, [body | {"max_tokens": 200, "guided_json": _EIGHT_FIELDS}], 1)).timings
        (free,) = (await run_load(url, [body | {"max_tokens": guided.num_tokens, "ignore_eos": True}], 1)).timings
        ratios.append(free.total_s / guided.total_s)
    print(f"decoding a record of eight fields: {statistics.median(ratios):.2f}x free text")


async def _new_schemas(url: str, model: str, schemas: list[Any]) -> None:
    added_ms = []
    for schema in schemas:
        body = free_text(model, [1000], 1) | {
            "guided_json": schema,
            "on_budget": "truncate",
        }
        try:
            cold, warm = (await run_load(url, [body, body], 1)).timings
        except RuntimeError:  # refused
            continue
        added_ms.append(1000 * (cold.total_s - warm.total_s))
    p50, p99 = (percentile_of(added_ms, percentile) for percentile in (50, 99))
    print(f"a new schema's first request, beyond its second: p50 {p50:.1f} ms, p99 {p99:.1f} ms")


async def _main(url: str, args: argparse.Namespace) -> None:
    await _throughput(url, args.model, args.repeats)
    await _decoding(url, args.model)
    if args.schemas:
        paths = sorted(args.schemas.glob("*.json"))
        await _new_schemas(url, args.model, [json.loads(path.read_bytes())["schema"] for path in paths])


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--schemas", type=Path, help="a folder as for benchmarks.schemas")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, endstop_serve(Path(folder), args.model) as server:
        asyncio.run(_main(f"{server.url}/v1", args))
