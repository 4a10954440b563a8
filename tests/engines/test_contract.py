"""What every engine owes the graph. transformers, jsonschema and re are the judges."""

import asyncio
import contextlib
import json
import pickle
import random
import re
from dataclasses import replace

import pytest
import pytest_asyncio
import torch
from transformers import MinPLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from endstop.config import ModelConfig
from endstop.formats.model_formats import CALL_FORMATS
from endstop.protocol.constraints import Constraint, ReplyFormat, ThinkingTags, Tool, ToolCalling
from endstop.protocol.errors import RequestError
from endstop.protocol.messages import TokenChunk
from endstop.stages.engine_loader import ReplicaResources, start_engine
from tests.engines.driving import VLLM_ARGS, complete, complete_all, idle_stats, request
from tests.guidance.driving import assert_valid
from tests.local import new_store
from tests.tiny import reference_logits, save_checkpoint, tiny_model

pytestmark = pytest.mark.asyncio(loop_scope="module")

PAGE_SIZE, POOL_TOKENS = 32, 192
END = frozenset({2})
ENGINES = {
    "native": {"engine": "native", "engine_args": {}},
    "vllm-sync": {"engine": "vllm", "engine_args": VLLM_ARGS | {"async_scheduling": False}},
    "vllm-async": {"engine": "vllm", "engine_args": VLLM_ARGS | {"async_scheduling": True}},
    "vllm-split": {"engine": "vllm", "engine_args": VLLM_ARGS, "tensor_parallel_size": 2},
}
RECORD = {
    "type": "object",
    "properties": {"a": {"type": "string", "minLength": 1}, "b": {"type": "array", "items": {"enum": [1, 2]}}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
RECORD["properties"]["b"] |= {"uniqueItems": True, "minItems": 2}
SCHEMA = Constraint("schema", json.dumps(RECORD))
THINKING = ThinkingTags("<added>", "<unk>", "", has_begun=True)


@pytest.fixture(scope="module")
def model():
    """Its output layer is wider than the tokenizer's vocabulary."""
    return tiny_model("llama", vocab_size=400, head_dim=32)


@pytest.fixture(scope="module")
def folder(model, tmp_path_factory):
    return save_checkpoint(tmp_path_factory.mktemp("contract"), model)


@pytest.fixture(scope="module")
def size(tiny_vocabulary):
    return tiny_vocabulary.size


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def start(folder, shared_cache):
    registry = new_store(shared_cache).client

    async def start(name):
        settings = ENGINES[name] | {"id": str(folder), "device": "cpu", "kv_cache_tokens": POOL_TOKENS}
        settings |= {"page_size": PAGE_SIZE, "dtype": "float32"}
        settings["engine_args"] = settings["engine_args"] | {"max_num_batched_tokens": 24, "max_num_seqs": 8}
        return contextlib.closing(
            await start_engine(ModelConfig(**settings), registry, ReplicaResources(2, 1 << 30, 0))
        )

    return start


@pytest_asyncio.fixture(
    scope="module",
    loop_scope="module",
    params=[pytest.param(name, marks=[pytest.mark.vllm] * (name != "native")) for name in list(ENGINES)[:3]],
)
async def engine(request, start):
    with await start(request.param) as engine:
        assert request.param in (engine.stats().engine, f"{engine.stats().engine}-{engine.stats().path}")
        yield engine


@pytest.fixture(scope="module")
def text_of(tiny_vocabulary):
    return lambda result: b"".join(tiny_vocabulary.content_bytes[index] for index in result.token_ids).decode()


def guided(constraint, budget, prompt=(5, 6), output_ids=(), **sampling):
    return replace(request(prompt, budget, output_ids, stop_token_ids=END, **sampling), constraint=constraint)


def steps_of(model, size, prompt, result):
    """The reference's logits before each token."""
    return reference_logits(model, [*prompt, *result.token_ids])[len(prompt) - 1 : -1, :size]


async def test_greedy_tokens_are_the_references_in_a_pool_too_small_for_all(engine, model, size):
    rng, before = random.Random(0), engine.stats().preemptions
    stem = rng.choices(range(size), k=20)
    prompts = [stem + rng.choices(range(size), k=count) for count in range(6)]
    results = await complete_all(engine, [request(prompt, 60) for prompt in prompts])
    for prompt, result in zip(prompts, results, strict=True):
        assert (len(result.token_ids), result.finish_reason) == (60, "length")
        assert list(result.token_ids) == steps_of(model, size, prompt, result).argmax(1).tolist()
    stats = await idle_stats(engine)
    assert stats.preemptions > before
    assert (stats.kv.used, stats.kv.free + stats.kv.cached, stats.kv.total) == (0, 6, 6)


async def test_bias_and_penalties_apply_as_documented(engine, model, size):
    prompt, biases = [5, 6, 7], {7: 3.0, 8: 5.0, 9: -100.0}
    penalties = {"repetition_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.25}
    result = await complete(engine, request(prompt, 40, logit_bias=biases, **penalties))
    for index, scores in enumerate(steps_of(model, size, prompt, result)):
        scores[list(biases)] += torch.tensor(list(biases.values()))
        seen = list({*prompt, *result.token_ids[:index]})
        scores[seen] = torch.where(scores[seen] > 0, scores[seen] / 1.3, scores[seen] * 1.3)
        counts = torch.tensor(result.token_ids[:index], dtype=torch.long).bincount(minlength=size)
        assert result.token_ids[index] == (scores - 0.5 * (counts > 0) - 0.25 * counts).argmax()


@pytest.mark.parametrize(
    ("sampling", "warper"),
    [
        ({"top_k": 3}, TopKLogitsWarper(3)),
        ({"top_p": 0.2}, TopPLogitsWarper(0.3)),  # vLLM's total may have the surplus logits in it
        ({"min_p": 0.5}, MinPLogitsWarper(0.5)),
        ({"top_p": 0.0}, TopKLogitsWarper(1)),
        ({"top_k": 2**70, "seed": 2**64 - 1, "repetition_penalty": 1e-300}, TopKLogitsWarper(1000)),
    ],
)
async def test_sampling_keeps_to_the_likeliest_tokens(engine, model, size, sampling, warper):
    result = await complete(engine, request([5], 60, temperature=1.0, **sampling))
    logits = steps_of(model, size, [5], result)
    assert warper(None, logits)[range(60), result.token_ids].isfinite().all()
    assert (list(result.token_ids) == logits.argmax(1).tolist()) == (sampling == {"top_p": 0.0})


async def test_a_seed_fixes_the_reply_whatever_runs_beside_it(engine):
    requests = [request([5, 6], 30, temperature=1.0, seed=seed) for seed in (1, 2, 1)]
    first, other, again = [result.token_ids for result in await complete_all(engine, requests)]
    assert first == again == (await complete(engine, requests[0])).token_ids != other


async def test_logprobs_rank_and_weigh_tokens_as_the_reference_does(engine, model, size):
    prompt = list(range(10, 60))
    for _ in range(2):  # the second time, the prompt is cached
        result = await complete(engine, request(prompt, 12, temperature=1.0, logprobs=3, prompt_logprobs=3))
        entries, token_ids = (*result.prompt_logprobs, *result.logprobs), [*prompt, *result.token_ids]
        assert [entry.token_id for entry in entries] == token_ids[1:]
        for entry, logits in zip(entries, reference_logits(model, token_ids)[:-1, :size], strict=True):
            assert [index for index, _ in entry.top] == logits.topk(3).indices.tolist()[: len(entry.top)]
            for index, logprob in entry.top:
                assert logprob - entry.logprob == pytest.approx(float(logits[index] - logits[entry.token_id]), abs=1e-3)
        assert sum(len(entry.top) for entry in entries) > 2 * len(entries)


async def test_a_budget_of_nothing_scores_the_prompt(engine):
    result = await complete(engine, request([5, 6, 7], 0, prompt_logprobs=0, logprobs=0))
    assert (result.token_ids, result.logprobs, result.finish_reason) == ((), (), "length")
    assert [(entry.token_id, entry.top) for entry in result.prompt_logprobs] == [(6, ()), (7, ())]


async def test_a_shared_prefix_is_computed_once(engine):
    prompt = list(range(100, 170))
    assert [(await complete(engine, request(prompt, 1))).num_cached_tokens for _ in range(2)] == [0, 64]
    assert (await idle_stats(engine)).kv.cached >= 2


async def test_a_prefix_is_shared_only_under_one_salt(engine):
    prompt = [random.randrange(3, 300) for _ in range(PAGE_SIZE + 1)]
    results = [await complete(engine, replace(request(prompt, 1), cache_salt=salt)) for salt in ("a", "b", None, "a")]
    assert [result.num_cached_tokens for result in results] == [0, 0, 0, PAGE_SIZE]


async def test_a_resumed_request_goes_on_as_it_would_have(engine):
    sampling = {"temperature": 1.0, "seed": 3, "presence_penalty": 1.0, "min_tokens": 25, "logprobs": 1}
    sampling |= {"stop_token_ids": frozenset({9}), "logit_bias": {9: 100}}
    whole = await complete(engine, request([5, 6, 7], 30, **sampling))
    assert (len(whole.token_ids), whole.token_ids[-1], whole.finish_reason) == (26, 9, "stop")
    for cut in (1, 11, 25, 26):
        rest = await complete(engine, request([5, 6, 7], 30, whole.token_ids[:cut], **sampling))
        assert (rest.token_ids, rest.finish_reason) == (whole.token_ids[cut:], "stop")


async def test_ids_past_the_vocabulary_are_never_sampled_or_reported(engine, size):
    requests = [request([1], 30, temperature=2.0, seed=seed, logprobs=20) for seed in range(4)]
    results = await complete_all(engine, requests)
    seen = {token_id for result in results for entry in result.logprobs for token_id, _ in entry.top}
    assert size - 20 < max(seen.union(*(result.token_ids for result in results))) < size


async def test_closing_a_stream_frees_its_pages(engine):
    before = engine.stats().generated_tokens
    streams = [engine.generate(request([1, 2, 3], 150)) for _ in range(20)]
    firsts = [asyncio.ensure_future(anext(stream)) for stream in streams]
    await asyncio.wait(firsts, return_when=asyncio.FIRST_COMPLETED)
    for first in firsts:
        first.cancel()
    await asyncio.wait(firsts)
    for stream in streams:
        await stream.aclose()
    stats = await idle_stats(engine)
    assert stats.kv.used == 0
    assert stats.generated_tokens - before < 19 * 150


@pytest.mark.parametrize(
    ("bad", "param"),
    [
        (request([1] * (POOL_TOKENS + 1), 1), "prompt"),
        (request([1], POOL_TOKENS), "max_tokens"),
        (request([399], 1), "prompt"),
        (request([], 1), "prompt"),
    ],
)
async def test_what_cannot_run_is_refused_at_once(engine, bad, param):
    with pytest.raises(RequestError) as refusal:
        await complete(engine, bad)
    assert (refusal.value.param, refusal.value.status) == (param, 400)


async def test_the_longest_request_runs(engine):
    assert len((await complete(engine, request([1] * (POOL_TOKENS - 5), 5))).token_ids) == 5


async def test_one_requests_fault_spares_the_others(engine):
    doomed = guided(SCHEMA, 30, output_ids=[5, 5, 5])
    results = await asyncio.gather(complete(engine, doomed), complete(engine, request([1], 5)), return_exceptions=True)
    assert "does not continue the constraint" in str(results[0])
    assert len(results[1].token_ids) == 5
    engine.check_health()


async def test_every_document_closes_within_its_budget(engine, text_of):
    budgets = range(19, 43)
    results = await complete_all(engine, [guided(SCHEMA, each, temperature=1.0, seed=each) for each in budgets])
    for budget, result in zip(budgets, results, strict=True):
        assert_valid(text_of(result), RECORD)
        assert (len(result.token_ids) <= budget, result.finish_reason) == (True, "stop")
    assert sum("/a" in result.closed_at for result in results) > 10
    assert (await idle_stats(engine)).kv.used == 0


@pytest.mark.parametrize(
    ("constraint", "pattern"),
    [
        (Constraint("regex", r"[a-z]+@\d{3}"), r"[a-z]+@\d{3}"),
        (Constraint("regex", r"[ -~]{1,500}!"), r"[ -~]{1,500}!"),  # a table too large to go with every request
        (Constraint("regex", r"(?=.*7)\w+"), r"(?=.*7)\w+"),
        (Constraint("choice", '["one two", "ünï"]'), "one two|ünï"),
        (Constraint("choice", '[""]'), ""),
        (Constraint("grammar", 'start: "<" /[0-9]+/ ">"'), r"<\d+>"),
    ],
)
async def test_every_kind_of_constraint_holds_against_min_tokens(engine, text_of, constraint, pattern):
    requests = [guided(constraint, 8, temperature=1.0, seed=seed, min_tokens=8, logprobs=2) for seed in range(4)]
    for result in await complete_all(engine, requests):
        assert re.fullmatch(pattern, text_of(result))
        assert tuple(entry.token_id for entry in result.logprobs) == result.token_ids


@pytest.mark.parametrize("penalty", [1e39, 1e-300])
async def test_no_penalty_is_too_extreme_for_a_document(engine, text_of, penalty):
    assert_valid(
        text_of(await complete(engine, guided(SCHEMA, 24, temperature=0.5, repetition_penalty=penalty))), RECORD
    )


async def test_a_first_token_that_is_refused_keeps_the_prompts_logprobs(engine, text_of, tiny_vocabulary):
    favourite = tiny_vocabulary.content_bytes.index(b"a")
    result = await complete(
        engine, guided(Constraint("regex", "a+z|7"), 1, logit_bias={favourite: 100}, prompt_logprobs=0)
    )
    assert (text_of(result), result.closed_at, len(result.prompt_logprobs)) == ("7", ("",), 1)


async def test_thinking_gives_way_to_a_valid_call(engine, text_of):
    tools = (Tool("one", SCHEMA), Tool("two", Constraint("schema", '{"const": {}}')))
    reply_format = ReplyFormat(THINKING, ToolCalling(CALL_FORMATS["llama3"], tools, True, False))
    generations = [
        replace(guided(None, 60 + seed, seed=seed, temperature=1), reply_format=reply_format)
        for seed in range(0, 60, 10)
    ]
    for result in await complete_all(engine, generations):
        call = json.loads(text_of(replace(result, token_ids=result.token_ids[result.token_ids.index(0) :])) + "}")
        assert_valid(json.dumps(call["parameters"]), {"one": RECORD, "two": {"const": {}}}[call["name"]])
        arguments = [each for each in result.segments if each.part == "arguments"]
        assert arguments[0].tool == call["name"]
        assert json.loads(b"".join(each.data for each in arguments)) == call["parameters"]


async def test_an_unguided_reply_is_unchanged_and_has_every_segment_again_after_a_resume(engine, tiny_vocabulary):
    plain = request([5, 6], 40, temperature=1.0, seed=2, logit_bias={0: 3.5}, presence_penalty=2.0)
    thinking = replace(plain, reply_format=ReplyFormat(THINKING))
    unwatched, whole = await complete_all(engine, [plain, thinking])
    assert whole.token_ids == unwatched.token_ids
    answer = whole.token_ids[whole.token_ids.index(0) + 1 :]
    content = b"".join(each.data for each in whole.segments if each.part == "content")
    assert content == b"".join(tiny_vocabulary.token_bytes[each] for each in answer if each > 2) != b""
    assert (await complete(engine, replace(thinking, output_ids=whole.token_ids[:30]))).segments == whole.segments


@pytest.mark.vllm
async def test_outputs_that_vllm_joins_for_a_slow_reader_keep_all_their_results():
    from vllm import CompletionOutput, RequestOutput

    from endstop.engines.vllm import internals

    def output(token_id, *pointers):
        results = {"endstop": [pickle.dumps(TokenChunk((token_id,), closed_at=pointers))]} if pointers else None
        completion = CompletionOutput(0, "", [token_id], None, None)
        return RequestOutput("a", None, [1], None, [completion], False, ec_transfer_params=results)

    joined = output(5, "/a")
    for later in (output(6), output(7, "/b"), output(8)):
        internals._add_output_keeping_results(joined, later, aggregate=True)
    assert internals.read_chunk(joined) == TokenChunk((5, 6, 7, 8), closed_at=("/a", "/b"))


async def test_truncation_cuts_off(engine):
    result = await complete(engine, replace(guided(SCHEMA, 8), closes_within_budget=False))
    assert (len(result.token_ids), result.finish_reason, result.closed_at) == (8, "length", ())


async def test_a_deadline_that_has_passed_refuses_a_new_reply_and_closes_a_resumed_one(engine, text_of):
    start = (await complete(engine, guided(SCHEMA, 100))).token_ids[:8]
    with pytest.raises(RequestError, match="deadline_ms cannot be met"):
        await complete(engine, replace(guided(SCHEMA, 100), deadline=1.0))
    rest = await complete(engine, replace(guided(SCHEMA, 100, output_ids=start), deadline=1.0))
    assert_valid(text_of(replace(rest, token_ids=start + rest.token_ids)), RECORD)
    assert (len(rest.token_ids) < 24, rest.finish_reason, bool(rest.closed_at)) == (True, "stop", True)
    free = await complete(engine, replace(request([5, 6], 100, output_ids=[7]), deadline=1.0))
    assert (len(free.token_ids), free.finish_reason) == (1, "length")


@pytest.mark.parametrize("style", ["flexible", "compact"])
async def test_a_quote_after_a_prefill_is_a_span_and_resumes(engine, text_of, style):
    schema, text = (
        {"type": "array", "items": {"type": "string", "x-quote": True, "minLength": 4}},
        "Some text to quote.",
    )
    fields = {"prefill": '[ "', "source_texts": (text,)}
    asked = replace(guided(Constraint("schema", json.dumps(schema), style), 24), **fields)
    whole = await complete(engine, asked)
    assert all(len(each) >= 4 and each in text for each in json.loads('[ "' + text_of(whole)))
    assert (await complete(engine, replace(asked, output_ids=whole.token_ids[:2]))).token_ids == whole.token_ids[2:]


async def test_a_guided_request_resumes_anywhere(engine):
    whole = await complete(engine, guided(SCHEMA, 32))
    cuts = range(1, len(whole.token_ids) + 1, 3)
    rests = await complete_all(engine, [guided(SCHEMA, 32, output_ids=whole.token_ids[:cut]) for cut in cuts])
    assert [rest.token_ids for rest in rests] == [whole.token_ids[cut:] for cut in cuts]


async def test_greedy_documents_are_those_of_a_native_engine_that_runs_them_one_by_one(engine, start):
    requests = [guided(SCHEMA, budget, prompt=(5, budget)) for budget in range(19, 43, 2)]
    with await start("native") as native:
        expected = [await complete(native, each) for each in requests]
    results = await complete_all(engine, requests)
    assert [(each.token_ids, each.closed_at) for each in results] == [
        (each.token_ids, each.closed_at) for each in expected
    ]


@pytest.mark.vllm
async def test_a_model_split_over_two_workers_writes_the_same(start):
    requests, results = [request([5, 6], 20), guided(SCHEMA, 24)], []
    for name in ("native", "vllm-split"):
        with await start(name) as engine:
            results.append([(each.token_ids, each.closed_at) for each in await complete_all(engine, requests)])
    assert results[0] == results[1]
