import base64
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from PIL import Image
from sentence_transformers import SentenceTransformer

from tests.pictures import as_file, chat_body, content, data_url, disc
from tests.real import TEXTS, reference_head
from tests.serving import error_of

QUERY = "What is the capital of France?"


@pytest.fixture(scope="module")
def reference(real_folders):
    return SentenceTransformer(str(real_folders["embedder"]), device="cpu")


def test_the_sdks_defaults_get_base64_of_little_endian_float32(client, reference):
    raw = client.embeddings.with_raw_response.create(model="embedder", input=TEXTS)
    packed = [np.frombuffer(base64.b64decode(each["embedding"]), "<f4") for each in json.loads(raw.text)["data"]]
    np.testing.assert_allclose(packed, reference.encode(TEXTS), atol=1e-4)
    reply = raw.parse()
    assert [(each.index, each.embedding) for each in reply.data] == [(i, row.tolist()) for i, row in enumerate(packed)]
    assert reply.usage.prompt_tokens == sum(map(len, reference.tokenizer(TEXTS)["input_ids"]))


def test_token_ids_floats_and_dimensions(client, reference):
    token_ids = reference.tokenizer(TEXTS[:3])["input_ids"]
    expected = reference.encode(TEXTS[:3], truncate_dim=64, normalize_embeddings=True)
    for given, rows in ((token_ids, expected), (token_ids[0], expected[:1])):
        reply = client.embeddings.create(model="embedder", input=given, encoding_format="float", dimensions=64)
        np.testing.assert_allclose([each.embedding for each in reply.data], rows, atol=1e-4)


def test_another_tokenizers_ids_get_advice_and_harm_no_one(http, reference):
    inputs = [[[9906, 100257]] if index % 2 else [text] for index, text in enumerate(TEXTS)]
    with ThreadPoolExecutor(16) as pool:
        responses = list(pool.map(lambda given: http.post("/v1/embeddings", json={"input": given}), inputs))
    assert all("send text" in error_of(response)["message"] for response in responses[1::2])
    vectors = [response.json()["data"][0]["embedding"] for response in responses[::2]]
    np.testing.assert_allclose(vectors, reference.encode(TEXTS[::2]), atol=1e-4)


@pytest.mark.parametrize("route", ["/v1/rerank", "/v2/rerank"])
def test_rerank_gives_the_best_documents_first(http, real_folders, route):
    logits = reference_head(real_folders["ranker"], [QUERY] * len(TEXTS), TEXTS)[:, 0]
    body = {"model": "ranker", "query": QUERY, "documents": [{"text": TEXTS[0]}, *TEXTS[1:]], "top_n": 3}
    assert http.post(route, json=body).json()["results"] == [
        {"index": index, "relevance_score": pytest.approx(score, abs=1e-4), "document": {"text": TEXTS[index]}}
        for score, index in zip(*(each.tolist() for each in logits.topk(3)), strict=True)
    ]
    assert "document" not in http.post(route, json=body | {"return_documents": False}).json()["results"][0]


def test_other_clients_spellings_mean_the_same(http):
    def post(route, **body):
        response = http.post(f"/v1/{route}", json=body | {"priority": 0})
        assert response.status_code == 200, response.text
        return response.json()

    (score,) = post("score", queries=QUERY, documents=["a b c"])["data"]
    document = {"text": "a b c " * 400, "id": 7}
    (result,) = post("rerank", query=QUERY, documents=[document], rank_fields=["text"], max_tokens_per_doc=3)["results"]
    assert result == {"index": 0, "relevance_score": pytest.approx(score["score"], abs=1e-4), "document": document}
    assert len(post("embeddings", input=[{"text": "a"}, {"text": "b"}])["data"]) == 2


