"""Picks out the tokens that can be part of a JSON text, so that llguidance need not try the others for each mask."""

import re

_STRING_BODY = re.compile(rb'(?:[^"\\\x00-\x1f]|\\["\\/bfnrtu])*+')
_AFTER_VALUE = re.compile(rb"[\]} \t\r\n]*+(?:[,:]|\Z)")
_BARE_VALUE = re.compile(rb"[-+.0-9Etruefalsn]*+")


def may_be_in_json(token: bytes) -> bool:
    """Whether some JSON text has these bytes. It errs towards True."""
    return _fits_in_string(token) or _fits_in_string(b"\\" + token) or _fits_before_value(token)


def _fits_in_string(data: bytes) -> bool:
    rest = _STRING_BODY.sub(b"", data, count=1)
    return rest in (b"", b"\\") or (rest.startswith(b'"') and _fits_after_value(rest[1:]))


def _fits_after_value(data: bytes) -> bool:
    match = _AFTER_VALUE.match(data)
    return match is not None and _fits_before_value(data[match.end() :])


def _fits_before_value(data: bytes) -> bool:
    if not (data := data.lstrip(b" \t\r\n[{")):
        return True
    if data.startswith(b'"'):
        return _fits_in_string(data[1:])
    return _fits_after_value(_BARE_VALUE.sub(b"", data, count=1))
