from functools import cache

from hypothesis import given
from hypothesis import strategies as st

from endstop.guidance.spelling import Speller

TOKENS = [b"a", b"b", b"c", b"ab", b"bc", b"abca", b"aaaa", b"ca", b""]


@cache
def fewest(text):
    return (text and 1 + min(fewest(text[len(token) :]) for token in TOKENS if token and text.startswith(token))) or 0


@given(st.text("abc", max_size=60).map(str.encode))
def test_a_spelling_is_the_text_in_the_fewest_tokens(text):
    speller = Speller(TOKENS)
    tokens = [TOKENS[token_id] for token_id in speller.tokens(text)]
    assert (b"".join(tokens), len(tokens), speller.spell(text).num_tokens) == (text, fewest(text), fewest(text))


def test_each_token_of_a_long_run_leaves_one_fewer():
    speller, text = Speller(TOKENS), b"a" * 301
    while text:
        rest = text[len(TOKENS[next(speller.tokens(text))]) :]
        assert speller.spell(rest).num_tokens == speller.spell(text).num_tokens - 1
        text = rest


def test_a_byte_with_no_token_cannot_be_spelled():
    assert not Speller(TOKENS).spell(b"abx").is_possible
