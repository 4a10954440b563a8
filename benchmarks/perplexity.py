"""What int8 weights and a float16 pool cost in perplexity, on the native engine.

python -m benchmarks.perplexity
"""

import argparse
import asyncio
import math
import statistics
from typing import Any

from transformers import AutoTokenizer

from benchmarks.engine import engine_for
from benchmarks.peers.workloads import prose_tokens
from benchmarks.server import MODELS
from endstop.protocol.messages import GenerationRequest, SamplingParams

_LENGTH = 512
_SETTINGS: list[dict[str, Any]] = [{}, {"kv_dtype": "float16"}, {"dtype": "int8"}]


async def _perplexity(model: str, passages: list[list[int]], settings: dict[str, Any]) -> float:
    logprobs, sampling = [], SamplingParams(max_tokens=1, prompt_logprobs=0)
    async with engine_for(model, **settings) as engine:
        for passage in passages:
            async for chunk in engine.generate(GenerationRequest("benchmark", tuple(passage), sampling)):
                logprobs += [entry.logprob for entry in chunk.prompt_logprobs]
    return math.exp(-statistics.fmean(logprobs))


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--passages", type=int, default=24)
    args = parser.parse_args()
    for model in args.models:
        tokens = prose_tokens(AutoTokenizer.from_pretrained(model))
        passages = [tokens[start : start + _LENGTH] for start in range(0, len(tokens), _LENGTH)][: args.passages]
        figures = [asyncio.run(_perplexity(model, passages, settings)) for settings in _SETTINGS]
        for settings, figure in zip(_SETTINGS, figures, strict=True):
            print(f"{model}, {settings or 'as stored'}: {figure:.3f} ({figure / figures[0] - 1:+.2%})")
