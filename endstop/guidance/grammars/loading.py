"""Reads a grammar in either notation, and chooses the parser that follows its replies."""

from endstop.guidance.grammars.earley import EarleyState
from endstop.guidance.grammars.gbnf import is_gbnf, read_gbnf
from endstop.guidance.grammars.lark import read_lark
from endstop.guidance.grammars.productions import flatten
from endstop.guidance.grammars.rules import Grammar, is_regular
from endstop.guidance.patterns.state import PatternState
from endstop.guidance.vocabulary import Vocabulary


def read_grammar(source: str, vocabulary: Vocabulary) -> Grammar | None:
    """Returns a grammar with no dead branch, or None for one that only llguidance can parse.

    Raises `ValueError` for a grammar that is malformed or can never end.
    """
    if is_gbnf(source):
        grammar = read_gbnf(source, vocabulary)
    else:
        try:
            grammar, is_plain = read_lark(source)
        except ValueError:  # llguidance may know the syntax, and else it names the mistake
            return None
        if not is_plain:
            if dead := grammar.dead_rules():
                raise ValueError(f"no text can ever end its rule {dead[-1].name}")
            return None
    grammar.simplify()
    return grammar


def start_state(grammar: Grammar) -> PatternState | EarleyState:
    """Returns the parser state before any text. A grammar that is regular is followed as a pattern."""
    body = grammar.rules[grammar.start]
    return PatternState(body) if is_regular(body) else EarleyState.start(flatten(grammar))
