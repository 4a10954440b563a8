"""Reads and writes the inside of a JSON string, whose text so far may stop within an escape or a character."""

import json
import re
from collections.abc import Callable

from endstop.guidance.patterns import utf8

_WHOLE = re.compile(rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u(?![dD][89a-fA-F])[0-9a-fA-F]{4})*+')
_PARTIAL_ESCAPE = re.compile(rb"\\(?:u[0-9a-fA-F]{0,3})?")
_SHORT_ESCAPES = '"\\\n\t\r\b\f'


def escape(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].replace("\x7f", r"\u007f").encode()


def read(data: bytes) -> tuple[str, bytes, bytes | None] | None:
    """Decodes bytes from inside a JSON string, or returns None if they are malformed.

    The result has the whole characters, the bytes of an unfinished character or escape, and the bytes after the closing
    quote. The last is None while the string is open.
    """
    end = match.end() if (match := _WHOLE.match(data)) else 0
    if (decoded := utf8.split(data[:end])) is None:
        return None
    (text, partial), rest = decoded, data[end:]
    if "\\" in text:
        text = json.loads(f'"{text}"')
    if not rest:
        return text, partial, None
    if partial:
        return None
    if rest.startswith(b'"'):
        return text, b"", rest[1:]
    return (text, rest, None) if _PARTIAL_ESCAPE.fullmatch(rest) else None


def finish_character(partial: bytes, samples: Callable[[int, int], list[str]]) -> list[tuple[str, bytes]]:
    """Returns some characters whose encoding or escape starts with `partial`, each with the bytes that it lacks.

    `samples(start, end)` gives the characters worth trying in a range of code points.
    """
    if not partial:
        return [("", b"")]
    if partial == b"\\":
        return [(each, escape(each)[1:]) for each in (*_SHORT_ESCAPES, *samples(0, 0x20))]
    if partial.startswith(b"\\u"):
        digits = partial[2:]
        characters = samples(int(digits.ljust(4, b"0"), 16), int(digits.ljust(4, b"f"), 16) + 1)
        return [(each, (b"%04x" % ord(each))[len(digits) :]) for each in characters]
    return [(each, each.encode()[len(partial) :]) for each in samples(*utf8.code_range(partial))]
