"""Contenders with no server: Endstop's engine alone, and transformers, free or guided."""

import importlib
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import Any

import torch
import transformers

from benchmarks.engine import complete, engine_for
from benchmarks.load import Body, Run, Timing, run_clients
from benchmarks.peers.contender import POOL_TOKENS, Turn
from benchmarks.peers.workloads import SCHEMA

Guidance = Callable[[Any, Any], Callable[[], dict[str, Any]]]  # from a model and its tokenizer, options for a batch


@asynccontextmanager
async def engine_alone(prompt_lookup: bool, model: str) -> AsyncIterator[Turn]:
    args = {"prompt_lookup": prompt_lookup}
    async with engine_for(model, kv_cache_tokens=POOL_TOKENS, engine_args=args) as engine:
        yield Turn(partial(run_clients, partial(complete, engine)))


@asynccontextmanager
async def generate(guidance: Guidance | None, name: str) -> AsyncIterator[Turn]:
    """The concurrency is the batch size. A batch's requests all wait for its end, which is their first token too."""
    has_bfloat16 = any(has for feature, has in torch.cpu.get_capabilities().items() if feature.endswith("bf16"))
    dtype = torch.bfloat16 if has_bfloat16 else torch.float32  # whichever is faster on this CPU
    model: Any = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype)
    tokenizer = transformers.AutoTokenizer.from_pretrained(name, padding_side="left")
    new_options = guidance(model, tokenizer) if guidance else dict

    def complete_batch(batch: list[Body]) -> list[Timing]:
        start, max_tokens = time.perf_counter(), batch[0]["max_tokens"]
        prompts = [
            body.get("prompt")
            or tokenizer.apply_chat_template(body["messages"], add_generation_prompt=True)["input_ids"]
            for body in batch
        ]
        inputs = tokenizer.pad({"input_ids": prompts}, return_tensors="pt")
        options = new_options() | ({"min_new_tokens": max_tokens} if batch[0].get("ignore_eos") else {})
        outputs = model.generate(**inputs, do_sample=False, max_new_tokens=max_tokens, **options)
        seconds = time.perf_counter() - start
        replies = [row[row != tokenizer.eos_token_id] for row in outputs[:, inputs["input_ids"].shape[1] :]]
        return [Timing(seconds, seconds, len(ids), str(tokenizer.decode(ids))) for ids in replies]

    async def run(bodies: list[Body], concurrency: int) -> Run:
        """These are slow, and take as long over any prompt. So they get only the first half of the requests."""
        start, starts = time.perf_counter(), range(0, len(bodies) // 2 or 1, concurrency)
        timings = [timing for first in starts for timing in complete_batch(bodies[first : first + concurrency])]
        return Run(timings, time.perf_counter() - start)

    yield Turn(run)


def with_outlines(model: Any, tokenizer: Any) -> Callable[[], dict[str, Any]]:
    import outlines

    generator: Any = outlines.Generator(outlines.from_transformers(model, tokenizer), outlines.json_schema(SCHEMA))

    def options() -> dict[str, Any]:
        generator.logits_processor.reset()
        return {"logits_processor": transformers.LogitsProcessorList([generator.logits_processor])}

    return options


def with_format_enforcer(model: Any, tokenizer: Any) -> Callable[[], dict[str, Any]]:
    # It imports this class from where transformers 4 kept it.
    legacy: Any = importlib.import_module("transformers.tokenization_utils")
    legacy.PreTrainedTokenizerBase = transformers.PreTrainedTokenizerBase
    from lmformatenforcer import JsonSchemaParser
    from lmformatenforcer.integrations import transformers as enforcer

    data = enforcer.build_token_enforcer_tokenizer_data(tokenizer)
    allowed = enforcer.build_transformers_prefix_allowed_tokens_fn(data, JsonSchemaParser(SCHEMA))
    return lambda: {"prefix_allowed_tokens_fn": allowed}
