import random

import pytest

from endstop.engines.prediction import PredictionCursor

TEXT = "one: a = f(x); two: b = f(x); three: c = g(y); end"


def after(reply, prediction=TEXT):
    """The cursor after a reply, with a token for each character."""
    cursor = PredictionCursor(tuple(map(ord, prediction)))
    cursor.advance(map(ord, reply))
    return cursor


@pytest.mark.parametrize(
    ("reply", "following"),
    [
        ("", "one: a"),
        ("```\no", "ne: a "),  # a preamble
        ("one: Z", " = f(x"),  # a replacement, before anything has matched again
        ("one: ZZZ =", " f(x);"),
        ("one: a = f(x); two: Z = f(x); t", "hree: "),  # the same text comes earlier too
        ("one: a = f(x); ZZZZZZZZZZZZZZZZZZZZt", "wo: b "),  # an insertion
        ("one: a = f(x); thr", "ee: c "),  # a deletion
        ("one: a = f(x); three: c = g(y); two", ": b = "),  # a move
        (TEXT, ""),
        (TEXT + "ZZ", ""),
    ],
)
def test_the_cursor_finds_its_place_after_an_edit(reply, following):
    assert "".join(map(chr, after(reply).next_tokens(6))) == following


@pytest.mark.parametrize(
    ("reply", "num_lacking"),
    [
        (TEXT, 0),
        (f"```\n{TEXT}\n```", 0),
        (TEXT + TEXT, 0),
        (TEXT.replace("g", "ZZZ"), 1),
        (TEXT.replace("two: b = f(x); ", ""), 15),
        (TEXT[:20], len(TEXT) - 20),
        ("ZZZZ", len(TEXT)),
    ],
)
def test_the_tokens_that_appear_in_the_reply_are_accepted(reply, num_lacking):
    assert after(reply).num_accepted_tokens == len(TEXT) - num_lacking


def test_no_more_is_accepted_than_either_text_has():
    rng = random.Random(0)
    for _ in range(300):
        reply, prediction = ("".join(rng.choices("abc", k=rng.randrange(40))) for _ in range(2))
        assert after(reply, prediction).num_accepted_tokens <= min(len(reply), len(prediction))
