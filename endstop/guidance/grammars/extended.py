"""Follows the Lark grammars that need llguidance's own parser: those with `%ignore`, or with one of its extensions.

Endings are found by walking that parser byte by byte, in a search that may fail.
"""

import copy
import os
import string
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cache
from typing import Self

from llguidance import LLMatcher, LLTokenizer

from endstop.guidance.grammars.lark import for_llguidance
from endstop.guidance.matcher import failure_cause, new_matcher
from endstop.guidance.parser_state import ParserState
from endstop.guidance.tokenizer_info import llguidance_tokenizer
from endstop.protocol.errors import bad_constraint

_END = 256  # the end token of `_byte_tokenizer`
_MAX_STEPS = 200  # in one search; a run of forced bytes counts as one step
# The `max_visits` and `is_wide` of each search, in the order tried. The second is for counted repeats and deep nesting,
# and the third for a word that only one suffix ends.
_SEARCHES = ((2, False), (40, False), (1, True))
_MAX_ENDING_BYTES = 4096
_MAX_HINT_SUFFIXES = 8  # the last ending is tried again without its first 0 to 7 bytes
_CLOSERS = "\"')]}>/`;.\n"
_PREFERENCE = bytes(
    dict.fromkeys((_CLOSERS + string.digits + string.ascii_letters).encode() + bytes(range(0x20, 0xFF)))
)
_PREFERENCE += bytes(byte for byte in range(0x20) if byte not in _PREFERENCE)


def compile_extended(source: str) -> str:
    """Returns a Lark grammar in llguidance's own form. Raises `RequestError` if it cannot be used."""
    grammar = LLMatcher.grammar_from_lark(for_llguidance(source))
    matcher = new_matcher(_byte_tokenizer(), grammar)
    if not any(matcher.compute_bitmask()) or matcher.is_error():
        raise bad_constraint(f"The grammar cannot be used: {matcher.get_error()[:300].strip() or 'it matches nothing'}")
    first = next(byte for byte, bias in enumerate(matcher.compute_logit_bias()) if bias)
    # Every search for an ending rolls the matcher back, which these rule options prevent.
    if first != _END and matcher.consume_token(first) and not matcher.rollback(1):
        raise bad_constraint("The grammar cannot be used: max_tokens=, stop= and suffix= on a rule are not supported.")
    return grammar


@cache
def _byte_tokenizer() -> LLTokenizer:
    return llguidance_tokenizer([bytes([byte]) for byte in range(0xFF)] + [b""], list)


class _Parser:
    """An llguidance matcher over single bytes. A reply's states share one, and each seeks to its own text first."""

    def __init__(self, matcher: LLMatcher) -> None:
        self.matcher = matcher
        self._text = b""

    def seek(self, text: bytes) -> bool:
        """Rolls the matcher back and forward to the end of `text`. Returns False if the grammar rejects the text."""
        shared = min(len(text), len(self._text))
        if text[:shared] != self._text[:shared]:
            start = max(0, shared - _MAX_ENDING_BYTES - 1024)  # one reply's texts differ only near their ends
            if text[:start] != self._text[:start]:  # but forks of a guide may have parted long ago
                start = 0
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
class ExtendedState(ParserState):
    """The parser state of such a grammar: the text so far, and a parser shared with the reply's other states."""

    _parser: _Parser
    _text: bytes = b""
    _hint: bytes = b""  # the last ending that was found, for this text or a shorter one

    may_lack_ending = True

    @classmethod
    def start(cls, grammar: str) -> Self:
        return cls(_Parser(new_matcher(_byte_tokenizer(), grammar)))

    def for_reply(self) -> Self:
        """Returns the state with a parser of its own, without compiling the grammar again."""
        parser = copy.copy(self._parser)
        parser.matcher = parser.matcher.deep_copy()
        return replace(self, _parser=parser)

    @property
    def is_final(self) -> bool:
        return self._parser.seek(self._text) and self._parser.matcher.is_stopped()

    def extend(self, data: bytes) -> Self | None:
        text = self._text + data
        return type(self)(self._parser, text, self._hint.removeprefix(data)) if self._parser.seek(text) else None

    def candidates(self) -> Iterator[bytes]:
        self._parser.seek(self._text)
        tails = [b"", *(self._hint[start:] for start in reversed(range(min(_MAX_HINT_SUFFIXES, len(self._hint)))))]
        if (known := next(filter(self._parser.is_ending, tails), None)) is not None:
            self._hint = known
            yield known
        if self._hint:
            yield from self._search([b"", self._hint])
        yield from self._search([b""])

    def _search(self, tails: list[bytes]) -> Iterator[bytes]:
        """Yields the first ending that any of `_SEARCHES` finds, if there is one, and keeps it as the hint."""
        for max_visits, is_wide in _SEARCHES:
            found = _Search(self._parser, self._text, tails, max_visits, is_wide).run()
            if found is not None:
                self._hint = found
                yield found
                return


class _Search:
    """A depth-first search for an ending, over policies: a policy picks one byte for each set of allowed bytes.

    llguidance hides its parser's state, so the set of allowed bytes stands in for it. A policy that returns to one set
    more than `max_visits` times is taken to be looping, and its latest choice is changed. With `is_wide`, every letter
    and digit is tried.
    """

    def __init__(self, parser: _Parser, text: bytes, tails: list[bytes], max_visits: int, is_wide: bool) -> None:
        self._parser = parser
        self._text = text
        self._tails = tails  # endings to try at each step
        self._max_visits = max_visits
        self._is_wide = is_wide
        self._steps = iter(range(_MAX_STEPS))

    def run(self, ending: bytes = b"", policy: dict[bytes, bytes] | None = None) -> bytes | None:
        """Returns an ending that starts with `ending` and keeps to `policy`, or None if it finds none."""
        parser, policy = self._parser, policy or {}
        visits: Counter[bytes] = Counter()
        for _ in self._steps:
            if len(ending) > _MAX_ENDING_BYTES or not parser.seek(self._text + ending):
                break
            if (tail := next(filter(parser.is_ending, self._tails), None)) is not None:
                return ending + tail
            if forced := parser.matcher.compute_ff_bytes():
                ending += forced
                continue
            allowed = parser.matcher.compute_logit_bias()
            if allowed not in policy:
                for code in _bytes_to_try(allowed, self._is_wide):
                    byte = bytes([code])
                    if found := self.run(ending + byte, policy | {allowed: byte}):
                        return found
                return None
            visits[allowed] += 1
            if visits[allowed] > self._max_visits:
                break
            ending += policy[allowed]
        return None


def _bytes_to_try(allowed: bytes, is_wide: bool) -> list[int]:
    """Returns the allowed bytes that a search should try, with closing punctuation first.

    Where any digit or letter will do, one of each kind is usually enough, so only `is_wide` keeps them all.
    """
    choices = [byte for byte in _PREFERENCE if allowed[byte]]
    for kind in (string.digits.encode(), string.ascii_lowercase.encode(), string.ascii_uppercase.encode()):
        if not is_wide and all(allowed[byte] for byte in kind):
            choices = [byte for byte in choices if byte not in kind[1:]]
    return [byte for byte in choices if byte < 0x80] or choices
