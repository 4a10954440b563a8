"""Tokens split characters, so a text may end in part of one."""

import codecs

_LENGTHS = {2: (0x80, 0x800), 3: (0x800, 0x10000), 4: (0x10000, 0x110000)}  # bytes: the code points that take them


def split(data: bytes) -> tuple[str, bytes] | None:
    """The whole characters and the start of another, or None if the bytes cannot be UTF-8."""
    try:
        text, length = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return None
    return text, data[length:]


def code_range(partial: bytes) -> tuple[int, int]:
    """The code points that begin with these bytes, from the first up to but not including the second."""
    length = 2 if partial[0] < 0xE0 else 3 if partial[0] < 0xF0 else 4
    code = partial[0] & (0x7F >> length)
    for byte in partial[1:]:
        code = code << 6 | byte & 0x3F
    shift, (start, end) = 6 * (length - len(partial)), _LENGTHS[length]
    return max(start, code << shift), min(end, (code + 1) << shift)
