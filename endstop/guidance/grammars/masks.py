"""Writes a grammar in llguidance's Lark, from which it computes the masks.

Masks are far cheaper for a long terminal than for a rule over characters. But llguidance's lexer is greedy: while any
terminal can take the next character, none ends. With `"None" | [A-Z] rest`, it would lose `Norway` at the `o`. So each
terminal that could hide another's end is taken apart, until none can.
"""

from collections import defaultdict
from functools import lru_cache

from endstop.guidance.grammars.productions import Productions, Symbol, flatten, is_one_character
from endstop.guidance.grammars.rules import Grammar, Token
from endstop.guidance.patterns import charsets, search, terms
from endstop.guidance.patterns.charsets import CharSet
from endstop.guidance.patterns.rendering import render
from endstop.guidance.patterns.terms import Term

_MAX_LEXER_STATES = 20_000  # to explore in one round. The terminals in any others are taken apart unseen.
_START: CharSet = (charsets.END, charsets.END + 1)  # stands for the edge of the text, and for a named token

_LexerState = frozenset[tuple[Term, Term]]  # each terminal that is under way, with what it still lacks


def to_lark(grammar: Grammar) -> str:
    divided: set[Term] = set()
    while more := _greedy_terminals(productions := flatten(grammar, divided)) - divided:
        divided |= more
    rules = (" | ".join(" ".join(map(_render, each)) or '""' for each in options) for options in productions)
    return "\n".join(["start: r0", *(f"r{number}: {text}" for number, text in enumerate(rules))])


def _render(symbol: Symbol) -> str:
    if isinstance(symbol, int):
        return f"r{symbol}"
    if isinstance(symbol, Token):
        return f"<[{'^' if symbol.is_negated else ''}{symbol.token_id}]>"
    return f"/{render(symbol)}/"


def _greedy_terminals(productions: Productions) -> set[Term]:
    """Returns the terminals that could go on where another, or they themselves, could end and be followed.

    Two terminals can be under way at once only if they begin after the same character.
    """
    follows, precedes = _neighbours(productions, is_backwards=False), _neighbours(productions, is_backwards=True)
    terminals = [each for each in follows if isinstance(each, Term) and not isinstance(each, Token)]
    edges = {edge for each in terminals for edge in precedes[each][::2]}
    starts = {frozenset((it, it) for it in terminals if charsets.contains(precedes[it], edge)) for edge in edges}

    greedy: set[Term] = set()
    unvisited, seen = [state for start in starts for state in _successors(start)], set[_LexerState]()
    for state in unvisited:  # the list grows during the loop
        if state in seen:
            continue
        seen.add(state)
        if len(seen) > _MAX_LEXER_STATES:
            greedy.update(terminal for terminal, _ in state)
            continue
        if after := charsets.union(follows[terminal] for terminal, rest in state if rest.matches_empty):
            greedy.update(it for it, rest in state if charsets.intersection(_edge(rest, is_last=False), after))
        unvisited += _successors(frozenset(pair for pair in state if pair[0] not in greedy or pair[1].matches_empty))
    return {each for each in greedy if not is_one_character(each)}


def _successors(state: _LexerState) -> set[_LexerState]:
    successors = set()
    for character in search.representatives(rest for _, rest in state):
        derived = ((terminal, terms.derive(rest, character)) for terminal, rest in state)
        successors.add(frozenset(pair for pair in derived if pair[1] is not terms.NOTHING))
    return successors - {frozenset()}


def _neighbours(productions: Productions, is_backwards: bool) -> dict[Symbol, CharSet]:
    """Returns the characters that may come just after each symbol (its FOLLOW set), or else just before it."""
    firsts: dict[Symbol, CharSet] = defaultdict(tuple)
    follows: dict[Symbol, CharSet] = defaultdict(tuple, {0: _START})
    nullable: set[Symbol] = set()
    known = None
    while known != (known := (dict(firsts), dict(follows), set(nullable))):
        for head, options in enumerate(productions):
            for production in options:
                first: CharSet = ()  # of the symbols that come after the current one
                is_nullable = True
                for symbol in production if is_backwards else reversed(production):
                    follows[symbol] = charsets.union([follows[symbol], first, follows[head] if is_nullable else ()])
                    own = firsts[symbol] if isinstance(symbol, int) else _edge(symbol, is_last=is_backwards)
                    if symbol in nullable or (isinstance(symbol, Term) and symbol.matches_empty):
                        first = charsets.union([own, first])
                    else:
                        first, is_nullable = own, False
                firsts[head] = charsets.union([firsts[head], first])
                if is_nullable:
                    nullable.add(head)
    return follows


@lru_cache(maxsize=1 << 14)
def _edge(term: Term, is_last: bool) -> CharSet:
    """Returns the characters that a match may begin with, or end with. It may return too many."""
    match term:
        case Token():
            return _START
        case terms.Word(text=text):
            return charsets.of(text[-1:] if is_last else text[:1])
        case terms.OneOf(charset=charset):
            return charset
        case terms.Repeat(body=body):
            return _edge(body, is_last)
        case terms.Alternation(parts=options):
            return charsets.union(_edge(option, is_last) for option in options)
        case terms.Concatenation(parts=parts):
            ordered = parts[::-1] if is_last else parts
            count = next((index + 1 for index, part in enumerate(ordered) if not part.matches_empty), len(parts))
            return charsets.union(_edge(part, is_last) for part in ordered[:count])
    return charsets.EVERYTHING
