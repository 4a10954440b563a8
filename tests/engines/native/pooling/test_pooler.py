"""Tiny checkpoints of every shape, beside sentence-transformers and transformers."""

import asyncio
import contextlib
import json
import threading

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from endstop.engines.native.loader import NativeOptions, load_pooler
from endstop.engines.native.pooling.batching import choose_batch
from endstop.engines.native.pooling.model import PoolingModel
from endstop.models.architecture import resolve_architecture
from endstop.protocol.errors import ConfigError
from endstop.protocol.messages import EncodedInput, PoolingRequest
from tests.local import serving
from tests.tiny import save_checkpoint, sentencepiece_tokenizer, tiny_model

ROWS = [(1, 7), (1, *range(20, 60)), (1, 9, 9, 0), (1, 5, 6, 2), (1,)]


def open_pooler(folder, *task, **options):
    architecture = resolve_architecture(folder, *task)
    return contextlib.closing(load_pooler(folder, architecture, 330, NativeOptions(device="cpu", **options)))


def ask(pooler, rows):
    return pooler.pool(PoolingRequest("test", tuple(EncodedInput(tuple(row)) for row in rows)))


def save_encoder(folder, *modules, **settings):
    tokenizer = sentencepiece_tokenizer()
    tokenizer.pad_token = "<unk>"
    base = save_checkpoint(folder / "base", tiny_model("bert", head=transformers.AutoModel), tokenizer)
    model = SentenceTransformer(modules=[Transformer(str(base)), *modules], device="cpu", **settings)
    model.save(str(folder / "model"), create_model_card=False)
    return folder / "model", model


@pytest.mark.parametrize("mode", [*Pooling.POOLING_MODES, ("max", "cls")])
async def test_every_pooling_mode_is_sentence_transformers(mode, tmp_path):
    folder, reference = save_encoder(tmp_path, Pooling(48, mode))
    texts = ["one", "hello world " * 9, "two three"]
    with open_pooler(folder) as pooler:
        vectors = await ask(pooler, reference.tokenizer(texts)["input_ids"])
    np.testing.assert_allclose(vectors, reference.encode(texts), atol=1e-4)


async def test_dense_layers_and_a_default_prompt_apply_in_order(tmp_path):
    layers = [Dense(48, 20, use_residual=True), Normalize(), Dense(20, 8, False, torch.nn.GELU())]
    folder, reference = save_encoder(tmp_path, Pooling(48), *layers, prompts={"q": "four: "}, default_prompt_name="q")
    async with serving(folder, tmp_path / "cache") as model:
        np.testing.assert_allclose(await model.embed(["one", "a b"]), reference.encode(["one", "a b"]), atol=1e-4)
        np.testing.assert_allclose(await model.embed("one", dimensions=3), reference.encode(["one"])[:, :3], atol=1e-4)


async def test_a_request_chooses_one_of_the_checkpoints_prompts(tmp_path):
    folder, reference = save_encoder(tmp_path, Pooling(48), prompts={"query": "four: ", "document": "five: "})
    async with serving(folder, tmp_path / "cache") as model:
        for fields, name in (({"prompt_name": "query"}, "query"), ({"input_type": "search_document"}, "document")):
            expected = reference.encode(["one"], prompt_name=name)
            np.testing.assert_allclose(await model.embed("one", **fields), expected, atol=1e-4)


@pytest.mark.parametrize(("model_type", "num_heads"), [("bert", 1), ("roberta", 4), ("xlm-roberta", 2)])
async def test_a_fused_encoder_gives_transformers_states_whatever_is_in_its_batch(model_type, num_heads, tmp_path):
    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_attention_heads": num_heads}
    model = tiny_model(model_type, head=transformers.AutoModel, **sizes)
    rows = [*ROWS, tuple(range(3, 200))]
    with open_pooler(save_checkpoint(tmp_path, model), threads=2) as pooler:
        assert type(pooler._model._model.encoder).__name__ == "FusedEncoder"
        together = await ask(pooler, rows)
        alone = [(await ask(pooler, [row]))[0] for row in rows]
    with torch.no_grad():
        means = torch.cat([model(torch.tensor([row])).last_hidden_state.mean(1) for row in rows])
    np.testing.assert_allclose(together, torch.nn.functional.normalize(means), atol=1e-5)
    np.testing.assert_allclose(together, alone, atol=1e-6)


