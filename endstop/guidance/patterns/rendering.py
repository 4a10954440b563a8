"""Writes a term in the syntax of Rust's regex crate, which outlines and llguidance read."""

import math

from endstop.guidance.patterns import charsets, terms
from endstop.guidance.patterns.terms import Term


def render(term: Term) -> str:
    """Returns the term as a regular expression.

    Rust's syntax has no intersection or complement, so for a term with those the result matches more than the term.
    """
    match term:
        case terms.Word(text=text):
            return "".join(_character(ord(character)) for character in text)
        case terms.OneOf(charset=(start, end)) if end - start == 1:
            return _character(start)
        case terms.OneOf(charset=charset):
            ranges = "".join(f"{_character(start)}-{_character(end - 1)}" for start, end in charsets.spans(charset))
            return f"[{ranges}]" if ranges else "[a&&b]"  # a class that matches nothing
        case terms.Concatenation(parts=parts):
            return "".join(map(render, parts))
        case terms.Repeat(body=body, least=least, most=most):
            return f"(?:{render(body)}){{{least},{'' if most == math.inf else most}}}"
        case terms.Alternation(parts=options):
            return f"(?:{'|'.join(sorted(map(render, options)))})"
        case terms.Intersection(parts=conditions):
            # Keep the one condition that looks the strictest.
            return min(map(render, conditions), key=lambda text: (text.count(_ANY_CHARACTER), -len(text), text))
    return render(terms.ANYTHING)


def _character(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else rf"\x{{{code:X}}}"


_ANY_CHARACTER = render(terms.ANY_CHARACTER)
