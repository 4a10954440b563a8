"""The stages joined in one process, where a test can watch the tokenizer and cut a stream wherever it likes."""

import asyncio
import json
from contextlib import aclosing

import pytest
import pytest_asyncio
import transformers

from endstop.api.completions.request import CompletionRequest
from endstop.config.model import ModelConfig
from endstop.config.server import ServerConfig
from endstop.protocol.errors import ReplicaLostError
from endstop.stages.engine_loader import ReplicaResources
from endstop.stages.local import LocalGraph
from endstop.stages.postprocess import postprocess
from endstop.stages.preprocess import Preprocessor
from tests.local import client_for, new_store
from tests.tiny import sentencepiece_tokenizer

pytestmark = pytest.mark.asyncio(loop_scope="module")


class LossyGraph(LocalGraph):
    losses = ()  # the counts of delivered tokens at which the model's replica is lost
    is_stalled = False  # as when the replica's queue is long

    def stream(self, choice):
        return postprocess(choice, self.vocabularies[choice.model], self._token_by_token(choice.generation))

    async def _token_by_token(self, request):
        if self.is_stalled:
            await asyncio.Event().wait()
        count = len(request.output_ids)
        async with aclosing(self.models["model"].generate(request)) as chunks:
            async for chunk in chunks:
                for index in range(len(chunk.token_ids)):
                    if self.losses and self.losses[0] == count:
                        raise ReplicaLostError(self.losses.pop(0))
                    count += 1
                    yield one_token(chunk, index)


def one_token(chunk, index):
    return type(chunk)(
        token_ids=chunk.token_ids[index : index + 1],
        logprobs=chunk.logprobs[index : index + 1],
        prompt_logprobs=chunk.prompt_logprobs,
        closed_at=chunk.closed_at,
        finish_reason=chunk.finish_reason if index == len(chunk.token_ids) - 1 else None,
    )


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def graph(tiny_folder, shared_cache):
    config = ModelConfig(
        id=str(tiny_folder), name="model", kv_cache_tokens=4096, chat_template="{{ messages[0].content }}"
    )
    cache_dir = shared_cache
    graph = await LossyGraph.start(
        ServerConfig(models=[config], cache_dir=str(cache_dir)), ReplicaResources(1, 1 << 30, 0)
    )
    graph.config, graph.cache_dir = config, cache_dir
    yield graph
    graph.close()


async def events(graph, route="completions", **body):
    async with client_for(graph) as client:
        response = await client.post(f"/v1/{route}", json=body | {"stream": True})
    assert response.text.endswith("data: [DONE]\n\n"), response.text
    return [json.loads(line[6:]) for line in response.text.split("\n\n")[:-2]]


async def test_200_warm_streams_never_read_the_tokenizers_vocabulary(graph, monkeypatch):
    reads = []
    tokenizer = sentencepiece_tokenizer()
    names = ["get_vocab", "get_added_vocab", "__len__", "convert_ids_to_tokens", "decode", "vocab", "vocab_size"]
    for owner, attributes in [
        (transformers.PreTrainedTokenizerFast, [*names, "added_tokens_decoder", "all_special_ids"]),
        (type(tokenizer.backend_tokenizer), ["get_vocab", "get_vocab_size", "get_added_tokens_decoder", "decode"]),
    ]:
        for name in attributes:
            original = getattr(owner, name)
            spy = property(lambda self, name=name, original=original: reads.append(name) or original.__get__(self))
            monkeypatch.setattr(owner, name, spy)
    tokenizer.get_vocab()
    assert reads.count("get_vocab") == 2, "the spies must see a read at both levels"

    reads.clear()
    before = graph.registry.counts()
    shared = {"max_tokens": 6, "ignore_eos": True, "stop": "never"}
    streams = await asyncio.gather(
        *(events(graph, prompt=f"one {index}", logprobs=2, echo=True, **shared) for index in range(100)),
        *(
            events(graph, "chat/completions", messages=[{"role": "user", "content": "hi"}], **shared)
            for _ in range(100)
        ),
    )
    assert [stream[-1]["choices"][0]["finish_reason"] for stream in streams] == ["length"] * 200
    assert (reads, graph.registry.counts()) == ([], before)


