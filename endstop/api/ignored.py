"""Writes the header that names the fields of a request which had no effect."""

import re
from collections.abc import Iterable
from urllib.parse import quote

IGNORED_HEADER = "X-Endstop-Ignored"

_MAX_NAMES = 24
_MAX_BYTES = 120  # of each, since proxies refuse a reply whose headers pass 4 KiB
_INDEX = re.compile(r"\[\d+\]")


def describe_ignored(paths: Iterable[str]) -> str:
    """Returns the header's value. A field that many items of a list have is named once, for the first."""
    firsts: dict[str, str] = {}
    for path in paths:
        firsts.setdefault(_INDEX.sub("", path), path)
        if len(firsts) > _MAX_NAMES:
            break
    names = [quote(path[:_MAX_BYTES], safe="[]=")[:_MAX_BYTES] for path in firsts.values()]
    return ", ".join(names if len(names) <= _MAX_NAMES else [*names[:_MAX_NAMES], "..."])
