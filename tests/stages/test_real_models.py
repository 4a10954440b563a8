"""Published pooling and vision models on both engines, beside sentence-transformers and transformers."""

import asyncio
import json

import jsonschema
import numpy as np
import pytest
from sentence_transformers import SentenceTransformer

from tests.engines.driving import VLLM_ARGS
from tests.local import serving
from tests.pictures import ONE_TILE, chat_body, content, disc
from tests.real import TEXTS, VisionReference, reference_head

ON_VLLM = {"engine": "vllm", "dtype": "float32", "engine_args": VLLM_ARGS}


@pytest.fixture(params=[pytest.param({}, id="native"), pytest.param(ON_VLLM, id="vllm", marks=pytest.mark.vllm)])
def serve(request, real_folders, shared_cache):
    return lambda name, **settings: serving(real_folders[name], shared_cache, **request.param, **settings)


@pytest.fixture(scope="module")
def vision(real_folders):
    return VisionReference(real_folders["vision"], ONE_TILE)


async def test_embeddings_are_sentence_transformers_whatever_they_are_batched_with(serve, real_folders):
    texts = [*TEXTS, "far too long " * 200]
    expected = SentenceTransformer(str(real_folders["embedder"]), device="cpu").encode(texts)
    async with serve("embedder") as model:
        alone = [(await model.embed(text, truncate_prompt_tokens=-1))[0] for text in texts]
        racing = await asyncio.gather(*(model.embed(texts[start:], truncate_prompt_tokens=-1) for start in range(6)))
    for vectors in (alone, *racing):
        np.testing.assert_allclose(vectors, expected[-len(vectors) :], atol=1e-4)


async def test_scores_are_the_cross_encoders(serve, real_folders):
    query, documents = "What is the capital of France?", [*TEXTS, "far too long " * 300]
    expected = reference_head(real_folders["ranker"], [query] * len(documents), documents, truncation=True)[:, 0]
    async with serve("ranker") as model:
        scores = await model.post("score", text_1=query, text_2=documents, truncate_prompt_tokens=-1)
    np.testing.assert_allclose([each["score"] for each in scores["data"]], expected, atol=1e-4)


async def test_greedy_image_chat_is_transformers_and_the_prefix_cache_tells_images_apart(serve, vision):
    red, blue = ([disc(colour), "What colour is the circle?"] for colour in ("red", "blue"))
    schema = {"type": "object", "properties": {"colour": {"enum": ["green", "red", "blue"]}}, "required": ["colour"]}
    async with serve("vision", processor_args=ONE_TILE, kv_cache_tokens=1024, page_size=32) as model:
        replies = [await model.post("chat/completions", **chat_body(it, ignore_eos=True)) for it in (red, blue, red)]
        guided = await model.post("chat/completions", **chat_body(blue, 12, guided_json=schema))
    expected = [vision.greedy(parts, 8) for parts in (red, blue)]
    assert [reply["choices"][0]["token_ids"] for reply in replies] == [*expected, expected[0]]
    assert expected[0] != expected[1]
    assert [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies] == [0, 0, 64]
    assert replies[0]["usage"]["prompt_tokens"] == vision.inputs(red)["input_ids"].shape[1]
    document = json.loads(guided["choices"][0]["message"]["content"])
    jsonschema.validate(document, schema)
    assert document["colour"] == "blue"


async def test_a_converted_vision_model_embeds_as_transformers_does(serve, vision):
    inputs = [[disc("red"), "Represent this image."], ["Only text."]]
    async with serve("vision", task="embed", processor_args=ONE_TILE, max_model_len=512) as model:
        vectors = [(await model.embed(content(parts)))[0] for parts in inputs]
        as_messages = await model.post("embeddings", messages=[{"role": "user", "content": content(inputs[0])}])
    np.testing.assert_allclose(vectors, [vision.embedding(parts) for parts in inputs], atol=1e-4)
    np.testing.assert_allclose(as_messages["data"][0]["embedding"], vectors[0], atol=1e-5)