@pytest.mark.parametrize("losses", [[0], [1, 2], [7, 18], [29]])
async def test_a_stream_that_loses_its_replica_reads_as_if_it_had_not(graph, losses):
    body = {"prompt": "one two", "max_tokens": 30, "seed": 1, "echo": True, "logprobs": 0, "ignore_eos": True}
    body |= {"stop": [f"{letter}never" for letter in "abcdefghijklmnopqrstuvwxyz\ufffd"]}  # so that text is held back

    async def read():
        choices = [event["choices"][0] for event in await events(graph, **body)]
        return [(choice["text"], choice["logprobs"]["tokens"], choice["logprobs"]["text_offset"]) for choice in choices]

    unbroken = await read()
    graph.losses = list(losses)
    assert await read() == unbroken
    assert graph.losses == []


@pytest.mark.parametrize(("continued", "text"), [(False, "two two"), (True, " two two")])
async def test_only_a_new_message_loses_its_leading_space(graph, continued, text):
    body = {"messages": [{"role": "assistant", "content": "one"}], "continue_final_message": continued, "max_tokens": 2}
    stream = await events(
        graph, "chat/completions", **body, logit_bias={graph.vocabularies["model"].token_bytes.index(b" two"): 100}
    )
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in stream) == text


@pytest.mark.parametrize("losses", [[0], [1, 2], [9, 24], [39]])
@pytest.mark.parametrize(
    "constraint",
    [
        {"guided_json": {"type": "array", "items": {"type": "string", "minLength": 15}, "minItems": 2}},
        {"guided_regex": r"id: \d{35,60}"},
        {"guided_regex": ".{40,500}"},
        {"guided_grammar": 'start: "((" start "))" | /[a-z]{36,99}/'},
    ],
)
async def test_a_guided_stream_that_loses_its_replica_reads_as_if_it_had_not(graph, constraint, losses):
    async def read():
        stream = await events(graph, prompt="one", max_tokens=40, seed=1, ignore_eos=True, **constraint)
        last = stream[-1]["choices"][0]
        return "".join(event["choices"][0]["text"] for event in stream), last["finish_reason"], last["closed_at"]

    unbroken = await read()
    graph.losses = list(losses)
    resumed, graph.losses = await read(), []
    assert resumed == unbroken
    assert unbroken[1] == "stop"


@pytest.mark.parametrize("stream", [False, True])
async def test_a_deadline_that_passes_in_the_queue_is_a_400(graph, monkeypatch, stream):
    monkeypatch.setattr(graph, "is_stalled", True)
    async with client_for(graph) as client:
        response = await client.post("/v1/completions", json={"prompt": "one", "deadline_ms": 50, "stream": stream})
    error = response.json()["error"]
    assert (response.status_code, error["code"], error["param"]) == (400, "deadline_too_short", "deadline_ms")


async def test_a_distant_deadline_changes_nothing_across_a_resume(graph):
    async def read(**fields):
        stream = await events(graph, prompt="one", max_tokens=30, seed=1, guided_regex=r"\d{25}", **fields)
        return "".join(event["choices"][0]["text"] for event in stream)

    unbroken = await read()
    graph.losses = [7]
    assert (await read(deadline_ms=600_000), graph.losses) == (unbroken, [])


async def test_a_replica_that_is_smaller_than_preprocess_knows_still_closes_a_document(graph, monkeypatch):
    monkeypatch.setattr(graph.models["model"].engine, "max_length", 24)
    stream = await events(
        graph, "chat/completions", messages=[{"role": "user", "content": "one"}], regex="[0-9]{18,99}!"
    )
    assert "".join(event["choices"][0]["delta"].get("content", "") for event in stream).endswith("!")


