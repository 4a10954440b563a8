"""`deadline_ms`, on a clock that the test moves. contract/test_guided.py has it on each engine."""

import json
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from endstop.engines import policy as policy_module
from endstop.engines.guide_cache import GuideCache
from endstop.guidance import TokenizerInfo
from endstop.guidance.compiler import run_compiler
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import RequestError
from endstop.protocol.reply_format import ReplyFormat, ThinkingTags
from tests.engines.driving import request
from tests.guidance.schema.test_keywords import STRING, record

SCHEMA = Constraint("schema", json.dumps(record(first=STRING, second=STRING)))


@pytest.fixture(scope="module")
def info(small_folder):
    return TokenizerInfo.from_pretrained(small_folder)


@pytest.fixture
def generate(info, monkeypatch):
    """Runs a model that only ever wants the word " go", on one replica whose steps take `step_s(now)`."""
    clock, guides = SimpleNamespace(now=0.0), GuideCache(info)
    monkeypatch.setattr(policy_module, "time", SimpleNamespace(time=lambda: clock.now, monotonic=lambda: clock.now))
    scores = -info.lengths.astype(float) - 99 * info.is_blank
    scores[info.speller.token_for(b" go")] = 1

    def generate(allowed_s, step_s=lambda now: 0.1, max_tokens=500, **fields):
        start = clock.now
        asked = replace(request([1], max_tokens), deadline=allowed_s and start + allowed_s, **fields)
        policy = guides.new_policy(asked, {each: run_compiler(each, None) for each in asked.constraints}).result()
        while not policy.finish_reason:
            clock.now += step_s(clock.now - start)
            policy.begin_step()
            while not policy.accept(int(np.where(policy.mask(), scores, -np.inf).argmax())):
                pass
            policy.jump_forward()
        chunk = policy.pop_chunk()
        return chunk, b"".join(info.content[each] for each in chunk.token_ids).decode(), clock.now - start

    return generate


@pytest.mark.parametrize(
    "step_s", [lambda now: 0.1, lambda now: 0.03 if now < 1 else 0.1, lambda now: 0.4 if now < 1 else 0.05]
)
def test_a_document_is_closed_and_flagged_just_in_time_whatever_the_pace_does(generate, step_s):
    chunk, text, taken_s = generate(8, step_s, constraint=SCHEMA)
    assert 6.5 < taken_s <= 8
    assert (chunk.finish_reason, chunk.closed_at) == ("stop", ("/first", "/second"))
    assert all(value.startswith(" go go go") for value in json.loads(text).values()), text


@pytest.mark.parametrize("fields", [{}, {"constraint": SCHEMA, "closes_within_budget": False}])
def test_free_text_and_a_truncated_document_end_with_length(generate, fields):
    chunk, _, taken_s = generate(3, **fields)
    assert (chunk.finish_reason, 2.8 < taken_s <= 3.01) == ("length", True)


def test_thinking_leaves_time_for_the_answer(generate):
    thinking = ReplyFormat(ThinkingTags("<t>", "</t>", "", has_begun=True))
    chunk, text, taken_s = generate(10, constraint=SCHEMA, reply_format=thinking)
    thought, document = text.split("</t>")
    assert (taken_s <= 10.01, chunk.closed_at[0]) == (True, "/reasoning_content")
    assert min(thought.count("go"), document.count("go")) > 20
    assert json.loads(document).keys() == {"first", "second"}


def test_a_distant_deadline_changes_nothing(generate):
    assert generate(999, constraint=SCHEMA, max_tokens=60)[0] == generate(None, constraint=SCHEMA, max_tokens=60)[0]


def test_a_deadline_that_the_measured_pace_cannot_meet_is_refused_at_the_first_step(generate):
    generate(None, max_tokens=20)
    with pytest.raises(RequestError, match="a step takes 100 ms, and 200 ms are left") as refusal:
        generate(0.3, constraint=SCHEMA)
    assert (refusal.value.param, refusal.value.code) == ("deadline_ms", "deadline_too_short")
