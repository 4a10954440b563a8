"""CUDA graphs. The engine's other tests on a GPU run through them too, since they are on by default."""

import logging
import random

import pytest
import torch
import transformers

from tests.engines.driving import complete_all, open_engine, request
from tests.tiny import reference_greedy, save_checkpoint, tiny_model

pytestmark = pytest.mark.gpu


@pytest.fixture
def replays(monkeypatch):
    graphs, replay = [], torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(torch.cuda.CUDAGraph, "replay", lambda graph: (graphs.append(graph), replay(graph)))
    return graphs


async def assert_greedy_is_right(folder, model, lengths, **options):
    """Returns the number of steps."""
    rng = random.Random(0)
    prompts = [rng.choices(range(3, 330), k=length) for length in lengths]
    with open_engine(folder, device="cuda", kv_cache_tokens=4096, **options) as engine:
        results = await complete_all(engine, [request(prompt, 3 + len(prompt) % 17) for prompt in prompts])
        num_steps = engine.stats().steps
    for prompt, result in zip(prompts, results, strict=True):
        assert list(result.token_ids) == reference_greedy(model, prompt, 3 + len(prompt) % 17)
    return num_steps


@pytest.mark.parametrize("fused", [True, False])
async def test_every_step_of_a_changing_batch_is_a_replay(fused, replays, tmp_path):
    model = tiny_model("llama")
    options = {"fused": fused, "max_num_batched_tokens": 100}
    num_steps = await assert_greedy_is_right(save_checkpoint(tmp_path, model), model, range(1, 200, 7), **options)
    assert len(replays) == num_steps
    assert len(set(replays)) > 4


async def test_a_step_too_long_for_any_graph_runs_eagerly(replays, tmp_path):
    model = tiny_model("llama", max_position_embeddings=1024)
    num_steps = await assert_greedy_is_right(save_checkpoint(tmp_path, model), model, [600])
    assert len(replays) == num_steps - 1


async def test_enforce_eager_captures_nothing(replays, tmp_path):
    model = tiny_model("llama")
    await assert_greedy_is_right(save_checkpoint(tmp_path, model), model, [5, 30], enforce_eager=True)
    assert replays == []


async def test_a_model_that_reads_values_back_runs_eagerly_and_says_so(replays, tmp_path, monkeypatch, caplog):
    forward = transformers.models.llama.modeling_llama.LlamaMLP.forward
    monkeypatch.setattr(
        transformers.models.llama.modeling_llama.LlamaMLP,
        "forward",
        lambda self, states: forward(self, states) if states.numel() + states.isinf().sum().item() else None,
    )
    model = tiny_model("llama")
    with caplog.at_level(logging.WARNING):
        await assert_greedy_is_right(save_checkpoint(tmp_path, model), model, [5, 30], fused=False)
    assert (replays, "waits for the GPU in mid-step" in caplog.text) == ([], True)
