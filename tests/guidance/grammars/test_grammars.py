import re

import lark
import pytest

from benchmarks.guiding import passes_unchanged, random_reply
from endstop.guidance import compile_constraint
from endstop.protocol.errors import RequestError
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
LEFT = """
start: path
path: path "." NAME -> member
    // a comment between alternatives
    | path "(" [path ("," path)~0..2] ")"
    | NAME
NAME.2: "x".."y" | "z"i
"""


@pytest.mark.parametrize(
    ("source", "judge", "sentence"),
    [
        (SUM, SUM, "(1+2)*34"),
        (SUM_GBNF, SUM, "((1))-2"),
        (QUERY, QUERY, 'SELECT a, b FROM t WHERE (a = 1 AND b = "x");'),
        (TAGS, TAGS, "<list><a>x</a><a></a></list>"),
        (SUM + '%ignore " "', SUM + '%ignore " "', "(1 + 2) * 34"),
        (LEFT, LEFT, "x.y(x,y.x).y"),
    ],
    ids=["lark", "gbnf", "query", "tags", "ignoring", "left recursion"],
)
def test_replies_are_closed_and_parse(source, judge, sentence, info):
    compiled = compile_constraint(info, grammar=source)
    parser = lark.Lark(judge)
    for reply in random_replies(compiled, seeds=3):
        assert parser.parse(reply.text) is not None
    assert passes_unchanged(compiled, sentence, budget=60)


@pytest.mark.parametrize(
    ("source", "pattern", "sentence"),
    [
        ('root ::= w "s."\nw ::= [a-z]+', r"[a-z]+s\.", "cats."),
        ('root ::= pair+ "\\n"\npair ::= n ws n\nn ::= [0-9]{1,2}\nws ::= " "?', r"(\d{1,2} ?\d{1,2})+\n", "12 34\n"),
        ('root ::= start a-b a_b A-B\nstart ::= "w" | ""\na-b ::= "x"\na_b ::= "y"\nA-B ::= "é"*', "w?xyé*", "xyéé"),
        ('root ::= text ("," text)*\ntext ::= "\\"" [^"]* "\\""', '"[^"]*"(,"[^"]*")*', '"a,b",""'),
        ('start: (\n "<!--" /.+/ /-->/\n)', r"<!--.+-->", "<!--a-->b-->"),
        ('start: "<why>" BODY "</why>" /[0-9]/\nBODY: /.+/', r"<why>.+</why>\d", "<why>a</why>b</why>8"),
        ("start: DIGIT~2..4\n%import common.DIGIT", r"\d{2,4}", "2024"),
        ('start: "yes" | "no" more\nmore: "," more', "yes", "yes"),
        ('start: /\\w+/ ("," start)?', r"[^,]+(,[^,]+)*", "José,北京"),
    ],
)
def test_a_regular_grammar_is_closed_as_its_pattern_would_be(source, pattern, sentence, info):
    compiled = compile_constraint(info, grammar=source)
    assert all(re.fullmatch(pattern, reply.text) for reply in random_replies(compiled))
    assert passes_unchanged(compiled, sentence, budget=60)


def test_a_budget_that_holds_no_sentence_ends_unfinished_but_within_the_grammar(small_info):
    compiled = compile_constraint(small_info, grammar=QUERY + '%ignore "\\t"')
    reply = random_reply(compiled.new_guide(3), small_info, 3, seed=0)
    assert (reply.is_finished, len(reply.token_ids), reply.text.lstrip()[:1]) == (False, 3, "S")


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("start: absent", "absent"),
        ("root ::= (", "GBNF"),
        ("root ::= absent", "no rule named absent"),
        ("", "grammar"),
        ('other: "a"', "start"),
        ('start: "a" start', "can ever end its rule start"),
        ('start: "a" start\n%ignore " "', "can ever end its rule start"),
        ('start: %json {} | "no" more\nmore: "," more', "can ever end its rule more"),
        ('start: x "."\nx[max_tokens=2]: /[a-z ]+/', "max_tokens="),
        ('start: "<" x "."\nx[stop="e"]: /[a-z ]+/', "stop="),
    ],
)
def test_a_bad_grammar_is_refused(source, cause, tiny_info):
    with pytest.raises(RequestError, match=cause):
        compile_constraint(tiny_info, grammar=source)


def test_forks_that_parted_long_ago_each_keep_their_own_text(tiny_info):
    start = compile_constraint(tiny_info, grammar='start: "a" /x+/ "1" | "b" /x+/ "2"\n%ignore " "').guide()
    first, second = start.fork(), start.fork()
    a, b, x, one, two = (tiny_info.content.index(text) for text in (b"a", b"b", b"x", b"1", b"2"))
    first.replay([a, *[x] * 6000])
    second.replay([b, *[x] * 6000])
    assert [guide.fork().accept(end) for guide in (first, second) for end in (one, two)] == [True, False, False, True]
