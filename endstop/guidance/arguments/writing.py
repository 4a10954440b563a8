"""Writes JSON as tagged arguments: a whole object, or what a reading of the text so far still lacks."""

import json
import re

from endstop.guidance.arguments.reading import Mode, Reading
from endstop.protocol.reply_format import ArgumentSyntax, ValueSyntax

_STRING_REST = re.compile(rb'((?:[^"\\]|\\.)*+)"', re.S)
_ESCAPES = re.compile(rb"(?:\\u....|\\.)+", re.S)
_STRUCTURE = re.compile(rb'"(?:[^"\\]|\\.)*+"|[][{},]', re.S)


def write_arguments(syntax: ArgumentSyntax, arguments: object) -> str:
    text = json.dumps(arguments, ensure_ascii=False, separators=(",", ":")).encode()
    return syntax.empty if text == b"{}" else syntax.first_key + _members(syntax, text[2:]).decode()


def write_ending(syntax: ArgumentSyntax, reading: Reading, ending: bytes) -> bytes:
    """Returns the text that takes a reading to the end, given compact JSON that ends what it has been fed.

    The text is only a proposal: a key or a string may hold something that the format cannot write.
    """
    if reading.mode is Mode.END:
        return reading.literal
    if reading.mode is Mode.KEY:
        return reading.literal + _members(syntax, ending)
    text, length = b"", 0
    if reading.mode is Mode.QUOTED:
        quote, backslash = reading.recent[:1], reading.recent[1:]
        escaped, ending = _split_string(backslash + ending)
        text = escaped[len(backslash) :].replace(b"'", b"\\'") + quote
    elif reading.mode is not Mode.VALUE:
        escaped, ending = _split_string(ending)
        text = _unescaped(escaped)
        if reading.mode is Mode.TEXT and reading.brackets:
            text += syntax.quote.encode()
    if reading.mode is not Mode.TEXT or reading.brackets:
        length = _value_length(ending, len(reading.brackets))
    assert reading.value
    text, ending = reading.literal + text + ending[:length], ending[length:]
    if ending.startswith(b"}"):
        return text + reading.value.then_end.encode()
    return text + reading.value.then_key.encode() + _members(syntax, ending[2:])


def _members(syntax: ArgumentSyntax, ending: bytes) -> bytes:
    """Writes JSON that begins within a key, and ends with the object's closing brace."""
    text = b""
    while True:
        key, ending = _split_string(ending)
        ending = ending.removeprefix(b":")
        value = _syntax_for(syntax, ending[:1])
        if value.first_characters is None:
            escaped, ending = _split_string(ending[1:])
            written = _unescaped(escaped)
        else:
            length = _value_length(ending, 0)
            written, ending = ending[:length], ending[length:]
        text += _unescaped(key) + value.lead.encode() + written
        if not ending.startswith(b","):
            return text + value.then_end.encode()
        text, ending = text + value.then_key.encode(), ending[2:]


def _syntax_for(syntax: ArgumentSyntax, first: bytes) -> ValueSyntax:
    """Returns the plainest way to write a value whose JSON begins with this byte."""
    for value in reversed(syntax.values):
        if first in (b'"' if value.first_characters is None else value.first_characters.encode()):
            return value
    return syntax.values[0]


def _split_string(text: bytes) -> tuple[bytes, bytes]:
    """Splits JSON that begins within a string, at the closing quote."""
    match = _STRING_REST.match(text)
    return (match[1], text[match.end() :]) if match else (text, b"")


def _unescaped(text: bytes) -> bytes:
    return _ESCAPES.sub(lambda match: json.loads(b'"%s"' % match[0]).encode(errors="replace"), text)


def _value_length(text: bytes, depth: int) -> int:
    """Returns where the value ends in JSON that begins outside a string, within so many of the value's brackets."""
    for match in _STRUCTURE.finditer(text):
        if depth == 0 and match[0] in (b",", b"}"):
            return match.start()
        if match[0] in (b"[", b"{"):
            depth += 1
        elif match[0] in (b"]", b"}"):
            depth -= 1
    return len(text)
