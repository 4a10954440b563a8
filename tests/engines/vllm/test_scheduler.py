"""vLLM's real scheduler under ours, with a scripted model. That is also the only way to speculate without Triton."""

import json
import random
import time
from dataclasses import replace

import numpy as np
import pytest

from endstop.guidance import TokenizerInfo, compile_constraint
from endstop.guidance.compiler import run_compiler
from endstop.protocol.constraints import Constraint
from tests.engines.driving import request
from tests.guidance.driving import assert_valid
from tests.tiny import save_checkpoint, tiny_model

pytestmark = pytest.mark.vllm

NUM_DRAFTS, WIDTH = 3, 400
RECORD = {"type": "object", "additionalProperties": False, "required": ["a", "b"]}
RECORD["properties"] = {"a": {"type": "string"}, "b": {"type": "array", "items": {"type": "integer"}, "minItems": 1}}


@pytest.fixture
def scheduler(tmp_path, tiny_vocabulary):
    import torch
    from vllm import AsyncEngineArgs
    from vllm.config import SpeculativeConfig
    from vllm.v1.core.sched.scheduler import Scheduler
    from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
    from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheConfig, KVCacheGroup, ManagerConfig

    from endstop.engines.vllm.internals.scheduler import SchedulerFactory

    folder = save_checkpoint(tmp_path, tiny_model("llama", vocab_size=WIDTH, head_dim=32))
    arguments = AsyncEngineArgs(str(folder), skip_tokenizer_init=True, block_size=32, async_scheduling=False)
    config = arguments.create_engine_config()
    config.speculative_config = SpeculativeConfig(
        method="ngram",
        num_speculative_tokens=NUM_DRAFTS,
        target_model_config=config.model_config,
        target_parallel_config=config.parallel_config,
    )
    config.cache_config.num_gpu_blocks = 100
    manager = ManagerConfig(FullAttentionManager, FullAttentionManager.Params())
    spec = AttentionSpec(block_size=32, num_kv_heads=1, head_size=32, dtype=torch.float32)
    return SchedulerFactory(Scheduler, tiny_vocabulary, folder)(
        vllm_config=config,
        kv_cache_config=KVCacheConfig(100, [], [KVCacheGroup({"layer": spec}, manager, 32)]),
        structured_output_manager=None,
        block_size=32,
        collect_stats=True,
    )


def scores_after(token_ids):
    """The model: it depends on the tokens alone, and likes punctuation enough to end a value now and then."""
    scores = np.random.default_rng(list(token_ids)).random(WIDTH)
    scores[[3 + byte for byte in b'",]']] += 0.03
    return scores


def unspeculated(guide, prompt, size):
    token_ids = []
    while not guide.is_finished:
        if not (taken := guide.take_forced(32)):
            scores = scores_after([*prompt, *token_ids])[:size]
            while not guide.accept(token_id := int(np.where(guide.mask(), scores, -1).argmax())):
                pass
            taken = [token_id]
        token_ids += taken
    return token_ids


def verify(history, drafts, rows):
    """As vLLM's greedy rejection sampler does: each row's favourite stands, up to the first that is not its draft."""
    sampled = []
    for draft_id, row in zip([*drafts, None], rows, strict=False):
        is_allowed = np.unpackbits(row.view(np.uint8), count=WIDTH, bitorder="little")
        sampled.append(int(np.where(is_allowed, scores_after([*history, *sampled]), -1).argmax()))
        if sampled[-1] != draft_id:
            break
    return sampled


