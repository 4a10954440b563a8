"""Parses the arguments of a tool that takes text: a JSON object whose one string must match a pattern or a grammar."""

import contextlib
import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Self

from endstop.guidance.arguments.guide import Translation
from endstop.guidance.parser_state import ParserState
from endstop.guidance.schema.whitespace import WHITESPACE, is_bounded
from endstop.protocol.constraints import TEXT_INPUT_KEY

_OPENING = b'{"%s":"' % TEXT_INPUT_KEY.encode()
_AFTER_SPACE = (_OPENING, _OPENING[1:], b':"', b'"', b"}")  # the syntax that white space may come before
_NEEDS_ESCAPE = re.compile(rb'["\\\x00-\x1f]')
_PARTIAL_ESCAPE = re.compile(rb"(?:\\u[dD][89abAB]\w\w)?(?:\\(?:u[0-9a-fA-F]{0,3})?)?")
_SAMPLE_ESCAPES = (rb"\n", rb"\\", rb"\"", rb"\u0041", rb"\u00e9", rb"\u4e01", rb"\ud83d\ude00")  # to finish one with


def escape(data: bytes) -> bytes:
    """Escapes text for a JSON string. The text may begin or end within a character."""
    return _NEEDS_ESCAPE.sub(lambda match: json.dumps(match[0].decode())[1:-1].encode(), data)


@dataclass(frozen=True)
class TextInputState(Translation):
    """`{"input": "..."}` so far."""

    text: ParserState  # of the string's content
    syntax: bytes | None = _OPENING  # what must come next; None within the string
    pending: bytes = b""  # an unfinished escape, or white space within the syntax
    written: bytes = b""

    @property
    def may_lack_ending(self) -> bool:  # type: ignore[override]
        return self.text.may_lack_ending

    @property
    def is_final(self) -> bool:
        return self.syntax == b""

    @property
    def depth(self) -> int:
        return int(self.syntax is None)

    def for_reply(self) -> Self:
        return replace(self, text=self.text.for_reply())

    def extend(self, data: bytes) -> Self | None:
        if self.syntax is None and not self.pending and not _NEEDS_ESCAPE.search(data):
            text = self.text.extend(data)
            return type(self)(text, None, b"", data) if text else None
        state: Self | None = self
        for index in range(len(data)):
            byte = data[index : index + 1]
            state = state and (state._in_string(byte) if state.syntax is None else state._in_syntax(state.syntax, byte))
        return state and replace(state, written=data)

    def candidates(self) -> Iterator[bytes]:
        if self.syntax in (b"", b"}"):
            yield self.syntax
        elif self.syntax is None and self.pending:
            yield from self._endings_of_escape()
        else:
            yield from ((self.syntax or b"") + escape(ending) + b'"}' for ending in self.text.endings())

    def overruled(self, wanted: bytes, written: bytes) -> list[str]:
        return [f"/{TEXT_INPUT_KEY}"]

    def _endings_of_escape(self) -> Iterator[bytes]:
        needed = escape(next(self.text.endings(), b"")[:1])  # the text may leave no choice
        for sample in (needed, *_SAMPLE_ESCAPES):
            if (rest := sample[len(self.pending) :]) and (state := self.extend(rest)) and not state.pending:
                yield from (rest + ending for ending in state.candidates())

    def _in_syntax(self, syntax: bytes, byte: bytes) -> Self | None:
        if byte in WHITESPACE and syntax in _AFTER_SPACE and is_bounded(self.pending + byte, 1):
            return replace(self, pending=self.pending + byte)
        if not syntax.startswith(byte):
            return None
        return type(self)(self.text, None if syntax == b'"' else syntax[1:])

    def _in_string(self, byte: bytes) -> Self | None:
        data = self.pending + byte
        if data == b'"':
            return type(self)(self.text, b"}") if next(self.text.endings(), None) == b"" else None
        if data.startswith(b"\\"):
            with contextlib.suppress(ValueError):  # half of a surrogate pair cannot be encoded
                text = self.text.extend(json.loads(b'"%s"' % data).encode())
                return type(self)(text, None) if text else None
            return type(self)(self.text, None, data) if _PARTIAL_ESCAPE.fullmatch(data) else None
        text = None if _NEEDS_ESCAPE.match(data) else self.text.extend(data)
        return type(self)(text, None) if text else None