def test_one_long_or_empty_text_fails_no_batch_and_the_reply_says_which_were_cut(http, reference, real_folders):
    texts = [TEXTS[0], "far too long " * 300, TEXTS[1]]
    reply = http.post("/v1/embeddings", json={"texts": texts, "input_type": "search_document"}).json()
    np.testing.assert_allclose([each["embedding"] for each in reply["data"]], reference.encode(texts), atol=1e-4)
    assert reply["truncated"] == [1]

    texts = ["", *texts]
    reply = http.post("/v1/rerank", json={"query": QUERY, "texts": texts, "top_k": 4, "raw_scores": True}).json()
    expected = reference_head(real_folders["ranker"], [QUERY] * 4, texts, truncation=True)[:, 0]
    scores = [each["relevance_score"] for each in sorted(reply["results"], key=lambda each: each["index"])]
    np.testing.assert_allclose(scores, expected, atol=1e-4)
    assert reply["truncated"] == [2]


@pytest.mark.parametrize("side", [{"truncation_side": "left"}, {"truncation_direction": "Left"}, {"truncate": "START"}])
def test_a_text_can_be_cut_from_the_left(http, side):
    body = {"query": QUERY, "documents": ["a " * 900 + "it is paris", "it is paris"], "max_tokens_per_doc": 3}
    cut, whole = (each["relevance_score"] for each in http.post("/v1/rerank", json=body | side).json()["results"])
    assert cut == pytest.approx(whole, abs=1e-4)


def test_an_images_placeholder_in_a_message_is_text(http):
    response = http.post(f"/v1/{CHAT}", json=chat_body([disc("red"), "<image>"], 1, model="vision"))
    assert response.status_code == 200, response.text


def test_anthropics_images_reach_the_model_even_from_a_tools_result(http):
    source = {
        "type": "base64",
        "media_type": "image/png",
        "data": base64.b64encode(as_file(disc("blue"), "PNG")).decode(),
    }
    image, question = {"type": "image", "source": source}, {"type": "text", "text": "What colour is the circle?"}
    for block in (image, {"type": "tool_result", "tool_use_id": "a", "content": [image]}):
        body = {"model": "vision", "messages": [{"role": "user", "content": [block, question]}], "max_tokens": 10}
        assert "blue" in http.post("/v1/messages", json=body | {"temperature": 0}).json()["content"][0]["text"].lower()


def test_long_pairs_cut_short_cost_only_what_is_kept(http):
    body = {"query": "w " * 30_000, "documents": ["x " * 3000] * 256, "truncate_prompt_tokens": 5}
    assert http.post("/v1/rerank", json=body).json()["usage"]["prompt_tokens"] == 5 * 256


def test_score_takes_texts_in_pairs(http, real_folders):
    reply = http.post("/v1/score", json={"text_1": TEXTS[:4], "text_2": TEXTS[4:8]}).json()
    expected = reference_head(real_folders["ranker"], TEXTS[:4], TEXTS[4:8])[:, 0]
    np.testing.assert_allclose([each["score"] for each in reply["data"]], expected, atol=1e-4)


def test_labels_and_probabilities_are_transformers(http, real_folders):
    logits = reference_head(real_folders["classifier"], TEXTS)
    data, raw = (
        http.post("/v1/classify", json={"input": TEXTS, "use_activation": each}).json()["data"]
        for each in (True, False)
    )
    assert [each["label"] for each in data] == [["NEGATIVE", "POSITIVE"][index] for index in logits.argmax(1)]
    np.testing.assert_allclose([each["probs"] for each in data], logits.softmax(1), atol=1e-4)
    np.testing.assert_allclose([each["probs"] for each in raw], logits, atol=1e-4)


def test_a_12_megapixel_photo_in_and_valid_json_out(client):
    photo = Image.new("RGB", (4000, 3000), "white")
    photo.paste(disc("red").resize((3600, 2400)), (200, 300))
    parts = [{"type": "image_url", "image_url": {"url": data_url(as_file(photo, "JPEG"))}}, *content(["Which colour?"])]
    schema = {"type": "object", "properties": {"colour": {"enum": ["blue", "red"]}}, "required": ["colour"]}
    stream = client.chat.completions.create(
        model="vision",
        messages=[{"role": "user", "content": parts}],
        response_format={"type": "json_schema", "json_schema": {"name": "a", "schema": schema}},
        max_tokens=12,
        temperature=0,
        stream=True,
        extra_body={"show_schema": False},  # a model this small would copy the schema, and not look at the picture
    )
    assert json.loads("".join(chunk.choices[0].delta.content or "" for chunk in stream))["colour"] == "red"


