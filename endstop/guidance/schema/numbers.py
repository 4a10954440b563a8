"""Checks a JSON number against its shape, and finds the ways in which a partly written one can end."""

import math
import re
import sys
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from functools import lru_cache
from itertools import islice

from endstop.guidance.schema.shapes import Number

_LARGEST = int(sys.float_info.max)
_MAX_DIGITS = 310
_WHOLE = re.compile(r"-?(?:0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,3})?")
_EXPONENTS = ["", "0", "1", "-1", "-9", "00"]
_MAX_RUNS = 8
_TRIES = 16  # spare candidates for each count of digits: a multiple in decimal may not be one in floating point


def is_multiple(value: float, step: float) -> bool:
    """Whether `value` is a multiple of `step` in floating point, which is how many validators check it.

    The standard means a multiple in decimal, so `allows` asks for both.
    """
    try:
        return value % step == 0 if isinstance(step, int) else (value / step).is_integer()
    except OverflowError:
        return False


def allows(shape: Number, value: float) -> bool:
    return (
        shape.low <= value <= shape.high
        and abs(value) <= _LARGEST
        and value not in shape.avoided
        and all(is_multiple(value, step) and _exact(value) % _exact(step) == 0 for step in shape.steps)
        and not any(_exact(value) % _exact(step) == 0 for step in shape.avoided_steps)
    )


def is_complete(shape: Number, text: str) -> bool:
    """Whether `text` is a complete JSON number, integer or not, that the shape allows."""
    if len(text) > 2 * _MAX_DIGITS or not (match := _WHOLE.fullmatch(text)):
        return False
    if match.lastindex:  # it has a fraction or an exponent
        return not shape.is_integer and allows(shape, float(text))
    return allows(shape, int(text))


@lru_cache(maxsize=1 << 10)
def completions(shape: Number, text: str, count: int) -> list[str]:
    """Returns up to `count` of the shortest numbers that start with `text` and that the shape allows."""
    found = [text] if is_complete(shape, text) else []
    if len(found) == count or len(text) > _MAX_DIGITS:
        return found
    if "e" in text.lower():
        return [text + digits for digits in _EXPONENTS if is_complete(shape, text + digits)][:count]
    if (
        shape.low == shape.high
        and not text
        and count == 1
        and is_complete(shape, only := f"{Decimal(repr(shape.low)):f}")
    ):
        return [only]
    nearest = (text + digit for digit in "0123456789" if text + digit != "-0" and is_complete(shape, text + digit))
    if len(quick := [*found, *islice(nearest, count - len(found))]) == count:
        return quick
    if not text:
        signs = ["", "-"]
    elif text[0] == "-":
        signs = ["-"]
    else:
        signs = [""]
    for sign in signs:
        for run in islice(_runs(shape, sign, text.removeprefix("-")), _MAX_RUNS):
            candidates = islice(run, _TRIES + count + len(shape.avoided))
            found += islice(
                (each for each in candidates if each not in (text, "-0") and is_complete(shape, each)), count
            )
            if len(found) > 2 * count:
                break
    return sorted(found, key=len)[:count]


def _runs(shape: Number, sign: str, digits: str) -> Iterator[Iterator[str]]:
    """Yields runs of numbers that start with `sign` and `digits` and are in range, each from the nearest to zero.

    There is one run for each count of digits before and after the point.
    """
    if not re.fullmatch(r"(?:(?:0|[1-9]\d*)(?:\.\d*)?)?", digits):
        return
    whole, point, fraction = digits.partition(".")
    bounds = (-shape.high, -shape.low) if sign else (shape.low, shape.high)
    low, high = (_exact(max(-1, min(bound, _LARGEST))) for bound in bounds)
    steps = [_exact(step) for step in shape.steps]
    avoided = {_exact(value) for value in shape.avoided}
    finest = max(_num_decimals(value) for value in (low, high, *steps))
    least_decimals = len(fraction) + 1 if point else 0
    min_more = 0 if whole else 1  # digits to add before the point
    max_more = 0 if point or whole == "0" else _MAX_DIGITS - len(whole) - 1
    for num_more in range(min_more, max_more + 1):
        if whole:
            start = Fraction(int(whole + fraction) * 10**num_more, 10 ** len(fraction))
            end = start + Fraction(10**num_more, 10 ** len(fraction))
        else:
            start, end = Fraction(10 ** (num_more - 1) if num_more > 1 else 0), Fraction(10**num_more)
        if start > high:
            return
        if end <= low:
            continue
        for decimals in range(least_decimals, 1 if shape.is_integer else max(finest + 1, least_decimals) + 1):
            scale = 10**decimals
            stride = math.lcm(*((step * scale).numerator for step in steps))
            first = math.ceil(max(start, low) * scale / stride) * stride
            while Fraction(-first if sign else first, scale) in avoided:  # or a run might hold nothing else
                first += stride
            units = range(first, min(math.floor(high * scale) + 1, int(end * scale)), stride)
            if units:
                yield (sign + _with_point(unit, decimals) for unit in units)


def _with_point(units: int, decimals: int) -> str:
    digits = str(units).zfill(decimals + 1)
    return f"{digits[:-decimals]}.{digits[-decimals:]}" if decimals else digits


def _exact(value: float) -> Fraction:
    """Returns the number as it was written in decimal, and not as a double approximates it."""
    return Fraction(value if isinstance(value, int) else repr(value))


def _num_decimals(value: Fraction) -> int:
    return next(count for count in range(2 * _MAX_DIGITS) if 10**count % value.denominator == 0)
