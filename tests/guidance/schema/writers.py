"""Scripted models that write JSON: one that has a value in mind, and ways to spell a value as a model might."""

import json

import numpy as np

_SPACES = ["", "", " ", " ", "  ", "\t", "\n", "\n  ", "\r\n    ", "\n\n\t\t"]
_SHORT_ESCAPES = {'"': '\\"', "\\": "\\\\", "/": "\\/", "\n": "\\n", "\t": "\\t", "\b": "\\b", "\f": "\\f", "\r": "\\r"}


def spell(value, rng):
    """With any whitespace, and any escape that a JSON writer uses. Keys stay in their order."""

    def space():
        return rng.choice(_SPACES)

    def character(each):
        unicode = "".join(
            f"\\u{rng.choice([unit, unit.upper()])}" for unit in each.encode("utf-16-be").hex(" ", 2).split()
        )
        options = [] if each in '"\\' or each < " " else [each, each]
        if each in _SHORT_ESCAPES:
            options.append(_SHORT_ESCAPES[each])
        if not each.isascii() or each < " " or each in "\"\\/<>&'":
            options.append(unicode)
        return rng.choice(options)

    if isinstance(value, str):
        return f'"{"".join(map(character, value))}"'
    if isinstance(value, list):
        return f"[{','.join(space() + spell(item, rng) + space() for item in value) or space()}]"
    if isinstance(value, dict):
        members = (
            f"{space()}{spell(key, rng)}{space()}:{space()}{spell(it, rng)}{space()}" for key, it in value.items()
        )
        return f"{{{','.join(members) or space()}}}"
    return json.dumps(value)


def write_as_wanted(guide, info, text, jumps=False):
    """Returns the reply of a model that wants `text`, and follows it on past whatever whitespace it is given or denied.

    Where it cannot have the token that it wants, it takes the one that does the most harm: a digit or an empty string.
    If the mask has none of those, it takes the shortest token.
    """
    wanted, written = text.encode(), b""
    harm = -info.lengths / 1000
    harm[[each for data in (b"1", b'""', b'",', b",") for each in info.speller.openings(data)]] = 1
    while not guide.is_finished:
        token_ids = guide.take_forced(1000) if jumps else []
        if not token_ids:
            scores = harm.copy()
            rest = _rest(wanted, written)
            for rank, each in enumerate([rest.lstrip(), rest], 1):
                scores[info.encode(each[:40])[:1] or info.end_ids] = 10 * rank
            while not guide.accept(token_id := int(np.where(guide.mask(), scores, -1).argmax())):
                pass
            token_ids = [token_id]
        written += b"".join(info.content[each] for each in token_ids)
    return written.decode()


def _rest(wanted, written):
    """What is left of the wanted text, given a beginning that may have other whitespace outside its strings."""
    offset, is_in_string, is_escaped, has_space = 0, False, False, False
    for byte in written:
        if not is_in_string and byte in b" \t\r\n":
            has_space = wanted[offset : offset + 1] != bytes([byte])
            offset += not has_space
            continue
        if not is_in_string:
            offset = len(wanted) - len(wanted[offset:].lstrip())
        assert wanted[offset] == byte, (wanted, written)
        offset, has_space = offset + 1, False
        is_in_string ^= byte == ord('"') and not is_escaped
        is_escaped = is_in_string and byte == ord("\\") and not is_escaped
    return wanted[offset:].lstrip() if has_space else wanted[offset:]
