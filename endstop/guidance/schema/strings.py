"""Reads and writes the inside of a JSON string, whose text so far may stop within an escape or a character."""

import json
import re
from collections.abc import Callable
from functools import lru_cache

from endstop.guidance.patterns import charsets, utf8

# The ASCII characters that JSON writers escape. Go's, Gson and .NET's add some for the sake of HTML.
ESCAPED_ASCII = charsets.union([(0, 0x20), charsets.of("\"\\/<>&'=+`\x7f")])
SHORT_ESCAPES = dict(zip('"\\\n\t\r\b\f/', '"\\ntrbf/', strict=True))
HIGH_SURROGATES, LOW_SURROGATES = range(0xD800, 0xDC00), range(0xDC00, 0xE000)

_HIGH, _LOW = rb"\\u(?i:d[89ab][0-9a-f]{2})", rb"\\u(?i:d[c-f][0-9a-f]{2})"
_WHOLE = re.compile(
    rb'(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u(?i:(?!d[89a-f])[0-9a-f]{4})|%s%s)*+' % (_HIGH, _LOW),
)
_PARTIAL_ESCAPE = re.compile(rb"(?:%s)?(?:\\(?:u[0-9a-fA-F]{0,3})?)?" % _HIGH)
_ESCAPE_LENGTH = len(r"\u0000")


@lru_cache(maxsize=1 << 12)
def escape(text: str) -> bytes:
    return json.dumps(text, ensure_ascii=False)[1:-1].replace("\x7f", r"\u007f").encode()


@lru_cache(maxsize=1 << 15)  # by token, nearly always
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
    if not partial.startswith(b"\\"):
        return [(each, each.encode()[len(partial) :]) for each in samples(*utf8.code_range(partial))]
    characters = [each for start, end in _escaped_ranges(partial) for each in samples(start, end)]
    # Masks offer no needless escape, such as that of a letter, unless the model has already begun one.
    characters.sort(key=lambda each: each.isascii() and not charsets.contains(ESCAPED_ASCII, ord(each)))
    short = [(each, letter.encode()) for each, letter in SHORT_ESCAPES.items()] if partial == b"\\" else []
    return short + [(each, _unicode_escape(each)[len(partial) :]) for each in characters]


def surrogates_of(code: int) -> tuple[int, int]:
    """Returns the pair of UTF-16 code units for a code point past U+FFFF."""
    high, low = divmod(code - 0x10000, len(LOW_SURROGATES))
    return HIGH_SURROGATES[high], LOW_SURROGATES[low]


def _unicode_escape(character: str) -> bytes:
    code = ord(character)
    return b"".join(rb"\u%04x" % unit for unit in (surrogates_of(code) if code > 0xFFFF else [code]))


def _escaped_ranges(partial: bytes) -> list[tuple[int, int]]:
    """Returns the code points whose `\\u` escape starts with `partial`, as (start, end) with the end excluded."""
    units, ranges = _units(partial[:_ESCAPE_LENGTH]), []
    highs, lows = _overlap(units, HIGH_SURROGATES), _overlap(_units(partial[_ESCAPE_LENGTH:]), LOW_SURROGATES)
    if highs and lows:
        ranges.append((_code_point(highs[0], lows[0]), _code_point(highs[-1], lows[-1]) + 1))
    plain = [*charsets.spans(ESCAPED_ASCII), (0x80, 0xD800), (0xE000, 0x10000), (0x20, 0x7F)]
    return ranges + [(each.start, each.stop) for span in plain if (each := _overlap(units, range(*span)))]


def _units(escape: bytes) -> range:
    """Returns the UTF-16 code units whose escape starts with these bytes."""
    digits = escape[2:]
    return range(int(digits.ljust(4, b"0"), 16), int(digits.ljust(4, b"f"), 16) + 1)


def _overlap(one: range, other: range) -> range:
    return range(max(one.start, other.start), min(one.stop, other.stop))


def _code_point(high: int, low: int) -> int:
    return 0x10000 + HIGH_SURROGATES.index(high) * len(LOW_SURROGATES) + LOW_SURROGATES.index(low)
