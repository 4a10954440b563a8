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

from endstop.guidance.gbnf import to_lark
from endstop.guidance.matcher import failure_cause, new_matcher
from endstop.guidance.parser_state import ParserState
from endstop.guidance.tokenizer_info import llguidance_tokenizer
from endstop.protocol.errors import bad_constraint

_END = 256
_MAX_STEPS = 200  # in one search; a run of forced bytes is one
# Most meetings, and whether every letter is tried. The second is for counted repeats and deep nesting, and the third
# for a word that only one suffix ends.
_SEARCHES = ((2, False), (40, False), (1, True))
_MAX_ENDING_BYTES = 4096
_MAX_SKIPPED = 8
_CLOSERS = "\"')]}>/`;.\n"
_PREFERENCE = bytes(
    dict.fromkeys((_CLOSERS + string.digits + string.ascii_letters).encode() + bytes(range(0x20, 0xFF)))
)
_PREFERENCE += bytes(byte for byte in range(0x20) if byte not in _PREFERENCE)
_GBNF_RULE = re.compile(r"^\s*[\w-]+\s*::=", re.M)


def compile_grammar(source: str) -> str:
    """In llguidance's own form."""
    try:
        lark = to_lark(source) if _GBNF_RULE.search(source) else _without_tree_marks(source)
    except Exception as error:  # llguidance's parser raises bare exceptions
        raise bad_constraint(f"The GBNF grammar cannot be read: {str(error)[:300]}") from None
    grammar = LLMatcher.grammar_from_lark(lark)
    matcher = new_matcher(_byte_tokenizer(), grammar)
    if not any(matcher.compute_bitmask()) or matcher.is_error():
        raise bad_constraint(f"The grammar cannot be used: {matcher.get_error()[:300].strip() or 'it matches nothing'}")
    first = next(byte for byte, bias in enumerate(matcher.compute_logit_bias()) if bias)
    if first != _END and matcher.consume_token(first) and not matcher.rollback(1):  # as every search for an ending must
        raise bad_constraint("The grammar cannot be used: max_tokens=, stop= and suffix= on a rule are not supported.")
    return grammar


def _without_tree_marks(lark: str) -> str:
    """`?rule` and `!rule` only shape Lark's parse tree."""
    return re.sub(r"^([ \t]*)[?!]+(?=\w+\s*:)", r"\1", lark, flags=re.M)


@cache
def _byte_tokenizer() -> LLTokenizer:
    return llguidance_tokenizer([bytes([byte]) for byte in range(0xFF)] + [b""], list)


class _Parser:
    """A matcher over single bytes. One reply's states share it, and each winds it to its own text."""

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
        if self.matcher.is_error():  # nothing else can tell which texts the grammar takes
            raise bad_constraint(f"The grammar is too complex to follow: {failure_cause(self.matcher)}. Simplify it.")
        return len(self._text) == len(text)

    def is_ending(self, data: bytes) -> bool:
        if self.matcher.is_stopped():
            return not data and self.matcher.is_accepting()
        return self.matcher.validate_tokens([*data, _END]) == len(data) + 1


@dataclass
class GrammarState(ParserState):
    _parser: _Parser
    _text: bytes = b""
    _hint: bytes = b""  # the last ending that was found, for this text or a shorter one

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

    def candidates(self) -> Iterator[bytes]:
        self._parser.seek(self._text)
        tails = [b"", *(self._hint[start:] for start in reversed(range(min(_MAX_SKIPPED, len(self._hint)))))]
        if (known := next(filter(self._parser.is_ending, tails), None)) is not None:
            self._hint = known
            yield known
        for tails in ([b"", self._hint], [b""]) if self._hint else ([b""],):
            searches = (_Search(self._parser, self._text, tails, *settings) for settings in _SEARCHES)
            if (
                found := next((ending for search in searches if (ending := search.run()) is not None), None)
            ) is not None:
                self._hint = found
                yield found


class _Search:
    """Looks for a habit that ends the text: one byte to take whenever the same set of bytes is on offer.

    The parser's state is hidden, but that set is a fair likeness of it. A habit that keeps meeting one set is taken
    to go in circles, and the choice made last is changed.
    """

    def __init__(self, parser: _Parser, text: bytes, tails: list[bytes], max_meetings: int, is_wide: bool) -> None:
        self._parser = parser
        self._text = text
        self._tails = tails  # endings to try at each step
        self._max_meetings = max_meetings
        self._is_wide = is_wide
        self._steps = iter(range(_MAX_STEPS))

    def run(self, ending: bytes = b"", habits: dict[bytes, bytes] | None = None) -> bytes | None:
        parser, habits = self._parser, habits or {}
        meetings: Counter[bytes] = Counter()
        for _ in self._steps:
            if len(ending) > _MAX_ENDING_BYTES or not parser.seek(self._text + ending):
                break
            if (tail := next(filter(parser.is_ending, self._tails), None)) is not None:
                return ending + tail
            if forced := parser.matcher.compute_ff_bytes():
                ending += forced
                continue
            offer = parser.matcher.compute_logit_bias()
            if offer not in habits:
                choices = (bytes([byte]) for byte in _choices(offer, self._is_wide))
                return next(filter(None, (self.run(ending + byte, habits | {offer: byte}) for byte in choices)), None)
            meetings[offer] += 1
            if meetings[offer] > self._max_meetings:
                break
            ending += habits[offer]
        return None


def _choices(allowed: bytes, is_wide: bool) -> list[int]:
    """Where any digit or letter will do, one of each kind is usually enough to try."""
    choices = [byte for byte in _PREFERENCE if allowed[byte]]
    for kind in (string.digits.encode(), string.ascii_lowercase.encode(), string.ascii_uppercase.encode()):
        if not is_wide and all(allowed[byte] for byte in kind):
            choices = [byte for byte in choices if byte not in kind[1:]]
    return [byte for byte in choices if byte < 0x80] or choices
