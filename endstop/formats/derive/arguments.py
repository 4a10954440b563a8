"""Derives an `ArgumentSyntax` from the way in which a chat template writes an argument of each type."""

import os
import re
from collections.abc import Callable
from itertools import accumulate
from typing import Any

from endstop.formats.derive.probes import FIRST_KEY, SECOND_KEY, TEXT
from endstop.formats.derive.turn import common_start
from endstop.formats.patterns import atoms, is_tag, solid
from endstop.protocol.reply_format import ArgumentSyntax, ValueSyntax

_NUMBER = 918273
_DIGITS = "-0123456789"
# A value of each type, a pattern for how templates write it, and the characters that JSON begins such a value with.
# A template may set off a string of several lines in a way of its own.
_SAMPLES: list[tuple[Any, str, str | None]] = [
    (_NUMBER, f"{_NUMBER}", _DIGITS),
    (True, "[Tt]rue", "tf"),
    (None, "null|None", "n"),
    ([_NUMBER], rf"\[\s*{_NUMBER}\s*\]", "["),
    ({"inner": _NUMBER}, rf"\{{[^{{}}]*{_NUMBER}\s*\}}", "{"),
    (f"{TEXT}\n{TEXT}", f"{TEXT}\n{TEXT}", None),
    (TEXT, TEXT, None),
]


def derive_arguments(after_name: Callable[[dict[str, Any]], str]) -> tuple[ArgumentSyntax, str] | None:
    """Returns the syntax, and the text that follows a call's arguments. None if they have some other shape.

    `after_name` gives what the template writes after the tool's name, for a call with those arguments.
    """
    first_key, found = "", list[ValueSyntax]()
    for value, pattern, first_characters in _SAMPLES:
        layout = rf"(.*?){FIRST_KEY}(.+?)(?:{pattern})(.+?){SECOND_KEY}\2(?:{pattern})(.+)"
        match = re.fullmatch(layout, after_name({FIRST_KEY: value, SECOND_KEY: value}), re.S)
        if match and FIRST_KEY not in match[3]:
            first_key = match[1]
            found.append(ValueSyntax(match[2], match[3], match[4], first_characters))
        elif value is None and found:  # templates often leave a null out
            found.append(found[0]._replace(first_characters="n"))
        elif value in (_NUMBER, TEXT) or isinstance(value, list | dict):
            return None
    empty = after_name({})
    pairs = [(empty, first_key), *((each.then_end, each.then_key) for each in found)]
    if not (first_key and all(each.lead.strip() for each in found)) or (closing := _closing(pairs)) is None:
        return None
    values = _merged([each._replace(then_end=each.then_end.removesuffix(closing)) for each in found])
    terminators = _terminators(values[-1])
    quote = terminators[0] if len(terminators) == 1 and values[-1].lead.endswith(terminators[0]) else ""
    return ArgumentSyntax(first_key, empty.removesuffix(closing), values, terminators, quote), closing


def _closing(pairs: list[tuple[str, str]]) -> str | None:
    """Returns the longest text that every call ends with, but for enough of it to tell its end from another key.

    Each pair has the text from some point to the end of the reply, and the text from there to a further key.
    """
    shared: list[str] = list(os.path.commonprefix([atoms(to_end)[::-1] for to_end, _ in pairs]))
    closings: list[str] = ["", *accumulate(shared, lambda text, atom: atom + text)]
    for closing in reversed(closings):
        ends = [(to_end.removesuffix(closing), to_key) for to_end, to_key in pairs]
        if all(end == end.rstrip() and not solid(to_key).startswith(solid(end)) for end, to_key in ends):
            return closing
    return None


def _merged(values: list[ValueSyntax]) -> tuple[ValueSyntax, ...]:
    """Joins the types that are written alike. Raw text stays last, so that `5` is a number wherever it may be."""
    merged: dict[tuple[object, ...], ValueSyntax] = {}
    for value in values:
        key = (*value[:3], value.first_characters is None)
        if key in merged and value.first_characters:
            value = value._replace(first_characters=f"{merged[key].first_characters}{value.first_characters}")
        merged[key] = value
    first, *others = merged.values()
    if not any(map(is_tag, atoms(first.then_key))):  # the values are literals of some language, so a string may be too
        first = first._replace(first_characters=f'{first.first_characters}"')
    return first, *others


def _terminators(text: ValueSyntax) -> tuple[str, ...]:
    """Returns a raw string's closing tag. If it has only a quote, that ends it only with what follows."""
    closer = common_start(text.then_key, text.then_end).lstrip()
    tags = (each for each in accumulate(atoms(closer)) if is_tag(atoms(each)[-1]))
    return (tag,) if (tag := next(tags, None)) else (text.then_key, text.then_end)
