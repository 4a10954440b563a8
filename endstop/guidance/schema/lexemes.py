"""Writes JSON strings and numbers as terminals of llguidance's Lark, in every spelling that a model may use."""

import math
from decimal import Decimal
from functools import lru_cache

from endstop.guidance.patterns import charsets, terms
from endstop.guidance.patterns.charsets import CharSet
from endstop.guidance.patterns.rendering import render, render_class
from endstop.guidance.patterns.terms import Term
from endstop.guidance.schema.shapes import Number
from endstop.guidance.schema.strings import ESCAPED_ASCII, SHORT_ESCAPES, surrogates_of

_UNESCAPED = charsets.complement(charsets.union([(0, 0x20), charsets.of('"\\')]))
_MAX_ESCAPED_RANGES = 24  # a set with more, such as all letters, is offered every `\u` escape
_MAX_BOUND_DIGITS = 20  # before or after the point; a bound with more is loosened

_INTEGER = "(?:0|[1-9][0-9]*)"
_FRACTION = r"(?:\.[0-9]+)?"
_EXPONENT = "(?:[eE][+-]?[0-9]+)?"
# The guide refuses these. They are offered to show where the model's number ends, or else it might add a digit there.
_INTEGER_END = "[.eE]?"


def string(term: Term) -> str:
    """Returns the terminal for a JSON string whose characters match the term."""
    return f'/"{render(term, _character)}"/'


def number(shape: Number) -> str:
    """Returns the terminal for a number within the shape's bounds. Exponents and multiples are left to the guide."""
    syntax, end = (_INTEGER, _INTEGER_END) if shape.is_integer else (_INTEGER + _FRACTION, _EXPONENT)
    low, high = _inclusive_bounds(shape)
    if low.is_infinite() and high.is_infinite():
        return f"/-?{syntax}{end}/"
    if low == high and not shape.is_integer:
        return f"/{_constant(low)}/"
    sides = [("", max(low, Decimal(0)), high)] if high >= 0 else []
    if low < 0:
        sides.append(("-", max(-high, Decimal(0)), -low))
    options = []
    for sign, least, most in sides:
        magnitude = " & ".join(f"/{each}/" for each in (syntax, _at_least(least), _at_most(most)))
        options.append(f'"{sign}" ({magnitude})' if sign else f"({magnitude})")
        if not shape.is_integer and (10 * least <= most or _is_extreme(least)):
            options.append(f"/{sign}[1-9]{_FRACTION}/")  # the mantissa of scientific notation, as in 5e-4
    return f"({' | '.join(options)}) /{end}/"


@lru_cache(maxsize=1 << 10)
def _character(charset: CharSet) -> str:
    """Returns the expression for one character of the set inside a JSON string, plain or escaped.

    A set within ASCII is offered only the escapes that JSON writers use. If a backslash were allowed before each
    letter of a key or an enum, a model that wanted `\\n` there would have to go on with the escape of some letter.
    """
    escaped = charset if charset and charset[-1] > 0x80 else charsets.intersection(charset, ESCAPED_ASCII)
    options = [render_class(plain)] if (plain := charsets.intersection(charset, _UNESCAPED)) or not escaped else []
    if letters := [letter for each, letter in SHORT_ESCAPES.items() if charsets.contains(charset, ord(each))]:
        options.append(r"\\" + render_class(charsets.of(letters)))
    if len(escaped) > 2 * _MAX_ESCAPED_RANGES:
        escaped = charsets.EVERYTHING
    for start, end in charsets.spans(charsets.intersection(escaped, (0, 0x10000))):
        options.append(_escape(start, end - 1))
    for start, end in charsets.spans(charsets.intersection(escaped, (0x10000, charsets.END))):
        (first_high, first_low), (last_high, last_low) = surrogates_of(start), surrogates_of(end - 1)
        lows = (first_low, last_low) if first_high == last_high else (0xDC00, 0xDFFF)
        options.append(_escape(first_high, last_high) + _escape(*lows))
    return _either(options)


def _escape(first: int, last: int) -> str:
    return r"\\u" + _digit_range(f"{first:04x}", f"{last:04x}", "0123456789abcdef")


