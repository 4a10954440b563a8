"""Finds how many of something a prompt may be asking for. A count that is too high only delays ending a run-on."""

import re

_NUMBER = rb"(?<![\w.,:/$-])(?!(?:19|20)\d\d\b(?<!2000))(\d{1,2},\d{3}|\d{2,5})(?![\d:/]|[.,]\d)"  # and not a year
_BEFORE_NOUN = re.compile(_NUMBER + rb"(?:[ -][a-z]|x\b)", re.I)  # "300 zeros"
_AFTER_SIZE = re.compile(rb"(?:length|size|count|exactly)(?: of| is|:| ?=)? ?" + _NUMBER, re.I)  # "length 300"
_GRID = re.compile(rb"\b(\d{1,3}) ?(?:x|by|\xc3\x97) ?(\d{1,3})\b", re.I)  # "20x20"
_DIGIT_WORDS = [b"one", b"two", b"three", b"four", b"five", b"six", b"seven", b"eight", b"nine"]
_IN_WORDS = re.compile(rb"\b(?:(%s)[ -])?(hundred|thousand)\b" % b"|".join(_DIGIT_WORDS), re.I)
_LIST_ITEM = re.compile(rb"^[ \t]*(?:\d+[.):]|[-*])[ \t]", re.M)  # each may want the same answer


def largest_count(text: bytes) -> int:
    counts = [int(digits.replace(b",", b"")) for form in (_BEFORE_NOUN, _AFTER_SIZE) for digits in form.findall(text)]
    counts += [int(rows) * int(columns) for rows, columns in _GRID.findall(text)]
    for digit, scale in _IN_WORDS.findall(text):
        multiple = 1 + _DIGIT_WORDS.index(digit.lower()) if digit else 1
        counts.append(multiple * (100 if scale.lower() == b"hundred" else 1000))
    return max([*counts, len(_LIST_ITEM.findall(text))])
