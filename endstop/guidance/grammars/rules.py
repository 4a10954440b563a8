"""A grammar as terms, whichever notation it came in, and the rewriting that makes as much of it regular as it can."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from endstop.guidance.patterns import terms
from endstop.guidance.patterns.terms import EMPTY, NOTHING, Term

_MAX_INLINED_SIZE = 20_000  # in operators. A larger rule stays a rule, since each use of it would be written out.


@dataclass(frozen=True, eq=False, kw_only=True)
class _Leaf(Term):
    """A part of a rule that is not text. It cannot be derived, and its lengths are only placeholders."""

    min_length: int = 1
    max_length: float = math.inf
    matches_empty: bool = False


@dataclass(frozen=True, eq=False, kw_only=True)
class Reference(_Leaf):
    """Stands for a rule. A grammar has one object for each name."""

    name: str


@dataclass(frozen=True, eq=False, kw_only=True)
class Token(_Leaf):
    """Matches one token by its id or, if `is_negated`, any one other token of text."""

    token_id: int
    is_negated: bool
    example_id: int  # a token that it matches


class Grammar:
    """The rules of a context-free grammar. A reader fills it in, and `simplify` gets it ready for use."""

    def __init__(self, start_name: str) -> None:
        self.rules: dict[Reference, Term] = {}
        self._references: dict[str, Reference] = {}
        self.start = self.reference(start_name)

    def reference(self, name: str) -> Reference:
        return self._references.setdefault(name, Reference(name=name))

    def define(self, name: str, term: Term) -> None:
        self.rules[self.reference(name)] = term

    def dead_rules(self) -> list[Reference]:
        """Returns the rules in use that match no finite text. Raises `ValueError` if one in use is not defined."""
        used, live = self._used_rules(), set[Term]()
        while more := {rule for rule in reversed(used) if rule not in live and _can_end(self.rules[rule], live)}:
            live |= more
        return [rule for rule in used if rule not in live]

    def simplify(self) -> None:
        """Removes dead branches, and writes each rule that is regular into those that use it.

        Raises `ValueError` if the grammar matches nothing.
        """
        dead = self.dead_rules()
        if self.start in dead:
            raise ValueError(f"no text can ever end its rule {dead[-1].name}, and so none can end {self.start.name}")
        inlined: dict[Term, Term] = dict.fromkeys(dead, NOTHING)
        pending = [rule for rule in reversed(self._used_rules()) if rule not in dead]
        num_inlined = -1
        while num_inlined < len(inlined):
            num_inlined = len(inlined)
            for rule in pending:
                body = self.rules[rule] = _without_tail_recursion(_substituted(self.rules[rule], inlined.get), rule)
                if is_regular(body) and _is_small(body):
                    inlined[rule] = body
            pending = [rule for rule in pending if rule not in inlined]
        self.rules = {rule: self.rules[rule] for rule in self._used_rules()}

    def _used_rules(self) -> list[Reference]:
        used, seen = [self.start], {self.start}
        for rule in used:  # the list grows during the loop
            if rule not in self.rules:
                raise ValueError(f"it has no rule named {rule.name}")
            found = {each for each in _walk(self.rules[rule]) if isinstance(each, Reference)} - seen
            used += sorted(found, key=lambda each: each.name)
            seen |= found
        return used


def is_regular(term: Term) -> bool:
    """Whether the term has only text, and neither rules nor tokens."""
    return not any(isinstance(each, _Leaf) for each in _walk(term))


def _children(term: Term) -> list[Term]:
    if isinstance(term, terms.Concatenation | terms.Alternation):
        return list(term.parts)
    return [term.body] if isinstance(term, terms.Repeat) else []


def _walk(term: Term) -> Iterator[Term]:
    unvisited = [term]
    while unvisited:
        yield (term := unvisited.pop())
        unvisited += _children(term)


def _is_small(term: Term) -> bool:
    return all(count < _MAX_INLINED_SIZE for count, _ in enumerate(_walk(term)))


def _can_end(term: Term, live: set[Term]) -> bool:
    match term:
        case Reference():
            return term in live
        case terms.Alternation(parts=options):
            return any(_can_end(option, live) for option in options)
    return term.matches_empty or (term is not NOTHING and all(_can_end(each, live) for each in _children(term)))


def _substituted(term: Term, replacement: Callable[[Term], Term | None]) -> Term:
    match term:
        case terms.Concatenation(parts=parts):
            return terms.sequence(*(_substituted(part, replacement) for part in parts))
        case terms.Alternation(parts=options):
            return terms.either(_substituted(option, replacement) for option in options)
        case terms.Repeat(body=body, least=least, most=most):
            return terms.repeat(_substituted(body, replacement), least, most)
    return replacement(term) or term


def _without_tail_recursion(body: Term, rule: Reference) -> Term:
    """Rewrites `x: a x | b` as `x: a* b`."""
    before, others = _split_tail(body, rule)
    return body if before is NOTHING else terms.sequence(terms.repeat(before), others)


def _split_tail(term: Term, rule: Reference) -> tuple[Term, Term]:
    """Returns `a` and `b` such that the term is `a rule | b`."""
    match term:
        case Reference() if term is rule:
            return EMPTY, NOTHING
        case terms.Concatenation(parts=(*leading, last)):
            before, others = _split_tail(last, rule)
            return terms.sequence(*leading, before), terms.sequence(*leading, others)
        case terms.Alternation(parts=options):
            befores, rests = zip(*(_split_tail(option, rule) for option in options), strict=True)
            return terms.either(befores), terms.either(rests)
        case terms.Repeat(body=body, least=0, most=1):
            before, others = _split_tail(body, rule)
            return before, terms.repeat(others, 0, 1)
    return NOTHING, term
