"""Writes a term in the syntax of Rust's regex crate, which outlines and llguidance read."""

import math

from endstop.guidance.patterns import charsets, terms
from endstop.guidance.patterns.terms import Term


def render(term: Term) -> str:
    """That syntax has no intersection or complement, so with those the result matches more than the term."""
    match term:
        case terms.Word(text=text):
            return "".join(_character(ord(character)) for character in text)
        case terms.OneOf(charset=(start, end)) if end - start == 1:
            return _character(start)
        case terms.OneOf(charset=charset):
            ranges = "".join(f"{_character(start)}-{_character(end - 1)}" for start, end in charsets.spans(charset))
            return f"[{ranges}]" if ranges else "[a&&b]"
        case terms.Concatenation(parts=parts):
            return "".join(map(render, parts))
        case terms.Repeat(body=body, least=least, most=most):
            return f"(?:{render(body)}){{{least},{'' if most == math.inf else most}}}"
        case terms.Alternation(parts=options):
            return f"(?:{'|'.join(sorted(map(render, options)))})"
        case terms.Intersection(parts=conditions):
            return min(map(render, conditions), key=lambda text: (text.count(_ANY_CHARACTER), -len(text), text))
    return render(terms.ANYTHING)


def _character(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else rf"\x{{{code:X}}}"


_ANY_CHARACTER = render(terms.ANY_CHARACTER)
