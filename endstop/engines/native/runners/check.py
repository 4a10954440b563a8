"""Checks at load that a model gives the same logits over the paged KV pool as it does in plain transformers.

An architecture that mixes tokens outside attention (convolutions, recurrences) or takes positions from a mask runs on a
packed batch without complaint, and is wrong.
"""

from itertools import pairwise
from typing import Any

import numpy as np
import torch

from endstop.engines.native.batch import Batch, Floats, Span
from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.runners.general import GeneralRunner
from endstop.engines.native.runners.interface import Runner
from endstop.engines.native.sequence import Sequence
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import GenerationRequest, SamplingParams

_PAGE_SIZE = 4
_STEPS = [[(0, 7), (0, 3)], [(7, 8), (3, 11)], [(8, 12), (11, 12)]]  # two sequences' spans: prefill beside decode
_LENGTH = 12
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.1}
_KNOWN_LAYER_TYPES = {"full_attention", "sliding_attention"}


def checked_general_runner(model: Any) -> GeneralRunner:
    """Returns a `GeneralRunner` for the model. Raises `ConfigError` unless its logits match transformers' own."""
    subject, config = "The native engine", model.config.get_text_config()
    # A short probe cannot tell, say, chunked attention from full attention.
    if unknown := set(getattr(config, "layer_types", None) or ()) - _KNOWN_LAYER_TYPES:
        raise ConfigError(f"{_refusal(subject, model)}: it has {' and '.join(sorted(unknown))} layers.")
    expected = _eager_logits(model)
    try:
        runner = GeneralRunner(model)
    except Exception as error:
        raise ConfigError(f"{_refusal(subject, model)} over a paged KV cache: {error}.") from error
    _check_logits(runner, model, expected, subject)
    return runner


def check_fused_runner(runner: Runner, model: Any) -> None:
    """Raises `ConfigError` unless a fused runner gives the logits of the transformers model that it was made from."""
    _check_logits(runner, model, _eager_logits(model), "The fused path", "Set engine_args.fused to false.")


def _eager_logits(model: Any) -> Floats:
    """Returns the logits of the probe's prompts in plain transformers."""
    try:
        model.set_attn_implementation("eager")  # the only one that applies softcaps and sinks
        with torch.inference_mode():
            logits = model(torch.tensor(_prompts(model), device=model.device), use_cache=False).logits
    except Exception as error:
        refusal = _refusal("The native engine", model)
        raise ConfigError(f"{refusal}: it fails in transformers itself: {error}.") from error
    return np.asarray(logits.float().cpu())


def _check_logits(runner: Runner, model: Any, expected: Floats, subject: str, remedy: str = "") -> None:
    """Raises `ConfigError` unless the runner gives the model's `_eager_logits`."""
    refusal = _refusal(subject, model)
    try:
        actual = paged_logits(runner, _prompts(model), model.device)
    except Exception as error:
        raise ConfigError(f"{refusal} over a paged KV cache: {error}. {remedy}".strip()) from error
    difference = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not difference <= _TOLERANCE[runner.kv_layout.dtype]:
        cause = f"over a paged KV cache its logits are {difference:.1%} off transformers' own"
        raise ConfigError(f"{refusal}: {cause}. {remedy}".strip())


def check_agreement(runner: Runner, reference: Runner, pool: PageAllocator) -> None:
    """Raises `RuntimeError` unless two runners give the same logits, in prefill and decoding, over an unused pool."""
    length = min(_LENGTH, pool.num_slots)
    sequence = Sequence(GenerationRequest("check", tuple(range(length)), SamplingParams(1, prompt_logprobs=0)))
    sequence.pages = list(range(-(-length // pool.page_size)))
    bounds = [(start, end) for start, end in pairwise([0, max(0, length - 2), length - 1, length]) if start < end]
    batches = [Batch.pack([Span(sequence, *each)], pool.page_size) for each in bounds]
    actual, expected = (np.concatenate([each.run(batch, pool) for batch in batches]) for each in (runner, reference))
    difference = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
    if not difference <= _TOLERANCE[pool.layout.dtype]:
        raise RuntimeError(f"their logits are {difference:.1%} off")


def _refusal(subject: str, model: Any) -> str:
    return f"{subject} cannot serve {type(model).__name__}"


def _prompts(model: Any) -> list[list[int]]:
    return list(
        np.random.default_rng(0).integers(model.config.get_text_config().vocab_size, size=(2, _LENGTH)).tolist()
    )


def paged_logits(runner: Runner, prompts: list[list[int]], device: torch.device) -> Floats:
    """Returns two 12-token prompts' logits, [2, positions, vocabulary], run in uneven chunks over interleaved pages."""
    pool = PageAllocator(runner.kv_layout, 2 * _LENGTH // _PAGE_SIZE, _PAGE_SIZE, device)
    pages = pool.allocate(pool.num_pages)
    sampling = SamplingParams(max_tokens=1, prompt_logprobs=0)  # asks for the logits of every position
    sequences = [Sequence(GenerationRequest("check", tuple(prompt), sampling)) for prompt in prompts]
    sequences[0].pages, sequences[1].pages = pages[::-2], pages[::2]
    first, second = [], []
    for step in _STEPS:
        spans = [Span(sequence, *bounds) for sequence, bounds in zip(sequences, step, strict=True)]
        logits = runner.run(Batch.pack(spans, _PAGE_SIZE), pool)
        first.append(logits[: spans[0].end - spans[0].start])
        second.append(logits[spans[0].end - spans[0].start :])
    return np.stack([np.concatenate(first), np.concatenate(second)])
