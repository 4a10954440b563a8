"""Writes a GBNF grammar in llguidance's Lark.

Masks are far cheaper for a terminal than for a rule, but a terminal matches greedily, and GBNF has no such notion. So a
rule is used as a terminal only where nothing that may follow it could also extend its match.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import llguidance.gbnf_to_lark as gbnf
import regex

Characters = frozenset[int]  # code points, with `_PAST_ASCII` standing for all those outside ASCII

_PAST_ASCII = 128
_NONE: Characters = frozenset()


class _Lookahead(NamedTuple):
    """What a grammar node's matches can start with, and what can make one longer."""

    may_be_empty: bool
    first: Characters  # the characters that can start a match
    extending: Characters  # the characters that can extend a complete match


def to_lark(source: str) -> str:
    """Returns a GBNF grammar as Lark. Raises `ValueError` if it lacks `root` or a rule that it refers to."""
    rules = {name: rule.alternatives for name, rule in gbnf.GrammarParser().parse(source).items()}
    if missing := sorted({"root"}.union(*map(_references, rules.values())) - rules.keys()):
        raise ValueError(f"it has no rule named {missing[0]}")
    return _LarkWriter(rules).write()


class _LarkWriter:
    """Writes GBNF rule number N as the Lark rule `rN`, as the terminal `TN`, or as both."""

    def __init__(self, rules: dict[str, Any]) -> None:
        self._rules = rules
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._follows = {"root": _NONE}  # the FOLLOW set of each rule that is used as a Lark rule
        self._regular: set[str] = set()  # the rules that reach no recursion, and so can be terminals
        self._lookaheads = dict.fromkeys(rules, _Lookahead(False, _NONE, _NONE))
        while (updated := {name: self._lookahead_of(node) for name, node in rules.items()}) != self._lookaheads:
            self._lookaheads = updated
        while more := {name for name, node in rules.items() if _references(node) <= self._regular} - self._regular:
            self._regular |= more

    def write(self) -> str:
        follows = None
        while follows != self._follows:  # rendering adds to the FOLLOW sets, so repeat until they settle
            follows = dict(self._follows)
            lines = [f"r{self._numbers[name]}: {self._render(self._rules[name], it)}" for name, it in follows.items()]
        lines += [f"T{self._numbers[name]}: {self._render(self._rules[name], None)}" for name in sorted(self._regular)]
        return "\n".join([f"start: r{self._numbers['root']}", *lines])

    def _render(self, node: Any, follow: Characters | None) -> str:
        """Returns a node as Lark. `follow` has the characters that may come next, or is None inside a terminal."""
        match node:
            case gbnf.RuleRefNode(name=name):
                if follow is None or (name in self._regular and not follow & self._lookaheads[name].extending):
                    return f"T{self._numbers[name]}"
                self._follows[name] = self._follows.get(name, _NONE) | follow
                return f"r{self._numbers[name]}"
            case gbnf.AlternativeNode(alternatives=options):
                return "(" + " | ".join(self._render(option, follow) for option in options) + ")"
            case gbnf.SequenceNode(nodes=parts):
                texts = []
                for part in reversed(parts):
                    texts.append(self._render(part, follow))
                    if follow is not None:
                        lookahead = self._lookahead_of(part)
                        follow = lookahead.first | (follow if lookahead.may_be_empty else _NONE)
                return "(" + (" ".join(reversed(texts)) or '""') + ")"
            case gbnf.RepetitionNode(node=body, min_times=least, max_times=most):
                if follow is not None and most != 1:
                    follow |= self._lookahead_of(body).first
                return f"({self._render(body, follow)}){{{least},{'' if most is None else most}}}"
        return str(node)

    def _lookahead_of(self, node: Any) -> _Lookahead:
        match node:
            case gbnf.RuleRefNode(name=name):
                return self._lookaheads[name]
            case gbnf.AlternativeNode(alternatives=options):
                empties, firsts, extending = zip(*map(self._lookahead_of, options), strict=True)
                first = _NONE.union(*firsts)
                return _Lookahead(any(empties), first, _NONE.union(*extending, first if any(empties) else ()))
            case gbnf.SequenceNode(nodes=parts):
                whole = _Lookahead(True, _NONE, _NONE)
                for part in map(self._lookahead_of, parts):
                    whole = _Lookahead(
                        whole.may_be_empty and part.may_be_empty,
                        whole.first | (part.first if whole.may_be_empty else _NONE),
                        part.extending | (whole.extending if part.may_be_empty else _NONE),
                    )
                return whole
            case gbnf.RepetitionNode(node=body, min_times=least, max_times=most):
                once = self._lookahead_of(body)
                again = once.first if least != most else _NONE
                return _Lookahead(once.may_be_empty or least == 0, once.first, once.extending | again)
            case gbnf.LiteralNode(value=text):
                opening = regex.match(r"\\.[0-9A-Fa-f]*|.?", text, regex.S)
                first_pattern = opening[0] if opening and text[:1] == "\\" else regex.escape(text[:1])
                return _Lookahead(not text, _first_characters(first_pattern), _NONE)
        return _Lookahead(False, _first_characters(node.rx), _NONE)


def _references(node: Any) -> set[str]:
    return {node.name} if isinstance(node, gbnf.RuleRefNode) else set().union(*map(_references, node.children()))


@lru_cache(maxsize=1 << 10)
def _first_characters(pattern: str) -> Characters:
    """Returns the characters that a character class or an escape may match first. It may return too many."""
    try:
        compiled = regex.compile(pattern, regex.S)
    except regex.error:
        return frozenset(range(_PAST_ASCII + 1))
    found = {code for code in range(_PAST_ASCII) if compiled.fullmatch(chr(code), partial=True)}
    is_wide = not pattern.isascii() or regex.search(r"^\.$|^\[\^|\\[xuU]", pattern)
    return frozenset(found | {_PAST_ASCII} if is_wide else found)
