import itertools
import re

import pytest

from benchmarks.guiding import passes_unchanged
from endstop.guidance import compile_constraint
from endstop.guidance.patterns import terms
from endstop.guidance.patterns.guide import TableGuide
from endstop.guidance.patterns.syntax import parse
from endstop.guidance.witness import WitnessGuide
from endstop.protocol.errors import RequestError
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
def test_random_replies_match_and_a_match_passes(pattern, info):
    compiled = compile_constraint(info, regex=pattern)
    assert isinstance(compiled.guide(), TableGuide if pattern in TABLED else WitnessGuide)
    for reply in random_replies(compiled):
        assert re.fullmatch(pattern, reply.text), reply.text
    assert passes_unchanged(compiled, (TABLED | UNTABLED)[pattern])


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
def test_a_choice_is_one_of_the_strings(choices, info):
    compiled = compile_constraint(info, choice=choices)
    assert {reply.text for reply in random_replies(compiled)} <= set(choices)
    assert all(passes_unchanged(compiled, choice) for choice in choices[:6])


@pytest.mark.parametrize(("budget", "text", "closed_at"), [(20, "no way at all", []), (1, "no", [""])])
def test_a_choice_that_does_not_fit_is_flagged(budget, text, closed_at, small_info):
    compiled = compile_constraint(small_info, choice=["no", "no way at all"])
    reply = scripted_reply(compiled.new_guide(budget), small_info, budget, "no way at all".removeprefix)
    assert (reply.text, reply.closed_at) == (text, closed_at)


def test_forced_text_is_spelled_as_the_tokenizer_spells_it(small_info, small_tokenizer):
    compiled = compile_constraint(small_info, regex=r"The capital of France is (Paris|Lyon)\.")
    assert compiled.new_guide(20).take_forced(20) == small_tokenizer.encode("The capital of France is")


@pytest.mark.parametrize(
    ("pattern", "cause"), [("(", "unterminated"), (r"(.)\1", "group"), ("a{999999}", "shortest"), ("a^b", "no text")]
)
def test_a_pattern_that_cannot_be_kept_is_refused(pattern, cause, tiny_info):
    with pytest.raises(RequestError, match=cause):
        compile_constraint(tiny_info, regex=pattern)
