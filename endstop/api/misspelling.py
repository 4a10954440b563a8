"""Tells a misspelt field from one that merely belongs to another server."""

from collections.abc import Iterable

_SHORT = 4  # letters. One wrong letter in a name this short usually makes another word, as `step` is to `stop`.
_LONGEST = 64
_OTHER_SERVERS_FIELDS = frozenset({"context", "mode", "models", "speed", "tokens"})  # each is a letter off one of ours


class SpellChecker:
    """Finds the field that a name was meant to be: one that differs in case, in punctuation, or by one letter."""

    def __init__(self, fields: Iterable[str]) -> None:
        self._exact = {_letters(field): field for field in fields}
        self._near: dict[str, str] = {}
        for letters, field in self._exact.items():
            if len(letters) > _SHORT:
                self._near |= dict.fromkeys([letters, *_less_one_letter(letters)], field)
        for letters, field in list(self._exact.items()):
            swaps = (letters[:at] + letters[at : at + 2][::-1] + letters[at + 2 :] for at in range(len(letters)))
            self._exact = dict.fromkeys([letters + "s", *swaps], field) | self._exact

    def meant_by(self, name: str) -> str | None:
        if len(name) > _LONGEST or name in _OTHER_SERVERS_FIELDS:
            return None
        letters = _letters(name)
        near = (self._near[each] for each in (letters, *_less_one_letter(letters)) if each in self._near)
        return self._exact.get(letters) or next(near, None)


def _letters(name: str) -> str:
    return name.lower().replace("_", "").replace("-", "").replace(" ", "")


def _less_one_letter(letters: str) -> list[str]:
    return [letters[:at] + letters[at + 1 :] for at in range(len(letters))]
