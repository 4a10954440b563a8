"""Writes a term in the syntax of Rust's regex crate, which outlines and llguidance read."""

import math
from collections.abc import Callable

from endstop.guidance.patterns import charsets, terms
from endstop.guidance.patterns.charsets import CharSet
from endstop.guidance.patterns.terms import Term


def render_class(charset: CharSet) -> str:
    """Returns a regular expression for any one character of the set."""
    if len(charset) == 2 and charset[1] - charset[0] == 1:
        return _character(charset[0])
    ranges = "".join(f"{_character(start)}-{_character(end - 1)}" for start, end in charsets.spans(charset))
    return f"[{ranges}]" if ranges else "[a&&b]"  # a class that matches nothing


def render(term: Term, one_of: Callable[[CharSet], str] = render_class) -> str:
    """Returns the term as a regular expression. `one_of` writes the expression for one character of a set.

    Rust's syntax has no intersection or complement, so for a term with those the result matches more than the term.
    """
    match term:
        case terms.Word(text=text):
            return "".join(one_of((ord(character), ord(character) + 1)) for character in text)
        case terms.OneOf(charset=charset):
            return one_of(charset)
        case terms.Concatenation(parts=parts):
            return "".join(render(part, one_of) for part in parts)
        case terms.Repeat(body=body, least=least, most=most):
            return f"(?:{render(body, one_of)}){{{least},{'' if most == math.inf else most}}}"
        case terms.Alternation(parts=options):
            return f"(?:{'|'.join(sorted(render(option, one_of) for option in options))})"
        case terms.Intersection(parts=conditions):
            # Keep the one condition that looks the strictest.
            texts, anything = [render(each, one_of) for each in conditions], one_of(charsets.EVERYTHING)
            return min(texts, key=lambda text: (text.count(anything), -len(text), text))
    return render(terms.ANYTHING, one_of)


def _character(code: int) -> str:
    return chr(code) if code < 128 and chr(code).isalnum() else rf"\x{{{code:X}}}"
