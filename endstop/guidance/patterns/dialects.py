"""Rewrites the regular expressions of ECMAScript and Rust in the syntax of Python's `re`."""

import json
import re

from endstop.guidance.patterns import charsets

_DIALECT_TOKEN = re.compile(r"\\[pP](?:\{[^}]*\}|\w)|\\[ux]\{\w+\}|\\c[A-Za-z]|\\.|\(\?<(?![=!])|\[\^?\]?|\]", re.S)
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.S)
_CATEGORY = r"\\[dDsSwW]|\\[pP]\{[^}]*\}"
_CLASS_MEMBER = re.compile(rf"({_CATEGORY})(-?)|(-)(?={_CATEGORY})|\\.", re.S)
_SURROGATE_PAIR = re.compile(r"(\\u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2}))|\\.", re.S)


def in_python_syntax(source: str) -> str:
    """Returns the pattern with the ECMAScript and Rust syntax that `re` lacks rewritten for `re`."""
    source = without_legacy_syntax(source)
    is_in_class = False

    def rewrite(match: re.Match[str]) -> str:
        nonlocal is_in_class
        text = match[0]
        if text[:2] in (r"\p", r"\P"):
            ranges = "".join(
                rf"\U{start:08x}-\U{end - 1:08x}" for start, end in charsets.spans(charsets.matching(text))
            )
            return ranges if is_in_class else f"[{ranges}]"
        if text[:3] in (r"\u{", r"\x{"):
            return rf"\U{int(text[3:-1], 16):08x}"
        if text[:2] == r"\c" and len(text) == 3:
            return rf"\x{ord(text[2]) % 32:02x}"
        if is_in_class:
            is_in_class = not text.endswith("]") or text == r"\]"
            return text.replace("[", r"\[") if text[0] == "[" else text
        is_in_class = text[0] == "[" and (text != "[^]" or re.match(r"[^\[]*\]", source[match.end() :]) is not None)
        return text if is_in_class else {"(?<": "(?P<", "[^]": r"[\s\S]", r"\z": r"\Z"}.get(text, text)

    return _DIALECT_TOKEN.sub(rewrite, source)


def without_legacy_syntax(source: str) -> str:
    """Rewrites what only ECMAScript takes, for the sake of old web pages, in a way that every dialect does."""
    return _join_surrogates(_escape_class_hyphens(source))


def _escape_class_hyphens(source: str) -> str:
    """Escapes each hyphen beside a category in a class, as in `[\\w-.]`. ECMAScript takes it for a plain hyphen."""

    def escape_member(match: re.Match[str]) -> str:
        return (match[1] or "") + r"\-" if match[2] or match[3] else match[0]

    return _ESCAPE_OR_CLASS.sub(lambda match: _CLASS_MEMBER.sub(escape_member, match[0]), source)


def with_unicode_words(source: str) -> str:
    """Makes `\\w` match the letters and digits of every script, as it does in Lark."""
    members = r"\p{L}\p{N}_"

    def widen(match: re.Match[str]) -> str:
        if match[0] == r"\w":
            return f"[{members}]"
        return re.sub(r"\\.", lambda escape: members if escape[0] == r"\w" else escape[0], match[0])

    return _ESCAPE_OR_CLASS.sub(widen, _escape_class_hyphens(source))


def _join_surrogates(source: str) -> str:
    """Replaces each pair of escaped surrogates with the one character that it stands for."""
    return _SURROGATE_PAIR.sub(lambda match: json.loads(f'"{match[1]}"') if match[1] else match[0], source)
