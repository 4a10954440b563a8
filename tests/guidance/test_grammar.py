import lark
import pytest

from benchmarks.guiding import passes_unchanged, prepare, random_reply
from endstop.errors import RequestError
from endstop.messages import Constraint
from tests.guidance.driving import random_replies

SUM = """
?start: sum
sum: product (("+" | "-") product)*
product: atom ("*" atom)*
?atom: NUMBER | "(" sum ")"
NUMBER: /[0-9]+/
"""
SUM_GBNF = """
root    ::= product (("+" | "-") product)*
product ::= atom ("*" atom)*   # binds tighter
atom    ::= [0-9]+ | "(" root ")"
"""
QUERY = r"""
start: "SELECT " NAME (", " NAME)* " FROM " NAME (" WHERE " test)? ";"
test: NAME " = " (INT | ESCAPED_STRING) | "(" test " AND " test ")"
NAME: /[a-z_]+/
%import common.INT
%import common.ESCAPED_STRING
"""
TAGS = """
start: node
node: "<a>" (node | TEXT)* "</a>" | "<list>" node node+ "</list>"
TEXT: /[a-z ]+/
"""


@pytest.mark.parametrize(
    ("source", "judge", "sentence"),
    [
        (SUM, SUM, "(1+2)*34"),
        (SUM_GBNF, SUM, "((1))-2"),
        (QUERY, QUERY, 'SELECT a, b FROM t WHERE (a = 1 AND b = "x");'),
        (TAGS, TAGS, "<list><a>x</a><a></a></list>"),
    ],
    ids=["lark", "gbnf", "query", "tags"],
)
def test_replies_are_closed_and_parse(source, judge, sentence, lexicon):
    guides, required = prepare(Constraint("grammar", source), lexicon)
    parser = lark.Lark(judge)
    for reply in random_replies(guides, required, lexicon, seeds=3):
        assert parser.parse(reply.text) is not None
    assert passes_unchanged(guides, lexicon.encode(sentence.encode()), budget=60)


def test_a_budget_that_holds_no_sentence_ends_unfinished_but_within_the_grammar(small_lexicon):
    guides, _ = prepare(Constraint("grammar", QUERY), small_lexicon)
    reply = random_reply(guides.new(3), small_lexicon, 3, seed=0)
    assert (reply.is_finished, len(reply.token_ids), reply.text[:7]) == (False, 3, "SELECT ")


@pytest.mark.parametrize(
    ("source", "cause"), [("start: absent", "absent"), ("root ::= (", "GBNF"), ("", "grammar"), ('other: "a"', "start")]
)
def test_a_bad_grammar_is_refused(source, cause, tiny_lexicon):
    with pytest.raises(RequestError, match=cause):
        prepare(Constraint("grammar", source), tiny_lexicon)
