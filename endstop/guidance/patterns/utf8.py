"""Decodes UTF-8 that may stop partway through a character, as a token may."""

import codecs

_CODE_RANGES = {2: (0x80, 0x800), 3: (0x800, 0x10000), 4: (0x10000, 0x110000)}  # by a character's length in bytes


def split(data: bytes) -> tuple[str, bytes] | None:
    """Returns the whole characters and the bytes of an unfinished last one, or None if the bytes cannot be UTF-8."""
    try:
        text, length = codecs.utf_8_decode(data, "strict", False)
    except UnicodeDecodeError:
        return None
    return text, data[length:]


def code_range(partial: bytes) -> tuple[int, int]:
    """Returns the code points whose encoding begins with these bytes, as (start, end) with the end excluded."""
    if partial[0] < 0xE0:
        length = 2
    elif partial[0] < 0xF0:
        length = 3
    else:
        length = 4
    code = partial[0] & (0x7F >> length)
    for byte in partial[1:]:
        code = code << 6 | byte & 0x3F
    shift, (start, end) = 6 * (length - len(partial)), _CODE_RANGES[length]
    return max(start, code << shift), min(end, (code + 1) << shift)
