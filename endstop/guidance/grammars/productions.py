"""Flattens a grammar's terms into productions, the form that an Earley parser and llguidance both need."""

import math
from collections.abc import Container
from itertools import groupby

from endstop.guidance.grammars.rules import Grammar, Reference, Token, is_regular
from endstop.guidance.patterns import terms
from endstop.guidance.patterns.terms import Term

Symbol = int | Term  # a nonterminal by its number, or else a terminal: a regular term or a `Token`
Production = tuple[Symbol, ...]
Productions = list[list[Production]]  # by nonterminal. The start is number 0.

_MAX_COUNT = 10_000  # of a repetition that is not regular, which takes a nonterminal for each round


def flatten(grammar: Grammar, divided: Container[Term] = ()) -> Productions:
    """Makes each stretch that is regular one terminal, but for those in `divided`, which are taken apart."""
    return _Flattener(grammar, divided).productions


def is_one_character(term: Term) -> bool:
    return term.max_length <= 1 and isinstance(term, terms.Word | terms.OneOf)


class _Flattener:
    def __init__(self, grammar: Grammar, divided: Container[Term]) -> None:
        self._divided = divided
        self.productions: Productions = [[] for _ in grammar.rules]
        self._numbers: dict[Term, int] = {rule: number for number, rule in enumerate(grammar.rules)}
        for number, body in enumerate(grammar.rules.values()):
            self.productions[number] = [self._symbols(body)]

    def _symbols(self, term: Term) -> Production:
        if term is terms.EMPTY:
            return ()
        if isinstance(term, Token) or (term not in self._divided and is_regular(term)):
            return (term,)
        match term:
            case terms.Word(text=text):
                return tuple(map(terms.word, text))
            case terms.Concatenation(parts=(*leading, last)) if term in self._divided:
                return self._symbols(terms.sequence(*leading)) + self._symbols(last)
            case terms.Concatenation(parts=parts):
                runs = ([terms.sequence(*run)] if is_text else run for is_text, run in groupby(parts, is_regular))
                return tuple(symbol for run in runs for part in run for symbol in self._symbols(part))
            case Reference() | terms.Alternation() | terms.Repeat():
                if term not in self._numbers:
                    self._numbers[term] = self._new_nonterminal(term)
                return (self._numbers[term],)
        return (term,)  # an intersection cannot be taken apart

    def _new_nonterminal(self, term: Term) -> int:
        if isinstance(term, terms.Alternation):
            if term in self._divided:
                return self._add([self._symbols(option) for option in term.parts])
            texts = [option for option in term.parts if is_regular(option)]
            options = [*term.parts.difference(texts), *([terms.either(texts)] if texts else [])]
            return self._add([self._symbols(option) for option in options])
        assert isinstance(term, terms.Repeat)
        if term.least > _MAX_COUNT or _MAX_COUNT < term.most < math.inf:
            raise ValueError(f"a part that uses a recursive rule or a token may be repeated at most {_MAX_COUNT} times")
        body = self._symbols(term.body)
        if term.most == math.inf:
            return self._add([body * term.least, (len(self.productions), *body)])
        # Left recursion, as above, since that costs an Earley parser the least for each round.
        exact = [self._add([body * term.least])]
        for _ in range(term.least, int(term.most)):
            exact.append(self._add([(exact[-1], *body)]))
        return self._add([(each,) for each in exact])

    def _add(self, options: list[Production]) -> int:
        self.productions.append(options)
        return len(self.productions) - 1
