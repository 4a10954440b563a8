"""Whether the model still writes the later fields when the budget cuts a long first one.

python -m benchmarks.extraction

The 50 texts are put together from the lists below, so each one's name and age are known.
"""

import argparse
import asyncio
import json
import random
import tempfile
from pathlib import Path
from typing import Any

import jsonschema

from benchmarks.load import Body, Timing, run_load
from benchmarks.server import SMALL_MODEL, endstop_serve

SCHEMA = {
    "type": "object",
    "properties": {"summary": {"type": "string"}, "name": {"type": "string"}, "age": {"type": "integer"}},
    "required": ["summary", "name", "age"],
    "additionalProperties": False,
}
_GIVEN = ["Amara", "Bartholomew", "Chen", "Dolores", "Emeka", "Freya", "Giovanni", "Hannah", "Imran", "Josefina"]
_FAMILY = ["Okafor", "Lindqvist", "Smith", "Villanueva", "Kowalczyk"]
_JOBS = ["a harbour pilot", "a beekeeper", "a night nurse", "a piano tuner", "a bridge inspector", "a map maker"]
_EVENTS = [
    "moved to a small town in the hills after a flood took the family home",
    "spent two winters restoring a wooden boat that had been left to rot",
    "started a free evening school in the back room of the local library",
    "walked the whole length of the coast to raise money for a hospital",
    "was given a medal by the mayor for pulling a child out of the river",
    "wrote a book of recipes collected from the oldest people in the valley",
]
_OPENINGS = ["{name}, {age}, is {job}.", "{name} is {job} and is {age} years old.", "At {age}, {name} works as {job}."]
_AMPLE = 400


def people() -> list[tuple[str, int, str]]:
    """Each with a name, an age and a text."""
    rng, found = random.Random(0), []
    for given in _GIVEN:
        for family in _FAMILY:
            name, age = f"{given} {family}", rng.randrange(19, 95)
            opening = rng.choice(_OPENINGS).format(name=name, age=age, job=rng.choice(_JOBS))
            found.append((name, age, " ".join([opening, *(f"{given} {event}." for event in rng.sample(_EVENTS, 3))])))
    return found


async def _extract(url: str, model: str, text: str, budget: int) -> Timing:
    task = "Reply in JSON with a detailed summary of the text, then the person's full name, then the person's age."
    messages = [{"role": "user", "content": f"{text}\n\n{task}"}]
    body: Body = {"model": model, "messages": messages, "max_tokens": budget, "temperature": 0, "guided_json": SCHEMA}
    return (await run_load(url, [body], 1)).timings[0]


async def _main(url: str, model: str, budgets: list[int]) -> None:
    ample: list[Any] = []
    for budget in (_AMPLE, *budgets):
        timings = await asyncio.gather(*(_extract(url, model, text, budget) for *_, text in people()))
        documents = [json.loads(timing.text) for timing in timings]
        ample = ample or documents
        for document in documents:
            jsonschema.validate(document, SCHEMA)
        num_cut = sum(len(each["summary"]) < len(full["summary"]) for each, full in zip(documents, ample, strict=True))
        marks = [
            (each["name"] == name, each["age"] == age) for each, (name, age, _) in zip(documents, people(), strict=True)
        ]
        names, ages = map(sum, zip(*marks, strict=True))
        both = sum(map(all, marks))
        print(f"max_tokens {budget}: summaries cut {num_cut}, right names {names}, ages {ages}, both {both}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--budgets", type=int, nargs="+", default=[48, 40, 32])
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder, endstop_serve(Path(folder), args.model) as server:
        asyncio.run(_main(f"{server.url}/v1", args.model, args.budgets))
