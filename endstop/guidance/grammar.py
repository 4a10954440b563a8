"""Lark and GBNF grammars. llguidance parses them; endings are found by walking its parser a byte at a time."""

import os
import re
import string
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from typing import Self

from llguidance import LLMatcher, LLTokenizer
from llguidance.gbnf_to_lark import gbnf_to_lark

from endstop.errors import bad_constraint
from endstop.guidance.lexicon import llguidance_tokenizer
from endstop.guidance.matcher import new_matcher
from endstop.guidance.prefix import Prefix

_END = 256
_MAX_CHOICES = 200  # in one walk; a forced byte is no choice
_MAX_ENDING_BYTES = 4096
_MAX_SKIPPED = 8
_CLOSERS = "\"')]}>`;.\n"
_PREFERENCE = bytes(
    dict.fromkeys((_CLOSERS + string.digits + string.ascii_letters).encode() + bytes(range(0x20, 0xFF)))
)
_PREFERENCE += bytes(byte for byte in range(0x20) if byte not in _PREFERENCE)
_GBNF_RULE = re.compile(r"^\s*[\w-]+\s*::=", re.M)


def compile_grammar(source: str) -> str:
    """In llguidance's own form."""
    try:
        lark = gbnf_to_lark(source) if _GBNF_RULE.search(source) else _without_tree_marks(source)
    except Exception as error:  # the converter raises bare exceptions
        raise bad_constraint(f"The GBNF grammar cannot be read: {str(error)[:300]}") from None
    grammar = LLMatcher.grammar_from_lark(lark)
    matcher = new_matcher(_byte_tokenizer(), grammar)
    if not any(matcher.compute_bitmask()) or matcher.is_error():
        raise bad_constraint(f"The grammar cannot be used: {matcher.get_error()[:300].strip() or 'it matches nothing'}")
    return grammar


def _without_tree_marks(lark: str) -> str:
    """`?rule` and `!rule` only shape Lark's parse tree."""
    return re.sub(r"^([ \t]*)[?!]+(?=\w+\s*:)", r"\1", lark, flags=re.M)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return llguidance_tokenizer([bytes([byte]) for byte in range(0xFF)] + [b""], list)


class _Parser:
    """One reply's prefixes share it, and each winds it to its own text."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.matcher = matcher
        self._text = b""

    def seek(self, text: bytes) -> bool:
        shared = min(len(text), len(self._text))
        if text[:shared] != self._text[:shared]:
            start = max(0, shared - _MAX_ENDING_BYTES - 1024)  # texts differ only near their ends
            shared = start + len(os.path.commonprefix([text[start:], self._text[start:]]))
        if shared < len(self._text):
            self.matcher.rollback(len(self._text) - shared)
        count = self.matcher.try_consume_tokens(list(text[shared:])) if shared < len(text) else 0
        self._text = text[: shared + count]
        return len(self._text) == len(text) and not self.matcher.is_error()

    def is_ending(self, data: bytes) -> bool:
        if self.matcher.is_stopped():
            return not data and self.matcher.is_accepting()
        return self.matcher.validate_tokens([*data, _END]) == len(data) + 1


@dataclass
class GrammarPrefix(Prefix):
    _parser: _Parser
    _text: bytes = b""
    _hint: bytes = b""  # the last ending that was found, for this prefix or a shorter one

    may_lack_ending = True

    @classmethod
    def start(cls, grammar: str) -> Self:
        return cls(_Parser(new_matcher(_byte_tokenizer(), grammar)))

    def fresh(self) -> Self:
        self._parser.seek(b"")
        return type(self)(_Parser(self._parser.matcher.deep_copy()))

    @property
    def is_final(self) -> bool:
        return self._parser.seek(self._text) and self._parser.matcher.is_stopped()

    def extend(self, data: bytes) -> Self | None:
        text = self._text + data
        return type(self)(self._parser, text, self._hint.removeprefix(data)) if self._parser.seek(text) else None

    def endings(self) -> Iterator[bytes]:
        self._parser.seek(self._text)
        tails = [b"", *(self._hint[start:] for start in reversed(range(min(_MAX_SKIPPED, len(self._hint)))))]
        if (known := next(filter(self._parser.is_ending, tails), None)) is not None:
            self._hint = known
            yield known
        for tails_to_try in ([self._hint], []) if self._hint else ([],):
            if (found := self._walk(tails_to_try)) is not None:
                self._hint = found
                yield found

    def _walk(self, tails: list[bytes]) -> bytes | None:
        """Takes the likeliest closer at first, and another byte each time that the same choice comes up again."""
        parser, ending = self._parser, b""
        turns: Counter[bytes] = Counter()
        stops: list[tuple[int, bytes]] = []  # where each choice was met
        while len(stops) < _MAX_CHOICES and len(ending) < _MAX_ENDING_BYTES and parser.seek(self._text + ending):
            if (tail := next(filter(parser.is_ending, [b"", *tails]), None)) is not None:
                return self._without_loops(ending + tail, stops)
            if forced := parser.matcher.compute_ff_bytes():
                ending += forced
                continue
            allowed = parser.matcher.compute_logit_bias()
            if not (choices := _distinct_choices(allowed)):
                return None
            stops.append((len(ending), allowed))
            ending += bytes([choices[turns[allowed] % len(choices)]])
            turns[allowed] += 1
        return None

    def _without_loops(self, ending: bytes, stops: list[tuple[int, bytes]]) -> bytes:
        """What lies between two meetings with the same choice can often go."""
        self._parser.seek(self._text)
        for index in reversed(range(len(stops))):
            start, choice = stops[index]
            for later in reversed(range(index + 1, len(stops))):
                end = stops[later][0]
                if stops[later][1] == choice and self._parser.is_ending(ending[:start] + ending[end:]):
                    ending = ending[:start] + ending[end:]
                    stops[index:] = [(offset - end + start, each) for offset, each in stops[later:]]
                    break
        return ending


def _distinct_choices(allowed: bytes) -> list[int]:
    """Where any digit or letter will do, one of each kind is enough to try."""
    choices = [byte for byte in _PREFERENCE if allowed[byte]]
    for kind in (string.digits.encode(), string.ascii_lowercase.encode(), string.ascii_uppercase.encode()):
        if all(allowed[byte] for byte in kind):
            choices = [byte for byte in choices if byte not in kind[1:]]
    return [byte for byte in choices if byte < 0x80] or choices
