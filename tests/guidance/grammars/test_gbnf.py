"""GBNF as llama.cpp reads it. `benchmarks.gbnf` checks the table of cases against llama.cpp's own validator."""

import re

import pytest

from benchmarks.gbnf import CASES
from benchmarks.guiding import passes_unchanged
from endstop.guidance import compile_constraint
from endstop.protocol.errors import RequestError
from tests.guidance.driving import random_replies


@pytest.mark.parametrize(("grammar", "good", "bad"), CASES, ids=range(len(CASES)))
def test_it_takes_what_llama_cpp_takes_and_every_reply_is_closed(grammar, good, bad, info):
    compiled = compile_constraint(info, grammar=grammar)
    assert [text for text in good + bad if passes_unchanged(compiled, text)] == good
    assert all(passes_unchanged(compiled, reply.text) for reply in random_replies(compiled, spares=(0, 9), seeds=1))


def test_a_token_rule_takes_that_token_and_no_other_spelling_of_its_text(small_info):
    dot, joined = (small_info.speller.token_for(text) for text in (b".", b")."))
    compiled = compile_constraint(small_info, grammar=f'root ::= [a-z]+ ")" <[{dot}]>')
    for reply in random_replies(compiled):
        assert (reply.token_ids[-1], bool(re.fullmatch(r"[a-z]+\)\.", reply.text))) == (dot, True)
    guide = compiled.guide(9, prefill="a")
    assert not guide.accept(joined)


def test_special_tokens_are_named_by_their_text_and_may_be_excluded(small_info, small_tokenizer):
    opener, closer = small_tokenizer.convert_tokens_to_ids(["<repo_name>", "<file_sep>"])
    grammar = 'root ::= <repo_name> (!<file_sep>){2,} <file_sep> "ok" <|im_end|>'
    compiled = compile_constraint(small_info, grammar=grammar)
    word = small_info.speller.token_for(b" word")
    for budget in (5, 6, 30):
        guide, token_ids = compiled.guide(budget), []
        while not guide.is_finished:  # the model wants nothing but that word
            if guide.accept(token_id := word if guide.mask()[word] else int(guide.mask().argmax())):
                token_ids.append(token_id)
        assert token_ids[:-1] == [opener, *[word] * (budget - 3), closer]
        assert (small_info.content[token_ids[-1]], guide.fallback) == (b"ok", None)


@pytest.mark.parametrize("layout", ["\ufeff{}", "# a comment\r\n{}\r\n", "\n\t{}  \n\n"])
def test_how_the_file_is_saved_changes_nothing(layout, tiny_info):
    assert passes_unchanged(compile_constraint(tiny_info, grammar=layout.format('root ::= "a" b\r\nb ::= "c"')), "ac")


@pytest.mark.parametrize(
    ("grammar", "cause"),
    [
        ('root ::= "a\\q"', "an escape is unknown on line 1"),
        ('root ::= "a"\nb ::= [a-z', "still open on line 2"),
        ('root ::= "\\ud800"', "UTF-8 cannot write"),
        ('root ::= "a"{3,2}', "greater count first"),
        ('root ::= "a" root', "can ever end its rule root"),
        ("root ::= [z-a]", "can ever end its rule root"),
        ("root ::= <[99999]>", "no token 99999"),
        ("root ::= <nothing>", "no token <nothing>"),
        ('root ::= ("(" root ")"){0,99999}', "at most 10000 times"),
        ('root ::= ("a"{999}){999}', "over 100000 characters"),
        ("root ::= " + "(" * 5000 + '"a"' + ")" * 5000, "nest too deeply"),
    ],
    ids=range(11),
)
def test_a_mistake_is_named(grammar, cause, tiny_info):
    with pytest.raises(RequestError, match=re.escape(cause)) as refusal:
        compile_constraint(tiny_info, grammar=grammar)
    assert (refusal.value.status, refusal.value.code) == (400, "invalid_constraint")