def test_drafts_change_no_token_of_a_guided_reply(scheduler, tiny_folder):
    from vllm.v1.outputs import DraftTokenIds, ModelRunnerOutput
    from vllm.v1.request import Request

    from endstop.engines.vllm.engine import _sampling_params
    from endstop.engines.vllm.request_state import RequestPayload

    info, constraint, rng = (
        TokenizerInfo.from_pretrained(tiny_folder),
        Constraint("schema", json.dumps(RECORD)),
        random.Random(0),
    )
    compiled, expected, replies = compile_constraint(info, json_schema=RECORD), {}, {}
    for budget in range(16, 60, 3):
        ours, name = replace(request([5, budget], budget), constraint=constraint), str(budget)
        expected[name], replies[name] = unspeculated(compiled.guide(budget), ours.prompt_ids, info.vocab_size), []
        params = _sampling_params(ours, RequestPayload(ours, {constraint: run_compiler(constraint, None)}))
        scheduler.add_request(Request(name, list(ours.prompt_ids), params, None))

    num_verified = 0
    while scheduler.has_unfinished_requests():
        step = scheduler.schedule()
        names, sampled = list(step.num_scheduled_tokens), []
        if masks := scheduler.get_grammar_bitmask(step):
            assert masks.structured_output_request_ids == names
            for name, rows in zip(names, masks.grammar_bitmask.reshape(len(names), 1 + NUM_DRAFTS, -1), strict=True):
                drafts = step.scheduled_spec_decode_tokens.get(name, [])
                sampled.append(verify(scheduler.requests[name].all_token_ids, drafts, rows))
        else:
            time.sleep(0.001)  # the guides are loading
        for batch in scheduler.update_from_output(
            step, ModelRunnerOutput(req_ids=names, sampled_token_ids=sampled)
        ).values():
            for output in batch.outputs:
                replies[output.request_id] += output.new_token_ids
                num_verified += len(output.new_token_ids) - 1
        # Most drafts are right. The rest are any id at all, or what the model would write with no guide to stop it.
        drafts = [expected[name][len(replies[name]) :][:NUM_DRAFTS] for name in names]
        for name, draft in zip(names, drafts, strict=True):
            if draft and rng.random() < 0.5:
                place = rng.randrange(len(draft))
                wish = scores_after([5, int(name), *replies[name], *draft[:place]])[: info.vocab_size].argmax()
                draft[place] = rng.choice([rng.randrange(WIDTH), int(wish), -1])
        scheduler.update_draft_token_ids(DraftTokenIds(names, drafts))

    assert replies == expected
    assert num_verified > sum(map(len, expected.values())) / 3
    assert scheduler.get_kv_cache_usage() == 0
    for token_ids in replies.values():
        assert_valid(b"".join(info.content[token_id] for token_id in token_ids).decode(), RECORD)


def add_request(scheduler, name, ours):
    from vllm.v1.request import Request

    from endstop.engines.vllm.engine import _sampling_params
    from endstop.engines.vllm.request_state import RequestPayload

    params = _sampling_params(ours, RequestPayload(ours, {each: run_compiler(each, None) for each in ours.constraints}))
    scheduler.add_request(Request(name, list(ours.prompt_ids), params, None))
    return scheduler._states[name].ready.result()


def run_step(scheduler, token_id):
    """Returns the requests that were in the step, and the tokens that left the engine for each."""
    from vllm.v1.outputs import ModelRunnerOutput

    step = scheduler.schedule()
    names = list(step.num_scheduled_tokens)
    output = ModelRunnerOutput(req_ids=names, sampled_token_ids=[[token_id] for _ in names])
    batches = scheduler.update_from_output(step, output).values()
    return set(names), {each.request_id: each.new_token_ids for batch in batches for each in batch.outputs}


def test_tokens_leave_in_chunks_but_the_first_and_the_last_at_once(scheduler):
    add_request(scheduler, "paced", replace(request([5], 5), chunk_interval_s=3600))
    add_request(scheduler, "eager", request([6], 5))
    sent = [run_step(scheduler, token_id)[1] for token_id in range(10, 15)]
    assert [each.get("paced") for each in sent] == [[10], None, None, None, [11, 12, 13, 14]]
    assert [each["eager"] for each in sent] == [[10], [11], [12], [13], [14]]


@pytest.mark.parametrize("text", [b"1", b"x"], ids=["taken", "refused"])
def test_a_slow_guide_sits_out_steps_until_it_is_alone(scheduler, tiny_vocabulary, text):
    token_id = tiny_vocabulary.token_bytes.index(text)
    state = add_request(scheduler, "slow", replace(request([5], 50), constraint=Constraint("schema", "{}")))
    add_request(scheduler, "plain", request([6], 4))
    state._policy.clock.spent_s = 0.9
    steps = [run_step(scheduler, token_id)[0] for _ in range(6)]
    assert steps == [{"slow", "plain"}, {"plain"}, {"plain"}, {"plain"}, {"slow"}, {"slow"}]
