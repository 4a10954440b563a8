"""An Earley parser over characters, which always knows the shortest text that would end its sentence.

It has no lexer, so a terminal may end wherever it matches. Its columns never change once they are built, which lets the
states of any number of replies share them.
"""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

from endstop.guidance.grammars.productions import Production, Productions
from endstop.guidance.grammars.rules import Token
from endstop.guidance.parser_state import ParserState
from endstop.guidance.patterns import search, terms, utf8
from endstop.guidance.patterns.terms import Term
from endstop.guidance.spelling import token_marker

_SENTENCE = -1  # the nonterminal above the start


class _Slot:
    """A place in a production: before `symbol`, or at its end if that is None."""

    def __init__(self, head: int, symbol: int | Term | None, following: "_Slot | None", rest: bytes) -> None:
        self.head = head
        self.symbol = symbol
        self.following = following or self
        self.rest = rest  # the shortest text from here to the production's end


class _Item(NamedTuple):
    slot: _Slot
    origin: "_Column"  # where its production began

    def advanced(self) -> "_Item":
        return _Item(self.slot.following, self.origin)

    @property
    def ending(self) -> bytes:
        return self.slot.rest + self.origin.endings[self.slot.head]


class _Column:
    """What a position leaves for later ones: the items that wait there for each nonterminal."""

    def __init__(self) -> None:
        self.waiting: dict[int, list[_Item]] = {}
        self.endings = {_SENTENCE: b""}  # the shortest text after each nonterminal that begins here

    def find_endings(self) -> None:
        has_changed = True
        while has_changed:
            has_changed = False
            for nonterminal, items in self.waiting.items():
                known = (item.advanced().ending for item in items if item.slot.head in item.origin.endings)
                if (best := min(known, key=_shortness)) != self.endings.get(nonterminal):
                    self.endings[nonterminal], has_changed = best, True


class _Table:
    """A grammar's productions as slots, with the shortest text of each nonterminal."""

    def __init__(self, productions: Productions) -> None:
        self.shortest: dict[int, bytes] = {}
        has_changed = True
        while has_changed:
            has_changed = False
            for head, options in enumerate(productions):
                texts = (b"".join(map(self._text_of, each)) for each in options if self._is_known(each))
                if (best := min(texts, key=_shortness, default=None)) != self.shortest.get(head) and best is not None:
                    self.shortest[head], has_changed = best, True
        self.firsts = [[self._slots(head, each) for each in options] for head, options in enumerate(productions)]
        self.sentence = self._slots(_SENTENCE, (0,))

    def _is_known(self, production: Production) -> bool:
        return all(symbol in self.shortest for symbol in production if isinstance(symbol, int))

    def _text_of(self, symbol: int | Term) -> bytes:
        if isinstance(symbol, int):
            return self.shortest[symbol]
        if isinstance(symbol, Token):
            return token_marker(symbol.example_id)
        if not (texts := search.matches(symbol, 1)):
            raise ValueError("no text was found for one of its terminals")
        return texts[0].encode()

    def _slots(self, head: int, production: Production) -> _Slot:
        slot = _Slot(head, None, None, b"")
        for symbol in reversed(production):
            slot = _Slot(head, symbol, slot, self._text_of(symbol) + slot.rest)
        return slot


@dataclass(frozen=True)
class EarleyState(ParserState):
    """The parser state of a context-free grammar."""

    _table: _Table
    _reading: dict[_Item, Term]  # the items that are in a terminal, each with what that terminal still lacks
    _awaiting: tuple[_Item, ...] = ()  # the items whose next symbol is a token
    _is_sentence: bool = False
    _partial: bytes = b""  # the first bytes of an unfinished UTF-8 character

    @classmethod
    def start(cls, productions: Productions) -> Self:
        table = _Table(productions)
        return cls(table, {})._with_items([_Item(table.sentence, _Column())], {})

    @property
    def is_final(self) -> bool:
        return not self._reading and not self._awaiting

    @cached_property
    def named_tokens(self) -> list[int]:  # type: ignore[override]
        return [token.token_id for token, _ in self._awaited_tokens() if not token.is_negated]

    def extend(self, data: bytes) -> Self | None:
        if (decoded := utf8.split(self._partial + data)) is None:
            return None
        text, partial = decoded
        state = self
        for character in text:
            rests = {item: terms.derive(term, character) for item, term in state._reading.items()}
            matched = [item.advanced() for item, term in rests.items() if term.matches_empty]
            state = state._with_items(matched, {item: term for item, term in rests.items() if term.max_length})
        if partial:
            state = type(self)(self._table, state._reading, _partial=partial)
        return state if state._is_sentence or not state.is_final else None

    def extend_token(self, token_id: int, data: bytes) -> Self | None:
        """A token may both be one that the grammar names and have text that it takes. Both readings are kept."""
        as_text = self.extend(data) if data else None
        matched = [
            item.advanced()
            for token, item in self._awaited_tokens()
            if (bool(data) and token_id != token.token_id if token.is_negated else token_id == token.token_id)
        ]
        if not matched:
            return as_text
        if as_text is None or as_text._partial:
            return self._with_items(matched, {})
        both = self._with_items([*matched, *as_text._awaiting], dict(as_text._reading))
        return type(self)(self._table, both._reading, both._awaiting, both._is_sentence or as_text._is_sentence)

    def candidates(self) -> Iterator[bytes]:
        endings = {item.ending for item in self._awaiting} | ({b""} if self._is_sentence else set())
        for item, term in self._reading.items():
            heads = search.samples(term, *utf8.code_range(self._partial)) if self._partial else [""]
            texts = (head + tail for head in heads for tail in search.matches(terms.after(term, head), 1))
            endings.update(text.encode()[len(self._partial) :] + item.advanced().ending for text in texts)
        return iter(sorted(endings, key=_shortness))

    def _awaited_tokens(self) -> Iterator[tuple[Token, _Item]]:
        return ((item.slot.symbol, item) for item in self._awaiting if isinstance(item.slot.symbol, Token))

    def _with_items(self, items: Iterable[_Item], reading: dict[_Item, Term]) -> Self:
        """Returns the state at a new position, given the items that have reached it. It takes over `reading`."""
        table, column = self._table, _Column()
        awaiting, is_sentence = [], False
        agenda, seen = list(items), set()
        for item in agenda:  # the list grows during the loop
            if item in seen:
                continue
            seen.add(item)
            match item.slot.symbol:
                case None:
                    is_sentence |= item.slot.head == _SENTENCE
                    agenda += map(_Item.advanced, item.origin.waiting.get(item.slot.head, ()))
                case int(nonterminal):
                    if nonterminal not in column.waiting:
                        agenda += (_Item(slot, column) for slot in table.firsts[nonterminal])
                    column.waiting.setdefault(nonterminal, []).append(item)
                    if not table.shortest[nonterminal]:
                        agenda.append(item.advanced())
                case Token():
                    awaiting.append(item)
                case Term() as terminal:
                    reading[item] = terms.either([terminal, reading.get(item, terms.NOTHING)])
                    if terminal.matches_empty:
                        agenda.append(item.advanced())
        column.find_endings()
        reading = {item: term for item, term in reading.items() if term is not terms.NOTHING}
        return type(self)(table, reading, tuple(awaiting), is_sentence)


def _shortness(text: bytes) -> tuple[int, bytes]:
    return len(text), text