def test_a_module_that_would_be_skipped_is_refused(tmp_path):
    folder, _ = save_encoder(tmp_path, Pooling(48))
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"path": "2_Own", "type": "own.Normalize"}]))
    with pytest.raises(ConfigError, match=r"it has a own\.Normalize at '2_Own'"):
        resolve_architecture(folder)


@pytest.mark.parametrize("model_type", ["llama", "gpt2"])
@pytest.mark.parametrize("pooling", [None, "mean", "cls"])
async def test_a_converted_decoder_pools_its_hidden_states_and_has_no_head(model_type, pooling, tmp_path):
    model = tiny_model(model_type, tie_word_embeddings=False)
    with open_pooler(save_checkpoint(tmp_path, model), "embed", pooling) as pooler:
        vectors = await ask(pooler, ROWS)
        assert pooler._model._model.num_parameters() == model.num_parameters() - model.lm_head.weight.numel()
    for row, vector in zip(ROWS, vectors, strict=True):
        states = model.base_model(torch.tensor([row])).last_hidden_state[0].detach()
        expected = {None: states[-1], "mean": states.mean(0), "cls": states[0]}[pooling]
        np.testing.assert_allclose(vector, expected / expected.norm(), atol=1e-4)


@pytest.mark.parametrize(("model_type", "pad_id"), [("llama", None), ("llama", 0), ("roberta", 0), ("distilbert", 0)])
async def test_a_classifiers_logits_do_not_depend_on_padding(model_type, pad_id, tmp_path):
    model = tiny_model(model_type, head=transformers.AutoModelForSequenceClassification, pad_token_id=pad_id)
    with open_pooler(save_checkpoint(tmp_path, model)) as pooler:
        rows = [*ROWS, [5] * pooler.max_length]
        logits = await ask(pooler, rows)
    np.testing.assert_allclose(logits, [model(torch.tensor([row])).logits[0].detach() for row in rows], atol=1e-3)


@pytest.fixture
def held(tiny_folder, monkeypatch):
    """A pooler whose steps wait for `go`, and the batches that it has run."""
    run, go, batches = PoolingModel.run, threading.Event(), []

    def recorded(self, inputs):
        go.wait()
        batches.append([each.token_ids for each in inputs])
        return run(self, inputs) if (13,) not in batches[-1] else 1 / 0

    with open_pooler(tiny_folder, "embed", max_num_batched_tokens=200) as pooler:
        monkeypatch.setattr(PoolingModel, "run", recorded)
        yield pooler, go, batches
        go.set()


async def queued(pooler, requests):
    tasks = [asyncio.create_task(ask(pooler, [[1]]))]
    while not pooler.stats().running:  # noqa: ASYNC110
        await asyncio.sleep(0.001)
    tasks += [asyncio.create_task(ask(pooler, rows)) for rows in requests]
    await asyncio.sleep(0)
    return tasks[1:]


async def test_requests_share_batches_by_length_under_the_budget(held):
    pooler, go, batches = held
    tasks = await queued(pooler, [[[client] * 3, [client] * 90] for client in range(4)])
    go.set()
    await asyncio.gather(*tasks)
    assert [[(row[0], len(row)) for row in batch] for batch in batches[1:]] == [
        [(0, 3), (1, 3), (2, 3), (3, 3)],
        [(0, 90), (1, 90)],
        [(2, 90), (3, 90)],
    ]


async def test_a_fault_or_a_cancellation_spares_the_other_requests(held):
    pooler, go, batches = held
    sound, faulty, abandoned = await queued(pooler, [[[12]], [[13]], [[14]]])
    abandoned.cancel()
    await asyncio.wait([abandoned])
    go.set()
    vectors, error = await asyncio.gather(sound, faulty, return_exceptions=True)
    assert (vectors.shape, error.status) == ((1, 48), 500)
    assert not any((14,) in batch for batch in batches)


@given(st.lists(st.integers(1, 600), min_size=1, max_size=200), st.integers(1, 4000))
def test_a_batch_has_the_oldest_input_and_keeps_to_the_budget(lengths, budget):
    batch = choose_batch(lengths, budget)
    size = len(batch) * max(lengths[index] for index in batch)
    assert (batch[0], len(set(batch))) == (0, len(batch))
    assert size <= budget or batch == [0]
    assert sum(lengths[index] for index in batch) >= 0.9 * size - 48
