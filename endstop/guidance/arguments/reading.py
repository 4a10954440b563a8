"""Reads tagged arguments a byte at a time, and feeds what they mean to a JSON parser.

A text can have several readings. In a raw string, a line break may be the value's own or the start of its closing
tag, and `5` may be a number or a string. So all readings go on side by side, until the text or the schema leaves one.
"""

from collections.abc import Iterator
from enum import Enum, auto
from typing import NamedTuple, Self

from endstop.guidance.arguments.text_input import escape
from endstop.guidance.parser_state import ParserState
from endstop.guidance.schema.whitespace import WHITESPACE
from endstop.protocol.reply_format import ArgumentSyntax, ValueSyntax

_MAX_EXTRA_SPACE = 16  # bytes in a row within syntax, beyond the format's own
_PYTHON_WORDS = {b"T": (b"True", b"true"), b"F": (b"False", b"false"), b"N": (b"None", b"null")}


class Mode(Enum):
    """What a reading is in the middle of."""

    KEY = auto()  # an argument's name
    TEXT = auto()  # a raw string
    VALUE = auto()  # JSON, outside its strings. Python's literals and keys without quotes pass too.
    QUOTED = auto()  # a string within that, in double or single quotes
    BARE_KEY = auto()
    END = auto()


class Reading(NamedTuple):
    """One way to understand the text so far."""

    json: ParserState
    mode: Mode
    unsettled: bytes = b""  # what it has fed to `json`, from where the readings differ
    literal: bytes = b""  # syntax that must come before `mode` applies. Its meaning has been fed already.
    num_spaces: int = 0
    value: ValueSyntax | None = None  # of the current argument
    brackets: bytes = b""  # that are open within it
    # In raw text, its last bytes. In JSON, the last that is not white space. In quotes, the quote and any backslash.
    recent: bytes = b""

    def fed(self, data: bytes, **changes: object) -> Iterator[Self]:
        """Yields the reading after more JSON and these changes, unless the JSON parser refuses."""
        if json := (self.json.extend(data) if data else self.json):
            yield self._replace(json=json, unsettled=self.unsettled + data, **changes)  # type: ignore[arg-type]


