"""Derives a `CallFormat` from the calls that a chat template writes."""

import re
from collections.abc import Iterable, Sequence
from itertools import accumulate

from endstop.formats.derive import probes
from endstop.formats.derive.arguments import derive_arguments
from endstop.formats.derive.probes import ANSWER, FIRST_KEY, FIRST_NAME, SECOND_NAME, TEXT, Prober, calling
from endstop.formats.derive.turn import Turn
from endstop.formats.message_style import SHORT_ID_LENGTH, short_id
from endstop.formats.patterns import atoms, is_tag, solid
from endstop.protocol.reply_format import ID_CHARACTER, INDEX, NAME, OPTIONAL_ID_CHARACTER, CallFormat, CallStart

_ARGUMENTS = {FIRST_KEY: TEXT}
_JSON_ARGUMENTS = re.compile(rf'\{{\s*"{FIRST_KEY}"\s*:\s*"{TEXT}"\s*\}}')
_SMALL_NUMBER = re.compile(r"(?<![\w.])[012](?![\w.])")
_LONGEST_ID = 48


def derive_calls(prober: Prober, turn: Turn) -> CallFormat | None:
    """Returns None if the template writes calls in a way that a `CallFormat` cannot describe."""
    single = turn.written(calling(_ARGUMENTS))
    first_index = int(number[0]) if (number := _SMALL_NUMBER.search(single)) else 0
    beside_content = _as_pattern(prober.reply(calling(_ARGUMENTS, content=ANSWER))).partition(ANSWER)[2]
    single = _as_pattern(single)
    if _JSON_ARGUMENTS.search(single):
        syntax = None
        start, closing = _JSON_ARGUMENTS.split(single)[:2]
        after_content = _JSON_ARGUMENTS.split(beside_content)[0]
        between = _JSON_ARGUMENTS.split(_as_pattern(prober.reply(calling(_ARGUMENTS, _ARGUMENTS))))[1:-1]
    elif found := derive_arguments(lambda arguments: _as_pattern(turn.written(calling(arguments))).rpartition(NAME)[2]):
        syntax, closing = found
        start, after_content = _through_name(single), _through_name(beside_content)
        following = _as_pattern(prober.reply(calling({}, {})).rpartition(FIRST_NAME)[2])
        between = [_through_name(following.removeprefix(syntax.empty))] if following.startswith(syntax.empty) else []
    else:
        return None
    if NAME not in start:
        return None

    rivals = [turn.content_opener, turn.content_closer]
    if turn.thinking:
        rivals += [turn.thinking.opener, turn.thinking.closer]
    starts = [_split_start(start, rivals)]
    later = _split_start(after_content, rivals)
    if NAME in after_content and later.may_follow_content and after_content.lstrip() != start.lstrip():
        starts.append(later)
    again = [_split_again(text, closing) for text in between if NAME in text and not prober.style.has_one_call]
    name = "tagged" if syntax else "json"
    return CallFormat(name, tuple(starts), tuple(again), turn.before_end(closing), syntax, first_index)


def _as_pattern(text: str) -> str:
    """Replaces the probes' names, ids and numbers by what stands for them."""
    text = _SMALL_NUMBER.sub(INDEX, text).replace(FIRST_NAME, NAME).replace(SECOND_NAME, NAME)
    for call_id in (probes.FIRST_ID, probes.SECOND_ID):
        text = text.replace(short_id(call_id), ID_CHARACTER * SHORT_ID_LENGTH)
        text = text.replace(call_id, ID_CHARACTER + OPTIONAL_ID_CHARACTER * (_LONGEST_ID - 1))
    return text


def _through_name(text: str) -> str:
    return text[: text.rfind(NAME) + 1]


def _split_start(text: str, rivals: Sequence[str]) -> CallStart:
    """Takes as the marker the least that tells a call from the `rivals`, which are the reply's other markers.

    Prose could hold a marker that has no tag, so that counts only at the start of a reply.
    """
    fixed = re.split(f"[{NAME}{INDEX}{ID_CHARACTER}]", text)[0]
    tagged = (each for each in accumulate(atoms(fixed)) if is_tag(atoms(each)[-1]))
    if marker := _first_distinct(tagged, rivals):
        return CallStart(marker, text[len(marker) :])
    if not fixed.lstrip().startswith("{") and (marker := _first_distinct([fixed.rstrip()], rivals)):
        return CallStart(marker, text[len(marker) :], may_follow_content=marker.lstrip().startswith("<"))
    marker = text.partition(ID_CHARACTER)[0].rstrip()
    return CallStart(marker, text[len(marker) :], may_follow_content=False)


def _split_again(text: str, closing: str) -> CallStart:
    """Takes as the marker the least that tells another call from the `closing` of the last."""
    fixed = text.partition(NAME)[0]
    marker = _first_distinct(accumulate(atoms(fixed)), [closing]) or fixed.rstrip()
    return CallStart(marker, text[len(marker) :])


def _first_distinct(candidates: Iterable[str], rivals: Sequence[str]) -> str:
    return next((it for it in candidates if not any(solid(rival).startswith(solid(it)) for rival in rivals)), "")
