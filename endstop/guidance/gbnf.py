"""Writes a GBNF grammar in llguidance's Lark.

Masks are far cheaper for a terminal than for a rule, but a terminal matches greedily, and GBNF has no such notion. So a
rule is used as a terminal only where nothing that may follow it could also prolong it.
"""

from functools import lru_cache
from typing import Any, NamedTuple

import llguidance.gbnf_to_lark as gbnf
import regex

Characters = frozenset[int]  # every code point past ASCII counts as one and the same

_PAST_ASCII = 128
_NONE: Characters = frozenset()


class _Edges(NamedTuple):
    may_be_empty: bool
    first: Characters
    prolonging: Characters  # those that can extend a complete match


def to_lark(source: str) -> str:
    rules = {name: rule.alternatives for name, rule in gbnf.GrammarParser().parse(source).items()}
    if missing := sorted({"root"}.union(*map(_references, rules.values())) - rules.keys()):
        raise ValueError(f"it has no rule named {missing[0]}")
    return _LarkWriter(rules).write()


class _LarkWriter:
    def __init__(self, rules: dict[str, Any]) -> None:
        self._rules = rules
        self._numbers = {name: number for number, name in enumerate(rules)}
        self._follows = {"root": _NONE}  # of those that are used as rules
        self._regular: set[str] = set()  # with no recursion in them
        self._edges = dict.fromkeys(rules, _Edges(False, _NONE, _NONE))
        while (edges := {name: self._edges_of(node) for name, node in rules.items()}) != self._edges:
            self._edges = edges
        while more := {name for name, node in rules.items() if _references(node) <= self._regular} - self._regular:
            self._regular |= more

    def write(self) -> str:
        follows = None
        while follows != self._follows:
            follows = dict(self._follows)
            lines = [f"r{self._numbers[name]}: {self._text(self._rules[name], it)}" for name, it in follows.items()]
        lines += [f"T{self._numbers[name]}: {self._text(self._rules[name], None)}" for name in sorted(self._regular)]
        return "\n".join([f"start: r{self._numbers['root']}", *lines])

    def _text(self, node: Any, follow: Characters | None) -> str:
        """`follow` is what may come next, or None within a terminal."""
        match node:
            case gbnf.RuleRefNode(name=name):
                if follow is None or (name in self._regular and not follow & self._edges[name].prolonging):
                    return f"T{self._numbers[name]}"
                self._follows[name] = self._follows.get(name, _NONE) | follow
                return f"r{self._numbers[name]}"
            case gbnf.AlternativeNode(alternatives=options):
                return "(" + " | ".join(self._text(option, follow) for option in options) + ")"
            case gbnf.SequenceNode(nodes=parts):
                texts = []
                for part in reversed(parts):
                    texts.append(self._text(part, follow))
                    edges = self._edges_of(part)
                    follow = None if follow is None else edges.first | (follow if edges.may_be_empty else _NONE)
                return "(" + (" ".join(reversed(texts)) or '""') + ")"
            case gbnf.RepetitionNode(node=body, min_times=least, max_times=most):
                follow = follow if follow is None or most == 1 else follow | self._edges_of(body).first
                return f"({self._text(body, follow)}){{{least},{'' if most is None else most}}}"
        return str(node)

    def _edges_of(self, node: Any) -> _Edges:
        match node:
            case gbnf.RuleRefNode(name=name):
                return self._edges[name]
            case gbnf.AlternativeNode(alternatives=options):
                empties, firsts, prolonging = zip(*map(self._edges_of, options), strict=True)
                first = _NONE.union(*firsts)
                return _Edges(any(empties), first, _NONE.union(*prolonging, first if any(empties) else ()))
            case gbnf.SequenceNode(nodes=parts):
                whole = _Edges(True, _NONE, _NONE)
                for part in map(self._edges_of, parts):
                    whole = _Edges(
                        whole.may_be_empty and part.may_be_empty,
                        whole.first | (part.first if whole.may_be_empty else _NONE),
                        part.prolonging | (whole.prolonging if part.may_be_empty else _NONE),
                    )
                return whole
            case gbnf.RepetitionNode(node=body, min_times=least, max_times=most):
                once = self._edges_of(body)
                again = once.first if least != most else _NONE
                return _Edges(once.may_be_empty or least == 0, once.first, once.prolonging | again)
            case gbnf.LiteralNode(value=text):
                opening = regex.match(r"\\.[0-9A-Fa-f]*|.?", text, regex.S)
                return _Edges(
                    not text, _matching(opening[0] if opening and text[:1] == "\\" else regex.escape(text[:1])), _NONE
                )
        return _Edges(False, _matching(node.rx), _NONE)


def _references(node: Any) -> set[str]:
    return {node.name} if isinstance(node, gbnf.RuleRefNode) else set().union(*map(_references, node.children()))


@lru_cache(maxsize=1 << 10)
def _matching(pattern: str) -> Characters:
    """The characters with which a class or an escape may start. It errs towards more."""
    try:
        compiled = regex.compile(pattern, regex.S)
    except regex.error:
        return frozenset(range(_PAST_ASCII + 1))
    found = {code for code in range(_PAST_ASCII) if compiled.fullmatch(chr(code), partial=True)}
    is_wide = not pattern.isascii() or regex.search(r"^\.$|^\[\^|\\[xuU]", pattern)
    return frozenset(found | {_PAST_ASCII} if is_wide else found)
