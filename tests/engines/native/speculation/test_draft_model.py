"""A draft model on an engine whose step times are modelled."""

import asyncio
import random

import pytest
import torch

from endstop.engines.native.speculation.draft_checkpoint import DraftCheckpoint
from endstop.models.architecture import resolve_architecture
from endstop.protocol.errors import RequestError
from tests.engines.driving import complete, complete_all, idle_stats, open_engine, request
from tests.tiny import save_checkpoint, tiny_model

SAMPLED = {"temperature": 1.0, "seed": 4}
PENALISED = SAMPLED | {"top_p": 0.9, "frequency_penalty": 1.5, "repetition_penalty": 1.5, "logit_bias": {9: 3.0}}


def drafting(target, draft, count=4, **options):
    checkpoint = DraftCheckpoint(draft, resolve_architecture(draft), count)
    return open_engine(target, prompt_lookup=False, draft=checkpoint, **options)


def save_relative(folder, noise, **settings):
    """The tiny model with noise in its weights, so that it agrees with the original only in part."""
    model = tiny_model("llama", vocab_size=600, **settings)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * noise)
    return save_checkpoint(folder, model)


@pytest.fixture(scope="module")
def relative(tmp_path_factory):
    return save_relative(tmp_path_factory.mktemp("relative"), 0.015)


@pytest.mark.parametrize("sampling", [{}, SAMPLED, PENALISED, {"logprobs": 2, "prompt_logprobs": 0}])
async def test_a_model_that_drafts_for_itself_is_always_right(tiny_folder, plain, machine, sampling):
    """With random numbers or penalties of its own, it would be wrong most of the time."""
    wanted = request([5, 6, 7], 61, **sampling)
    with drafting(tiny_folder, tiny_folder, page_size=4) as engine:
        machine.reset()
        assert await complete(engine, wanted) == await complete(plain, wanted)
    assert sum(machine.steps) == 3 + 60  # no row was wasted
    assert machine.steps[-9:-1] == [5] * 8
    assert sum(machine.draft_steps) < 3 + 61  # no token is computed twice


@pytest.mark.parametrize("options", [{}, {"prefix_cache": False}, {"fused": False}])
async def test_the_tokens_are_plain_decodings_through_wrong_guesses_and_preemptions(
    tiny_folder, relative, plain, machine, options
):
    machine.free_rows, rng = 64, random.Random(0)
    stem = rng.choices(range(330), k=12)
    samplings = [{}, SAMPLED, PENALISED] * 2
    requests = [request([*stem, seed], 60, **each | {"seed": seed}) for seed, each in enumerate(samplings)]
    expected = [each.token_ids for each in await complete_all(plain, requests)]
    with drafting(tiny_folder, relative, page_size=4, kv_cache_tokens=160, **options) as engine:
        machine.reset()
        assert [each.token_ids for each in await complete_all(engine, requests)] == expected
        assert engine.stats().preemptions > 0
        machine.reset()
        assert (await complete(engine, requests[1])).token_ids == expected[1]
        assert len(machine.steps) < 40
        assert engine._core._speculator._model_drafter.model._cache.stats().used == 0


async def test_a_draft_model_that_guesses_badly_is_all_but_dropped(tiny_folder, tmp_path, machine):
    machine.free_rows, machine.draft_share = 4, 0.2
    with drafting(tiny_folder, save_relative(tmp_path, 1.0)) as engine:
        machine.reset()
        await complete(engine, request([5, 6, 7], 200))
    assert 0 < len(machine.draft_steps) < 30
    assert machine.total_s < 1.05 * 200 * machine.seconds(1)


async def test_a_draft_model_that_had_lost_is_taken_up_again(tiny_folder, machine, monkeypatch):
    machine.free_rows, machine.draft_share = 4, 0.1
    with drafting(tiny_folder, tiny_folder) as engine:
        runner = engine._core._speculator._model_drafter.model._runner
        with monkeypatch.context() as patch:
            patch.setattr(runner, "run", lambda *args, run=runner.run: -run(*args))
            await complete(engine, request([5, 6, 7], 200))
        assert len(machine.draft_steps) < 100
        for _ in range(3):
            machine.reset()
            await complete(engine, request([8, 9], 200))
    assert len(machine.steps) < 70


@pytest.mark.parametrize(("num_clients", "max_tokens", "is_used"), [(1, 4, False), (12, 30, False), (1, 50, True)])
async def test_a_long_prompt_is_computed_again_only_if_drafts_would_repay_that(
    tiny_folder, machine, num_clients, max_tokens, is_used
):
    machine.free_rows, machine.draft_share = 4, 0.1
    with drafting(tiny_folder, tiny_folder, kv_cache_tokens=4096, max_num_batched_tokens=4096) as engine:
        machine.reset()
        await complete_all(engine, [request(range(first, first + 200), max_tokens) for first in range(num_clients)])
    assert (sum(machine.draft_steps) > 0) == is_used


async def test_the_draft_model_catches_up_in_chunks_and_stops_at_its_own_context(tiny_folder, tmp_path, plain, machine):
    short, wanted = save_relative(tmp_path, 0, max_position_embeddings=128), request(range(90), 70)
    with drafting(tiny_folder, short, max_num_batched_tokens=32) as engine:
        machine.reset()
        assert (await complete(engine, wanted)).token_ids == (await complete(plain, wanted)).token_ids
    assert machine.draft_steps[:2] == [32, 32]
    assert 5 in machine.steps
    assert machine.steps[-25:] == [1] * 25


async def test_a_fault_or_an_abort_spares_the_others_and_frees_the_draft_models_pages(tiny_folder, plain):
    spared = request([1], 30)
    with drafting(tiny_folder, tiny_folder) as engine:
        stream = engine.generate(request([2], 250))
        await anext(stream), await anext(stream)
        await stream.aclose()
        doomed = request([1], 5, logit_bias={5: float("nan")})
        results = await asyncio.gather(complete(engine, doomed), complete(engine, spared), return_exceptions=True)
        await idle_stats(engine)
        assert engine._core._speculator._model_drafter.model._cache.stats().used == 0
    assert isinstance(results[0], RequestError)
    assert results[1].token_ids == (await complete(plain, spared)).token_ids
