"""Perplexity on the native engine: what narrower storage costs, and a GGUF file's beside llama.cpp's own.

python -m benchmarks.perplexity
python -m benchmarks.perplexity --llama-perplexity PROGRAM --models FILE.gguf...
"""

import argparse
import asyncio
import math
import re
import statistics
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.engine import engine_for
from benchmarks.peers.workloads import prose_tokens
from benchmarks.server import MODELS
from endstop.models.checkpoint import Checkpoint
from endstop.models.tokenizers.loading import load_tokenizer
from endstop.protocol.messages import GenerationRequest, SamplingParams
from endstop.stages.engine_loader import usable_cores

_LENGTH = 512
_SETTINGS: list[dict[str, Any]] = [{}, {"kv_dtype": "float16"}, {"dtype": "int8"}, {"dtype": "int4"}]


async def _perplexity(model: str, passages: list[list[int]], settings: dict[str, Any], first: int = 0) -> float:
    """Scores the tokens that follow each passage's position `first`."""
    logprobs, sampling = [], SamplingParams(max_tokens=1, prompt_logprobs=0)
    async with engine_for(model, **settings) as engine:
        for passage in passages:
            async for chunk in engine.generate(GenerationRequest("benchmark", tuple(passage), sampling)):
                logprobs += [entry.logprob for entry in chunk.prompt_logprobs[first:]]
    return math.exp(-statistics.fmean(logprobs))


def _passages(tokens: list[int], count: int) -> list[list[int]]:
    return [tokens[start : start + _LENGTH] for start in range(0, len(tokens), _LENGTH)][:count]


def _compare_settings(model: str, tokenizer: Any, count: int) -> None:
    passages = _passages(prose_tokens(tokenizer), count)
    figures = [asyncio.run(_perplexity(model, passages, settings)) for settings in _SETTINGS]
    for settings, figure in zip(_SETTINGS, figures, strict=True):
        print(f"{model}, {settings or 'as stored'}: {figure:.3f} ({figure / figures[0] - 1:+.2%})")


def _compare_with_llama(program: Path, model: str, tokenizer: Any, count: int) -> None:
    """Each side tokenises the text itself, and scores the second half of each passage, as llama-perplexity does."""
    text = tokenizer.decode(prose_tokens(tokenizer), skip_special_tokens=True)
    with tempfile.NamedTemporaryFile("w", encoding="utf-8") as file:
        file.write(text)
        file.flush()
        flags = f"--ctx-size {_LENGTH} --chunks {count} --threads {usable_cores()} --no-escape".split()
        run = subprocess.run([program, "--model", model, "--file", file.name, *flags], capture_output=True, check=True)
    theirs = float(re.findall(rb"Final estimate: PPL = ([\d.]+)", run.stderr + run.stdout)[0])
    passages = _passages(tokenizer(text, verbose=False).input_ids, count)
    if tokenizer("").input_ids:  # it starts every passage with BOS
        passages = [[tokenizer.bos_token_id, *passage[1:]] for passage in passages]
    ours = asyncio.run(_perplexity(model, passages, {}, first=_LENGTH // 2))
    print(f"{Path(model).name}: {ours:.3f}, and {theirs:.3f} in llama.cpp ({ours / theirs - 1:+.2%})", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--passages", type=int, default=24)
    parser.add_argument("--llama-perplexity", type=Path, metavar="PROGRAM")
    args = parser.parse_args()
    for model in args.models:
        tokenizer = load_tokenizer(Checkpoint(model).metadata_folder())
        if args.llama_perplexity:
            _compare_with_llama(args.llama_perplexity, model, tokenizer, args.passages)
        else:
            _compare_settings(model, tokenizer, args.passages)
