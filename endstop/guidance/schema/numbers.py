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
MAX_DIGITS = 310  # a longer integer overflows a double
_WHOLE = re.compile(r"-?(?:0|[1-9]\d*)(\.\d+)?([eE][+-]?\d{1,3})?")
_MAX_RUNS = 8
_TRIES = 16  # spare candidates for each count of digits, since the shape may avoid some multiples


def is_multiple(value: float, step: float) -> bool:
    """Whether `value` is a multiple of `step` in decimal, so that 19.99 is one of 0.01."""
    return _exact(value) % _exact(step) == 0


def allows(shape: Number, value: float) -> bool:
    return (
        shape.low <= value <= shape.high
        and abs(value) <= _LARGEST
        and value not in shape.avoided
        and all(is_multiple(value, step) for step in shape.steps)
        and not any(is_multiple(value, step) for step in shape.avoided_steps)
    )


def is_complete(shape: Number, text: str) -> bool:
    """Whether `text` is a complete JSON number, integer or not, that the shape allows."""
    if len(text) > 2 * MAX_DIGITS or not (match := _WHOLE.fullmatch(text)):
        return False
    if not match.lastindex:
        return allows(shape, int(text))
    # It has a fraction or an exponent. A reader may keep all its digits, or only those that a double holds.
    is_exact_multiple = all(Fraction(text) % _exact(step) == 0 for step in shape.steps)
    return not shape.is_integer and allows(shape, float(text)) and is_exact_multiple


@lru_cache(maxsize=1 << 10)
def completions(shape: Number, text: str, count: int) -> list[str]:
    """Returns up to `count` of the shortest numbers that start with `text` and that the shape allows."""
    found = [text] if is_complete(shape, text) else []
    if len(found) == count or len(text) > MAX_DIGITS:
        return found
    if "e" in text.lower():
        return _with_exponents(shape, text)[:count]
    if shape.low == shape.high and count == 1:
        spellings = [f"{Decimal(repr(shape.low)):f}".removesuffix(".0"), repr(shape.low).replace("e+", "e")]
        if only := [each for each in spellings if each.startswith(text) and is_complete(shape, each)]:
            return [min(only, key=len)]
    nearest = (text + digit for digit in "0123456789" if text + digit != "-0" and is_complete(shape, text + digit))
    if len(quick := [*found, *islice(nearest, count - len(found))]) == count:
        return quick
    found += _extensions(shape, text, count, 0)
    if not found and not shape.is_integer:
        found = [each for exponent in _useful_exponents(shape) for each in _extensions(shape, text, count, exponent)]
    return sorted(found, key=len)[:count]


def needs_exponent(shape: Number, text: str) -> bool:
    """Whether only an exponent could bring a number that starts with `text` into the shape's range."""
    return "e" not in text.lower() and all("e" in each for each in completions(shape, text, 1))


def _extensions(shape: Number, text: str, count: int, exponent: int) -> list[str]:
    """Returns about `count` allowed numbers that are `text`, some more digits, and the exponent unless it is 0."""
    suffix = f"e{exponent}" if exponent else ""
    found = [text + suffix] if suffix and is_complete(shape, text + suffix) else []
    if not text:
        signs = ["", "-"]
    elif text[0] == "-":
        signs = ["-"]
    else:
        signs = [""]
    for sign in signs:
        for run in islice(_runs(shape, sign, text.removeprefix("-"), exponent, len(str(count))), _MAX_RUNS):
            if not text:  # an earlier run has had the value of `0.50`
                run = (each for each in islice(run, 2 * (_TRIES + count)) if "." not in each or each[-1] != "0")
            candidates = (each + suffix for each in islice(run, _TRIES + count + len(shape.avoided)))
            found += islice(
                (each for each in candidates if each not in (text, "-0") and is_complete(shape, each)), count
            )
            if len(found) > 2 * count:
                break
    return found


def _useful_exponents(shape: Number) -> list[int]:
    """Returns the exponents that bring a number with one digit before its point near to one of the bounds."""
    bounds = (bound for bound in (shape.low, shape.high) if bound and abs(bound) != math.inf)
    near = (Decimal(repr(bound)).adjusted() + shift for bound in bounds for shift in (0, -1, 1))
    return [exponent for exponent in dict.fromkeys(near) if exponent]


def _with_exponents(shape: Number, text: str) -> list[str]:
    """Returns the allowed numbers, the shortest first, that finish the exponent which `text` has begun."""
    mantissa, begun = re.split("[eE]", text, maxsplit=1)
    scale = len(mantissa.lstrip("-").partition(".")[0]) - 1
    exponents = [0, 1, -1, *(each - scale for each in _useful_exponents(shape))]
    spellings = [format(each, form) for each in exponents for form in ("d", "+d", "02d", "+03d", "+04d")]
    rests = ["", *"0123456789", *(each[len(begun) :] for each in spellings if each.startswith(begun))]
    return sorted((text + rest for rest in dict.fromkeys(rests) if is_complete(shape, text + rest)), key=len)


def _runs(shape: Number, sign: str, digits: str, exponent: int, spare_decimals: int) -> Iterator[Iterator[str]]:
    """Yields runs of numbers that start with `sign` and `digits` and are in range, each from the nearest to zero.

    There is one run for each count of digits before and after the point. The numbers are in range once they are
    multiplied by ten to the power of `exponent`. They have up to `spare_decimals` more decimals than the shape's own.
    """
    if not re.fullmatch(r"(?:(?:0|[1-9]\d*)(?:\.\d*)?)?", digits):
        return
    whole, point, fraction = digits.partition(".")
    bounds = (-shape.high, -shape.low) if sign else (shape.low, shape.high)
    power = Fraction(10) ** exponent
    low, high = (_exact(max(-1, min(bound, _LARGEST))) / power for bound in bounds)
    steps = [_exact(step) / power for step in shape.steps]
    avoided = {_exact(value) / power for value in shape.avoided}
    finest = max(_num_decimals(value) for value in (low, high, *steps))
    least_decimals = len(fraction) + 1 if point else 0
    min_more = 0 if whole else 1  # digits to add before the point
    max_more = 0 if point or whole == "0" else MAX_DIGITS - len(whole) - 1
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
        most_decimals = 0 if shape.is_integer else max(finest + spare_decimals, least_decimals)
        for decimals in range(least_decimals, most_decimals + 1):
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
    return next(count for count in range(4 * MAX_DIGITS) if 10**count % value.denominator == 0)