class Reader:
    """Takes readings through the bytes of one format's arguments."""

    def __init__(self, syntax: ArgumentSyntax) -> None:
        self.syntax = syntax
        self.quote = syntax.quote.encode()
        self._terminators = tuple(each.encode() for each in syntax.terminators)
        self._longest_terminator = max(map(len, self._terminators), default=0)
        closers = [text.encode() for it in syntax.values if it.first_characters is None for text in it[1:3]]
        self._closer_bytes = bytes({each[0] for text in closers for each in (text, text.lstrip())})
        self._lead_bytes = bytes({value.lead.encode().lstrip()[0] for value in syntax.values})

    def after(self, readings: list[Reading], data: bytes) -> list[Reading]:
        """Returns the readings that survive more text, the likeliest first."""
        if self.is_plain_text(readings, data):
            return list(self._more_text(readings[0], data))
        for index in range(len(data)):
            byte, distinct = data[index : index + 1], dict[object, Reading]()
            for each in (following for reading in readings for following in self._step(reading, byte)):
                # Readings that have reached the same syntax have the same future, so only the likelier is kept.
                has_met = each.mode in (Mode.KEY, Mode.END)
                distinct.setdefault((each.mode, each.literal) if has_met else len(distinct), each)
            if not (readings := list(distinct.values())):
                break
        return readings

    def is_plain_text(self, readings: list[Reading], data: bytes) -> bool:
        """Whether the bytes can only be more of a raw string."""
        is_in_text = len(readings) == 1 and readings[0].mode is Mode.TEXT and not readings[0].literal
        return is_in_text and len(data.translate(None, self._closer_bytes)) == len(data)

    def _step(self, reading: Reading, byte: bytes) -> Iterator[Reading]:
        if reading.literal:
            return self._in_literal(reading, byte)
        match reading.mode:
            case Mode.KEY:
                return self._in_key(reading, byte)
            case Mode.TEXT:
                return self._in_text(reading, byte)
            case Mode.VALUE:
                return self._in_value(reading, byte)
            case Mode.QUOTED:
                return _in_quotes(reading, byte)
            case Mode.BARE_KEY if byte == b":":
                return reading.fed(b'":', mode=Mode.VALUE, recent=byte)
            case Mode.BARE_KEY:
                return reading.fed(escape(byte))
        return iter(())

    def _in_literal(self, reading: Reading, byte: bytes) -> Iterator[Reading]:
        """A model may leave out the format's white space, or add some before a tag."""
        literal, solid = reading.literal, reading.literal.lstrip(WHITESPACE)
        if literal.startswith(byte):
            yield reading._replace(literal=literal[1:], num_spaces=reading.num_spaces if byte in WHITESPACE else 0)
        elif not solid:
            yield from self._step(reading._replace(literal=b""), byte)
        elif solid.startswith(byte):
            yield reading._replace(literal=solid[1:], num_spaces=0)
        elif byte in WHITESPACE and literal[:1] in WHITESPACE + b"<" and reading.num_spaces < _MAX_EXTRA_SPACE:
            yield reading._replace(num_spaces=reading.num_spaces + 1)

    def _in_key(self, reading: Reading, byte: bytes) -> Iterator[Reading]:
        if byte not in self._lead_bytes + b"\n":
            yield from reading.fed(escape(byte))
            return
        for named in reading.fed(b'":', recent=b"", num_spaces=0):
            for value in self.syntax.values:
                fields = {"literal": value.lead.encode(), "value": value}
                if value.first_characters is None:
                    begun = named.fed(b'"', mode=Mode.TEXT, **fields)
                elif any(named.json.extend(each.encode()) for each in value.first_characters):
                    begun = named.fed(b"", mode=Mode.VALUE, **fields)
                else:
                    continue
                yield from (following for each in begun for following in self._in_literal(each, byte))

    def _in_text(self, reading: Reading, byte: bytes) -> Iterator[Reading]:
        if not reading.brackets:
            yield from _closings(reading, byte, b'"')
        elif self.quote.startswith(byte):
            yield from reading.fed(b'"', mode=Mode.VALUE, literal=self.quote[1:], recent=b'"')
        yield from self._more_text(reading, byte)

    def _more_text(self, reading: Reading, data: bytes) -> Iterator[Reading]:
        recent = reading.recent + data
        if not any(each in recent for each in self._terminators):
            yield from reading.fed(escape(data), recent=recent[-self._longest_terminator :])

    def _in_value(self, reading: Reading, byte: bytes) -> Iterator[Reading]:
        brackets, recent = reading.brackets, reading.recent
        if recent and not brackets:
            yield from _closings(reading, byte, b"")
            if byte in b",]}":  # those would be the arguments' own
                return
        if byte in WHITESPACE:
            yield from reading.fed(byte)
        elif brackets and self.quote.startswith(byte):
            yield from reading.fed(b'"', mode=Mode.TEXT, literal=self.quote[1:], recent=b"")
        elif brackets.endswith(b"{") and recent in b"{," and byte not in b"\"'}":
            yield from reading.fed(b'"' + escape(byte), mode=Mode.BARE_KEY)
        elif recent or _may_begin(reading.value, byte):
            if byte in b"\"'":
                yield from reading.fed(b'"', mode=Mode.QUOTED, recent=byte)
            elif byte in _PYTHON_WORDS:
                word, meaning = _PYTHON_WORDS[byte]
                yield from reading.fed(meaning, literal=word[1:], recent=byte)
            elif byte in b"[{":
                yield from reading.fed(byte, brackets=brackets + byte, recent=byte)
            else:
                yield from reading.fed(byte, brackets=brackets[:-1] if byte in b"]}" else brackets, recent=byte)


def _may_begin(value: ValueSyntax | None, byte: bytes) -> bool:
    assert value
    return byte.lower().replace(b"'", b'"') in (value.first_characters or "").encode()


def _closings(reading: Reading, byte: bytes, last_json: bytes) -> Iterator[Reading]:
    """Yields the readings in which an argument's value ends before this byte."""
    assert reading.value
    # More white space before a raw string's closing tag is the string's own.
    num_spaces = _MAX_EXTRA_SPACE if reading.mode is Mode.TEXT and byte in WHITESPACE else 0
    for text, json, mode in ((reading.value.then_key, b',"', Mode.KEY), (reading.value.then_end, b"}", Mode.END)):
        for literal in dict.fromkeys((text.encode(), text.encode().lstrip(WHITESPACE))):
            if literal.startswith(byte):
                yield from reading.fed(last_json + json, mode=mode, literal=literal[1:], num_spaces=num_spaces)


def _in_quotes(reading: Reading, byte: bytes) -> Iterator[Reading]:
    quote, is_escaped = reading.recent[:1], len(reading.recent) > 1
    if is_escaped:
        return reading.fed(b"u0027" if byte == b"'" else byte, recent=quote)
    if byte == quote:
        return reading.fed(b'"', mode=Mode.VALUE, recent=b'"')
    if byte == b"\\":
        return reading.fed(byte, recent=quote + byte)
    return reading.fed(escape(byte))
