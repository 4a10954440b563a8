"""The token policy by itself. The tests in contract/ have it under each engine."""

from dataclasses import replace

import pytest

from endstop.engines.guide_cache import GuideCache, GuideCacheMissError
from endstop.engines.policy import TokenPolicy
from endstop.guidance import TokenizerInfo
from endstop.guidance.compiler import run_compiler
from endstop.protocol.constraints import Constraint
from endstop.protocol.errors import RequestError
from tests.engines.driving import request

LETTER = Constraint("regex", "a")


@pytest.fixture(scope="module")
def guides(tiny_folder):
    return GuideCache(TokenizerInfo.from_pretrained(tiny_folder))


def test_stop_tokens_are_banned_until_min_tokens():
    early, late = (
        TokenPolicy(request([1], 9, output, min_tokens=2, stop_token_ids={7}), 10) for output in ([0], [0, 0])
    )
    assert (early.mask().tolist(), early.accept(7)) == ([index != 7 for index in range(10)], False)
    assert (late.mask().all(), late.accept(7), late.finish_reason) == (True, True, "stop")


@pytest.mark.parametrize(("pattern", "may_end"), [("a+", False), ("a", True)])
def test_a_guided_reply_ends_before_min_tokens_only_if_it_cannot_go_on(guides, pattern, may_end):
    constraint, (end_id,) = Constraint("regex", pattern), guides.info.end_ids
    guided = replace(request([1], 9, min_tokens=5, stop_token_ids={end_id}), constraint=constraint)
    policy = guides.new_policy(guided, {constraint: run_compiler(constraint, guides.info.vocabulary)}).result()
    assert [policy.accept(guides.info.content.index(b"a")), policy.accept(end_id)] == [True, may_end]


def test_a_guide_that_refuses_for_ever_fails_its_request(guides):
    outputs = {LETTER: run_compiler(LETTER, guides.info.vocabulary)}
    policy = guides.new_policy(replace(request([1], 5), constraint=LETTER), outputs).result()
    with pytest.raises(RequestError, match="accepts no token"):
        any(policy.accept(guides.info.content.index(b"b")) for _ in range(100))


def test_a_constraint_need_be_brought_only_once(guides):
    constraint = Constraint("schema", '{"type": "null"}')
    guided = replace(request([1], 9), constraint=constraint)
    with pytest.raises(GuideCacheMissError):
        guides.new_policy(guided, {}).result()
    for outputs in ({constraint: run_compiler(constraint, None)}, {}):
        token_ids = guides.new_policy(guided, outputs).result().jump_forward()
        assert b"".join(guides.info.content[each] for each in token_ids) == b"null"
