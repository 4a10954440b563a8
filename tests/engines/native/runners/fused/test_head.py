"""Under a narrow mask only part of the LM head is computed, and that changes no token."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch

from endstop.engines.native.batch import Batch, Span
from endstop.engines.native.generation import Generation
from endstop.engines.native.kv.allocator import PageAllocator
from endstop.engines.native.loader import NativeOptions, load_runner
from endstop.engines.native.runners.fused.head import PanelHead
from endstop.engines.native.sequence import Sequence
from endstop.models.architecture import resolve_architecture
from endstop.protocol.constraints import Constraint
from tests.engines.driving import complete, request
from tests.local import serving
from tests.tiny import save_checkpoint, tiny_model

CPU = torch.device("cpu")
PERSON = {
    "type": "object",
    "properties": {"age": {"type": "integer"}, "sizes": {"type": "array", "items": {"enum": ["S", "M", "L"]}}},
    "required": ["age", "sizes"],
}
CONSTRAINTS = [Constraint("regex", r"[0-9]{4}-[0-9]{2}"), Constraint("schema", json.dumps(PERSON))]


@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_the_allowed_logits_are_the_whole_heads_to_the_bit(dtype, tmp_path):
    folder = save_checkpoint(tmp_path, tiny_model("granite", vocab_size=1001, logits_scaling=4.0))
    runner, _ = load_runner(folder, resolve_architecture(folder), CPU, NativeOptions(dtype=dtype, threads=2))
    pool, sequence = PageAllocator(runner.kv_layout, 1, 16, CPU), Sequence(request(range(5, 12), 1, prompt_logprobs=0))
    sequence.pages = [0]
    batch = Batch.pack([Span(sequence, 0, 7)], 16)
    expected, logits = runner.run(batch, pool), runner.run_lazily(batch, pool)[2:]
    for allowed in ([0], [1000], [31, 32, 64, 500, 999]):
        mask = np.isin(np.arange(1001), allowed)
        assert logits.under(3, mask)[mask].tolist() == expected[5, mask].tolist()
    assert not logits.is_computed
    assert logits.under(1, np.arange(1001) % 8 == 0).tolist() == expected[3].tolist()
    assert logits.is_computed
    runner.close()


async def test_guided_replies_are_the_same_and_most_steps_skip_the_head(small_folder, shared_cache, monkeypatch):
    calls, all_logits = [], PanelHead.all_logits
    monkeypatch.setattr(PanelHead, "all_logits", lambda head: calls.append(head) or all_logits(head))
    samplings = [{}, {"temperature": 1.0, "seed": 1, "repetition_penalty": 1.3}, {"temperature": 1.5, "top_k": 3}]
    requests = [
        replace(request(range(500, 510), 20, stop_token_ids=frozenset({2}), **sampling), constraint=constraint)
        for constraint in CONSTRAINTS
        for sampling in samplings
    ]
    async with serving(small_folder, shared_cache, kv_cache_tokens=256) as local:
        lazily = [await complete(local.engine, each) for each in requests]
        assert len(calls) < local.engine.stats().steps / 2
        monkeypatch.setattr(Generation, "needs_only_allowed_logits", False)
        wholly = [await complete(local.engine, each) for each in requests]
    assert [(each.token_ids, each.closed_at) for each in lazily] == [
        (each.token_ids, each.closed_at) for each in wholly
    ]
