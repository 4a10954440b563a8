"""How much of its speed a plain stream keeps beside a request whose guide is as slow as we know how to make it.

python -m benchmarks.gpu_pace.neighbours --engine native|vllm

The native engine runs a real model. vLLM has the stand-in worker, at 10 ms a step.
"""

import argparse
import asyncio
import contextlib
import tempfile
from collections import Counter
from pathlib import Path
from typing import Any

from benchmarks.engine import complete, engine_for
from benchmarks.gpu_pace.checkpoint import STEP_FILE, make_stand_in_importable, write_checkpoint
from benchmarks.gpu_pace.servers import STAND_IN_ARGS, STAND_IN_PAGE
from benchmarks.load import free_text, random_prompts
from benchmarks.server import SMALL_MODEL
from endstop.engines.interface import Engine
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import RequestError
from endstop.protocol.messages import GenerationRequest, SamplingParams

_PLAIN_TOKENS = 300
_BUDGET = 8000
_CLOSED = {"properties": {"a": {"type": "integer"}}, "required": ["a"], "additionalProperties": False}


def _unique(item: Any, count: int) -> Any:
    return {"type": "array", "items": item, "uniqueItems": True, "minItems": count}


def _tagged(index: int) -> Any:
    return {"type": "object", "properties": {f"k{index}": {"type": "integer"}}, "minProperties": 3}


SCHEMAS = {
    "an ordinary array of strings": {"type": "array", "items": {"type": "string"}, "minItems": 150},
    "150 unique strings": _unique({"type": "string"}, 150),
    "1,200 unique integers": _unique({"type": "integer"}, 1200),
    "500 unique objects": _unique(_CLOSED, 500),
    "anyOf 300 open objects": {"type": "array", "items": {"anyOf": [*map(_tagged, range(300))]}, "minItems": 50},
    "a pattern with a million states": {"type": "string", "pattern": "^.*[a-m].{20}$", "minLength": 2000},
}


async def _speed(engine: Engine) -> float:
    timing = await complete(engine, free_text("", random_prompts(1, 16)[0], _PLAIN_TOKENS))
    return (timing.num_tokens - 1) / (timing.total_s - timing.first_token_s)


async def _keep_asking(engine: Engine, schema: Any, has_begun: asyncio.Event, counts: Counter[str]) -> None:
    constraint = Constraint.of("schema", schema, "schema")
    while True:
        request = GenerationRequest("slow", (1000, 1001), SamplingParams(_BUDGET), constraint=constraint)
        try:
            async for chunk in engine.generate(request):
                counts["tokens"] += len(chunk.token_ids)
                has_begun.set()
        except RequestError as error:
            if not has_begun.is_set() and error.code != "constraint_too_slow":
                raise
            has_begun.set()
            counts[error.code or error.message] += 1


async def _compare(engine: Engine) -> None:
    await _speed(engine)
    for name, schema in SCHEMAS.items():
        alone, has_begun, counts = await _speed(engine), asyncio.Event(), Counter[str]()
        async with asyncio.TaskGroup() as tasks:
            neighbour = tasks.create_task(_keep_asking(engine, schema, has_begun, counts))
            await has_begun.wait()
            beside = await _speed(engine)
            neighbour.cancel()
        print(
            f"beside {name}: {beside / alone:.2f}x of {alone:.0f} tokens/s; the neighbour got {dict(counts)}",
            flush=True,
        )


async def _main(engine_name: str) -> None:
    async with contextlib.AsyncExitStack() as stack:
        model = SMALL_MODEL
        settings: dict[str, Any] = {"engine_args": {"prompt_lookup": False}}  # whose luck would vary from run to run
        if engine_name == "vllm":
            make_stand_in_importable()
            folder = write_checkpoint(Path(stack.enter_context(tempfile.TemporaryDirectory())), ["Hello."])
            (folder / STEP_FILE).write_text("10")
            model, settings = (
                str(folder),
                {"dtype": "float32", "page_size": STAND_IN_PAGE, "engine_args": STAND_IN_ARGS},
            )
        await _compare(await stack.enter_async_context(engine_for(model, engine=engine_name, **settings)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--engine", choices=["native", "vllm"], default="native")
    asyncio.run(_main(parser.parse_args().engine))
