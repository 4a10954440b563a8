"""Reads GBNF, the grammar notation of llama.cpp.

Whatever llama.cpp takes means the same here. A little more is taken: `_` in names, a rule that goes on over several
lines without brackets, and left recursion.
"""

import re

from endstop.guidance.grammars.reader import Reader
from endstop.guidance.grammars.rules import Grammar, Token
from endstop.guidance.patterns import charsets, terms
from endstop.guidance.patterns.terms import Term
from endstop.guidance.vocabulary import Vocabulary

_NAME = r"[A-Za-z0-9_-]++"
_FIRST_RULE = re.compile(rf"\ufeff?(?:\s|#[^\r\n]*+)*+{_NAME}\s*::=")
_CONTROL_ESCAPES = {"t": "\t", "r": "\r", "n": "\n"}


def is_gbnf(source: str) -> bool:
    return bool(_FIRST_RULE.match(source) or re.search(r"^root\s*::=", source, re.M))


def read_gbnf(source: str, vocabulary: Vocabulary) -> Grammar:
    """Raises `ValueError`, with the line, for a mistake. The vocabulary is for rules that name tokens."""
    return _GbnfReader(source, vocabulary).read()


class _GbnfReader(Reader):
    def __init__(self, source: str, vocabulary: Vocabulary) -> None:
        super().__init__(source, r"(?:[ \t\r\n]|#[^\r\n]*)*")
        self._vocabulary = vocabulary
        self._grammar = Grammar("root")

    def read(self) -> Grammar:
        while not self._take(r"\Z"):
            name = self._expect(rf"({_NAME})\s*::=", "a rule's name and ::=")[1]
            self._grammar.define(name, self._alternatives())
        return self._grammar

    def _alternatives(self) -> Term:
        options = [self._sequence()]
        while self._take(r"\|"):
            options.append(self._sequence())
        return terms.either(options)

    def _atom(self) -> Term | None:
        if self._take('"'):
            return self._literal()
        if self._take(r"\["):
            return self._character_class()
        if self._take(r"\."):
            return terms.ANY_CHARACTER
        if self._take(r"\("):
            group = self._alternatives()
            self._expect(r"\)", "a closing )")
            return group
        if match := self._take(r"(!?)(<\[(\d+)\]>|<[^>]*>)"):
            return self._token(int(match[3]) if match[3] else self._token_id(match[2]), is_negated=bool(match[1]))
        if match := self._take(rf"{_NAME}(?!\s*::=)"):
            return self._grammar.reference(match[0])
        return None

    def _literal(self) -> Term:
        codes = []
        while not self._take_adjacent('"'):
            codes.append(self._character())
        if not all(charsets.contains(charsets.EVERYTHING, code) for code in codes):
            self._fail("a literal has a code point that UTF-8 cannot write")
        return terms.word("".join(map(chr, codes)))

    def _character_class(self) -> Term:
        is_negated, ranges = bool(self._take_adjacent(r"\^")), []
        while not self._take_adjacent(r"\]"):
            first = self._character()
            last = self._character() if self._take_adjacent(r"-(?!\])") else first
            if first <= min(last, charsets.END - 1):
                ranges.append((first, min(last + 1, charsets.END)))
        outside = charsets.complement(charsets.union(ranges))
        return terms.one_of(outside if is_negated else charsets.complement(outside))

    def _character(self) -> int:
        if match := self._take_adjacent(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})"):
            return int(match[0][2:], 16)
        if match := self._take_adjacent(r'\\([trn\\"\[\]-])'):
            return ord(_CONTROL_ESCAPES.get(match[1], match[1]))
        cause = "an escape is unknown" if self._offset < len(self._source) else "a literal or a class is still open"
        return ord((self._take_adjacent(r"[^\\]") or self._fail(cause))[0])

    def _token_id(self, text: str) -> int:
        if text.encode() not in self._vocabulary.token_bytes:
            self._fail(f"this model has no token {text}")
        return self._vocabulary.token_bytes.index(text.encode())

    def _token(self, token_id: int, is_negated: bool) -> Term:
        vocabulary = self._vocabulary
        if token_id >= vocabulary.size:
            self._fail(f"this model has no token {token_id}")
        if not is_negated:
            # The end token follows every whole reply, and nothing can follow it.
            is_end = token_id in vocabulary.end_ids
            return terms.EMPTY if is_end else Token(token_id=token_id, is_negated=False, example_id=token_id)
        letters = (each for each, data in enumerate(vocabulary.content_bytes) if data.isalpha() and each != token_id)
        return Token(token_id=token_id, is_negated=True, example_id=next(letters))