def _digit_range(first: str, last: str, digits: str = "0123456789") -> str:
    """Returns the expression for the numerals from `first` to `last`, which have the same length."""
    if not first:
        return ""

    def one_of(chosen: str) -> str:
        return render_class(charsets.of(chosen + chosen.upper()))

    lowest, highest = digits[0] * (len(first) - 1), digits[-1] * (len(first) - 1)
    start, stop, options = digits.index(first[0]), digits.index(last[0]) + 1, []
    if first[0] == last[0]:
        return one_of(first[0]) + _digit_range(first[1:], last[1:], digits)
    if first[1:] != lowest:
        options.append(one_of(first[0]) + _digit_range(first[1:], highest, digits))
        start += 1
    if last[1:] != highest:
        options.append(one_of(last[0]) + _digit_range(lowest, last[1:], digits))
        stop -= 1
    if start < stop:
        options.append(f"{one_of(digits[start:stop])}{one_of(digits)}{{{len(lowest)}}}")
    return _either(options)


def _inclusive_bounds(shape: Number) -> tuple[Decimal, Decimal]:
    low, high = shape.low, shape.high
    if shape.is_integer and abs(low) != math.inf:
        low = math.floor(low) + 1 if low in shape.avoided else math.ceil(low)
    if shape.is_integer and abs(high) != math.inf:
        high = math.ceil(high) - 1 if high in shape.avoided else math.floor(high)
    return Decimal(repr(low)), Decimal(repr(high))


def _constant(value: Decimal) -> str:
    """Returns the expression for one number, in plain and in scientific notation."""
    sign = "-" if value < 0 else ""
    mantissa, _, exponent = f"{abs(value):e}".partition("e")
    exponent = exponent.replace("+", r"\+?0*").replace("-", "-0*")
    return f"{sign}(?:{_padded(f'{abs(value):f}')}|{_padded(mantissa)}[eE]{exponent})"


def _padded(numeral: str) -> str:
    whole, _, fraction = numeral.partition(".")
    return rf"{whole}\.{fraction.rstrip('0')}0*" if fraction.strip("0") else rf"{whole}(?:\.0+)?"


def _is_extreme(bound: Decimal) -> bool:
    return bool(bound) and abs(bound.adjusted()) >= _MAX_BOUND_DIGITS // 2


def _at_least(bound: Decimal) -> str:
    """Returns an expression that, of the well-formed numerals without a sign, matches those from `bound` up."""
    whole, _, fraction = f"{bound:f}".partition(".")
    if len(whole) > _MAX_BOUND_DIGITS:
        return f"[0-9]{{{len(whole)}}}.*"
    rest = ".*"
    for digit in reversed(fraction[:_MAX_BOUND_DIGITS].rstrip("0")):
        rest = _either([digit + rest, f"[^0-{digit}].*"])
    options = [f"[0-9]{{{len(whole) + 1}}}.*", whole + (rest if rest == ".*" else rf"\.{rest}")]
    if len(above := str(int(whole) + 1)) == len(whole):
        options.append(_digit_range(above, "9" * len(whole)) + ".*")
    return _either(options)


def _at_most(bound: Decimal) -> str:
    """Returns an expression that, of the well-formed numerals without a sign, matches those up to `bound`."""
    whole, _, fraction = f"{bound:f}".partition(".")
    if bound.is_infinite() or len(whole) > _MAX_BOUND_DIGITS:
        return ".*"
    rest = "0*" if len(fraction) <= _MAX_BOUND_DIGITS else ".*"
    for digit in reversed(fraction[:_MAX_BOUND_DIGITS]):
        rest = f"(?:{digit}{rest}|[^{digit}-9].*)?"
    options = [rf"{whole}(?:\.{rest})?"]
    if len(whole) > 1:
        options.append(f"[0-9]{{1,{len(whole) - 1}}}{_FRACTION}")
    if int(whole):
        options.append(_digit_range("0" * len(whole), str(int(whole) - 1).zfill(len(whole))) + _FRACTION)
    return _either(options)


def _either(options: list[str]) -> str:
    return options[0] if len(options) == 1 else f"(?:{'|'.join(options)})"


ANY_STRING = string(terms.ANYTHING)
