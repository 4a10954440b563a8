"""Guided replies, which are the same on every engine."""

import asyncio
import json
import pickle
import re
from dataclasses import replace

import pytest

from endstop.formats.known_formats import CALL_FORMATS
from endstop.protocol.constraints import Constraint, Tool
from endstop.protocol.errors import RequestError
from endstop.protocol.messages import TokenChunk
from endstop.protocol.reply_format import ReplyFormat, ThinkingTags, ToolCalling
from tests.engines.driving import complete, complete_all, idle_stats, request
from tests.guidance.driving import assert_valid

pytestmark = pytest.mark.asyncio(loop_scope="package")

END = frozenset({2})
RECORD = {
    "type": "object",
    "properties": {"a": {"type": "string", "minLength": 1}, "b": {"type": "array", "items": {"enum": [1, 2]}}},
    "required": ["a", "b"],
    "additionalProperties": False,
}
RECORD["properties"]["b"] |= {"uniqueItems": True, "minItems": 2}
SCHEMA = Constraint("schema", json.dumps(RECORD))
THINKING = ReplyFormat(ThinkingTags("<added>", "<unk>", "", has_begun=True), special_tokens=("<unk>",))


def guided(constraint, budget, prompt=(5, 6), output_ids=(), **sampling):
    return replace(request(prompt, budget, output_ids, stop_token_ids=END, **sampling), constraint=constraint)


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
    reply_format = replace(THINKING, calls=ToolCalling(CALL_FORMATS["llama3"], tools, True, False))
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
    thinking = replace(plain, reply_format=THINKING)
    unwatched, whole = await complete_all(engine, [plain, thinking])
    assert whole.token_ids == unwatched.token_ids
    answer = whole.token_ids[whole.token_ids.index(0) + 1 :]
    content = b"".join(each.data for each in whole.segments if each.part == "content")
    assert content == b"".join(tiny_vocabulary.token_bytes[each] for each in answer if each > 2) != b""
    assert (await complete(engine, replace(thinking, output_ids=whole.token_ids[:30]))).segments == whole.segments


@pytest.mark.vllm
async def test_outputs_that_vllm_joins_for_a_slow_reader_keep_all_their_results():
    from vllm import CompletionOutput, RequestOutput

    from endstop.engines.vllm.internals.outputs import add_output_keeping_results, read_chunk

    def output(token_id, *pointers):
        results = {"endstop": [pickle.dumps(TokenChunk((token_id,), closed_at=pointers))]} if pointers else None
        completion = CompletionOutput(0, "", [token_id], None, None)
        return RequestOutput("a", None, [1], None, [completion], False, ec_transfer_params=results)

    joined = output(5, "/a")
    for later in (output(6), output(7, "/b"), output(8)):
        add_output_keeping_results(joined, later, aggregate=True)
    assert read_chunk(joined) == TokenChunk((5, 6, 7, 8), closed_at=("/a", "/b"))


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
