"""Matches the fixed text of a format, in which an id that the model makes up stands as wildcards."""

import re
import string

from endstop.protocol.reply_format import ID_CHARACTER, OPTIONAL_ID_CHARACTER

ID_BYTES = (string.ascii_letters + string.digits + "_-").encode()

_NEEDED, _OPTIONAL = ID_CHARACTER.encode(), OPTIONAL_ID_CHARACTER.encode()
_WILDCARD = re.compile(b"[%s%s]" % (_NEEDED, _OPTIONAL))
# A tag, such as `<|call|>` or `[ARGS]`, is usually one token, and must never be cut in two.
_TAG = r"<[^<>\s\x01-\x04]+>|\[/?[A-Z_]{2,}\]"
_ATOM = re.compile(rf"{_TAG}|[A-Za-z_]+|\d+|.", re.S)


def consume(pattern: bytes, data: bytes) -> tuple[bytes, bytes] | None:
    """Matches data against a pattern until either runs out. Returns what is left of each, or None for a mismatch."""
    if not _WILDCARD.search(pattern):
        length = min(len(pattern), len(data))
        return (pattern[length:], data[length:]) if pattern[:length] == data[:length] else None
    while pattern and data:
        if data[0] not in ID_BYTES:
            pattern = pattern.lstrip(_OPTIONAL)
        is_wild = bool(_WILDCARD.match(pattern))
        if not (data[0] in ID_BYTES if is_wild else pattern.startswith(data[:1])):
            return None
        pattern, data = pattern[1:], data[1:]
    return pattern, data


def shortest(pattern: bytes) -> bytes:
    """Returns a shortest text that matches."""
    return pattern.replace(_NEEDED, b"a").replace(_OPTIONAL, b"")


def certain_part(pattern: bytes) -> bytes:
    """Returns the text before the first wildcard."""
    return _WILDCARD.split(pattern, maxsplit=1)[0]


def atoms(text: str) -> list[str]:
    """Splits text into tags, words, numbers and single other characters."""
    return _ATOM.findall(text)


def is_tag(atom: str) -> bool:
    return re.fullmatch(_TAG, atom) is not None


def solid(text: str) -> str:
    """Returns the text without any white space."""
    return "".join(text.split())