async def test_a_restarted_registry_builds_no_known_constraint(graph):
    constraints = [{"guided_json": {"enum": ["restart"]}}, {"guided_regex": "restart[0-9]"}]
    for constraint in constraints:
        await events(graph, prompt="one", **constraint)
    store = new_store(graph.cache_dir)
    preprocessor = await Preprocessor.load(ServerConfig(models=[graph.config]), store.client, None)
    for constraint in constraints:
        await preprocessor.prepare(CompletionRequest(prompt="one", **constraint).lower(), "id")
    assert store.counts()["grammar"] == {"builds": 0, "hits": 0, "disk_hits": 2}


async def test_a_stream_that_keeps_losing_replicas_ends_with_an_error_event(graph):
    graph.losses = [3] * 4
    *_, last = await events(graph, prompt="one", max_tokens=9, ignore_eos=True)
    assert last["error"]["code"] == "replica_lost"


async def test_a_prediction_changes_no_text_and_is_counted_the_same_after_a_resume(graph):
    body = {"messages": [{"role": "user", "content": "hi"}], "guided_regex": "one two three four hello", "seed": 1}
    body |= {"max_tokens": 40, "stream_options": {"include_usage": True}, "return_token_ids": True}
    words = ["▁two", "▁three", "▁four", "▁hello"]
    body["logit_bias"] = dict.fromkeys(sentencepiece_tokenizer().convert_tokens_to_ids(words), 100)

    async def read(**fields):
        *deltas, last = await events(graph, "chat/completions", **body, **fields)
        return [each["choices"] for each in deltas], last["usage"].get("completion_tokens_details")

    plain, details = await read()
    assert details is None
    parts = [{"type": "text", "text": "two three fo"}, {"type": "text", "text": "ur world world"}]
    counts = {"reasoning_tokens": 0, "accepted_prediction_tokens": 3, "rejected_prediction_tokens": 2}
    assert await read(prediction={"type": "content", "content": parts}) == (plain, counts)
    graph.losses = [len([token_id for (choice,) in plain for token_id in choice.get("token_ids", ())]) - 2]
    assert await read(prediction={"type": "content", "content": "two three four world world"}) == (plain, counts)
    assert graph.losses == []
    _, doubled = await read(prediction={"type": "content", "content": parts}, n=2)
    assert doubled == {name: 2 * count for name, count in counts.items()}


async def test_a_prediction_is_tokenised_as_text_and_cut_to_the_context(graph):
    async def prediction_ids(content):
        body = CompletionRequest(prompt="one", prediction={"type": "content", "content": content})
        (choice,) = await graph.preprocessor.prepare(body.lower(), "id")
        return choice.generation.prediction_ids

    vocabulary, token_ids = graph.vocabularies["model"], await prediction_ids("one</s>")
    assert b"".join(vocabulary.token_bytes[each] for each in token_ids) == b" one</s>"
    assert vocabulary.special_ids.isdisjoint(token_ids)
    assert len(await prediction_ids("one " * 1_000_000)) == 256
    assert await prediction_ids("") == await prediction_ids([]) == ()


@pytest.mark.parametrize(
    ("prediction", "message"),
    [
        ("text", 'prediction is "text", but must be an object.'),
        ({"content": "a"}, "prediction.type is required."),
        ({"type": "text", "content": "a"}, "prediction.type is \"text\", but must be 'content'."),
        ({"type": "content"}, "prediction.content is required."),
        ({"type": "content", "content": 1}, "prediction.content is 1, but must be a string or a list of text parts."),
        ({"type": "content", "content": [{"type": "text"}]}, "prediction.content[0].text is required."),
        ({"type": "content", "content": [{"type": "image_url"}]}, 'prediction.content[0].type is "image_url", but'),
    ],
)
async def test_a_bad_prediction_is_refused_with_the_field(graph, prediction, message):
    async with client_for(graph) as client:
        response = await client.post("/v1/completions", json={"prompt": "one", "prediction": prediction})
    assert (response.status_code, response.json()["error"]["param"]) == (400, message.split()[0])
    assert response.json()["error"]["message"].startswith(message)