BROKEN = [{"type": "image_url", "image_url": {"url": data_url(b"broken")}}]
CHAT, IMAGE = "chat/completions", "messages[0].content[0].image_url"


@pytest.mark.parametrize(
    ("route", "body", "param", "cause"),
    [
        ("embeddings", {}, "input", "is required"),
        ("embeddings", {"input": ""}, "input", "is empty"),
        ("embeddings", {"input": []}, "input", "is empty"),
        ("embeddings", {"input": ["a", ""]}, "input[1]", "is empty"),
        ("embeddings", {"input": [[1], []]}, "input[1]", "is empty"),
        ("embeddings", {"input": ["a", 1]}, "input", "must be a string, token ids"),
        ("embeddings", {"input": ["a"] * 2049}, "input", "limit is 2048"),
        ("embeddings", {"input": ["a", "a " * 255], "truncate": "NONE"}, "input[1]", "257 tokens, but the limit"),
        ("embeddings", {"input": "a", "normalize": False}, "normalize", "own last layer"),
        ("embeddings", {"input": "a", "prompt_name": "sts"}, "prompt_name", "this model has"),
        ("embeddings", {"input": "a", "output_dtype": "int8"}, "output_dtype", "other than"),
        ("embeddings", {"input": "a", "texts": ["b"]}, None, "input and texts are the same field"),
        ("embeddings", {"input": "a " * 10**6, "truncate_inputs": False}, "input", "set truncate_prompt_tokens"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "truncate_prompt_tokens", "from 3 to 256"),
        ("embeddings", {"input": "a", "dimensions": 385}, "dimensions", "have 384"),
        ("embeddings", {"input": BROKEN}, "input[0].image_url", "does not take images"),
        ("embeddings", {"input": [{"type": "text"}]}, "input[0]", "must have the field text"),
        ("embeddings", {"input": "a", "model": "small"}, "model", "task embed, of which this server has: embedder"),
        ("embeddings", {"input": content([""])}, "input", "is empty"),
        ("embeddings", {"messages": [{"role": "user", "content": []}]}, "messages", "is empty"),
        ("rerank", {"query": "w " * 600, "documents": ["a"], "truncate": False}, "query", "604 tokens with its pair"),
        ("rerank", {"query": "a", "documents": [1]}, "documents[0]", "must be a string, or an object"),
        ("rerank", {"query": "", "documents": ["a"]}, "query", "is empty"),
        ("rerank", {"query": "a", "documents": []}, "documents", "is empty"),
        (
            "rerank",
            {"query": "a", "documents": ["b " * 600], "truncation": False},
            "documents[0]",
            "limit for this model is 512",
        ),
        ("rerank", {"query": "a", "documents": ["b"], "model": "classifier"}, "model", "serves /v1/classify"),
        ("score", {"text_1": ["a", "b"], "text_2": ["c"] * 3}, "text_1", "as many as text_2"),
        ("completions", {"prompt": "a", "model": "embedder"}, "model", "serves /v1/embeddings"),
        (CHAT, chat_body([disc("red")], model="small"), IMAGE, "does not take images"),
        (CHAT, {"model": "vision", "messages": [{"role": "user", "content": BROKEN}]}, IMAGE, "not an image"),
        (CHAT, chat_body([disc("red")] * 17, model="vision"), IMAGE.replace("t[0]", "t[16]"), "limit is 16"),
        (CHAT, chat_body([disc("red")] * 16, model="vision"), "messages", "longest request"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_gets_a_400_with_the_cause(http, route, body, param, cause):
    error = error_of(http.post(f"/v1/{route}", json=body))
    assert error["param"] == param
    assert cause in error["message"]
