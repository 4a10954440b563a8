import itertools
import json
import re

import pytest

from benchmarks.guiding import passes_unchanged, prepare
from endstop.errors import RequestError
from endstop.guidance.patterns import terms
from endstop.guidance.patterns.guide import TableGuide
from endstop.guidance.patterns.syntax import parse
from endstop.guidance.witness import WitnessGuide
from endstop.messages import Constraint
from tests.guidance.driving import random_replies, scripted_reply

TABLED = {
    r"\d{3}-\d{4}": "555-0199",
    r"a|ab|abc": "abc",
    r"(?i)yes|no": "YeS",
    r"[a-z]+@[a-z]+\.(com|org)": "ada@example.org",
    r"^The answer is (\d+|unknown)\.$": "The answer is 42.",
    r"[北上][京海]🦜?": "上海🦜",
    r"[^\W\d]\S*": "xé!",
    r"": "",
    r"(ab)*": "",
}
UNTABLED = {
    r".{1,500}": "naïve " * 50,
    r"(\w{1,20} ){30}": "word " * 30,
    r"(a|b)*a(a|b){16}": "ab" * 8 + "a",
    r"(?=.*\d)(?!.*x)[a-z\d]{6,}": "abcde1",
    r"\b\w+\b(?<!s)": "cat",
}


@pytest.mark.parametrize("pattern", TABLED | UNTABLED)
def test_random_replies_match_and_a_match_passes(pattern, lexicon):
    guides, required = prepare(Constraint("regex", pattern), lexicon)
    assert isinstance(guides.new(required), TableGuide if pattern in TABLED else WitnessGuide)
    for reply in random_replies(guides, required, lexicon):
        assert re.fullmatch(pattern, reply.text), reply.text
    assert passes_unchanged(guides, lexicon, (TABLED | UNTABLED)[pattern])


@pytest.mark.parametrize("is_search", [False, True])
@pytest.mark.parametrize(
    "pattern",
    [
        *["^a|b$", "(^a|b)(1|$)", "^(a(1|$))+", "a?^b", "(a|b){2,3}1?", "[^a]b", r"[\d\]a]+", "[]a]", "[^]a]"],
        *["(?i:A)b", "^(?!ab).*", "a(?=1)..?", r"\Aa*\Z", r"[\s\S]1", r"\D\W?", "(a*)*b", "a{,2}", "[a[]"],
    ],
)
def test_terms_agree_with_re(pattern, is_search):
    parsed, judge = parse(pattern, is_search), re.search if is_search else re.fullmatch
    for text in ("".join(each) for length in range(5) for each in itertools.product("ab1]", repeat=length)):
        is_match = terms.after(parsed.term, text).matches_empty and (parsed.is_exact or parsed.accepts(text))
        assert is_match == bool(judge(pattern, text)), text


@pytest.mark.parametrize(
    ("pattern", "match", "mismatch"),
    [(r"\p{Greek}+", "αβ", "ab"), (r"[\p{Lu}\d]", "É", "é"), (r"(?<n>a)[^]\z", "a\n", "a"), (r"\u{1F99C}", "🦜", "u")],
)
def test_other_dialects_are_read(pattern, match, mismatch):
    assert [terms.after(parse(pattern).term, text).matches_empty for text in (match, mismatch)] == [True, False]


@pytest.mark.parametrize(
    "choices", [["yes", "no", "no way", "a.b|c", "北京\n", ""], [f"item {n * 7919}" for n in range(3000)]]
)
def test_a_choice_is_one_of_the_strings(choices, lexicon):
    guides, required = prepare(Constraint("choice", json.dumps(choices)), lexicon)
    assert {reply.text for reply in random_replies(guides, required, lexicon)} <= set(choices)
    assert all(passes_unchanged(guides, lexicon, choice) for choice in choices[:6])


@pytest.mark.parametrize(("budget", "text", "closed_at"), [(20, "no way at all", []), (1, "no", [""])])
def test_a_choice_that_does_not_fit_is_flagged(budget, text, closed_at, small_lexicon):
    guides, _ = prepare(Constraint("choice", '["no", "no way at all"]'), small_lexicon)
    reply = scripted_reply(guides.new(budget), small_lexicon, budget, "no way at all".removeprefix)
    assert (reply.text, reply.closed_at) == (text, closed_at)


def test_forced_text_is_spelled_as_the_tokenizer_spells_it(small_lexicon, small_tokenizer):
    guides, _ = prepare(Constraint("regex", r"The capital of France is (Paris|Lyon)\."), small_lexicon)
    assert guides.new(20).take_forced(20) == small_tokenizer.encode("The capital of France is")


@pytest.mark.parametrize(
    ("pattern", "cause"), [("(", "unterminated"), (r"(.)\1", "group"), ("a{999999}", "shortest"), ("a^b", "no text")]
)
def test_a_pattern_that_cannot_be_kept_is_refused(pattern, cause, tiny_lexicon):
    with pytest.raises(RequestError, match=cause):
        prepare(Constraint("regex", pattern), tiny_lexicon)
