"""The stretches that a reply goes through. A phase takes a token only if what must follow it still fits.

Throughout, `left` is the budget before the token in question.
"""

import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import NamedTuple, Self

import numpy as np

from endstop.guidance.guide import Guide, Mask
from endstop.guidance.lexicon import Lexicon
from endstop.guidance.outline.literals import Literals
from endstop.text.markers import Hit, Watch, squeezed

_TELLING_SHARE = 0.75  # of a marker, from which the model is taken to be starting a call
_MARKER_TOKENS = 1  # for the rest of a marker, at the least
_LONGEST_PAUSE = 64  # characters between two calls


class Phase:
    """By itself, the end of the reply."""

    may_end = True  # with an end token
    is_final = True  # nothing can follow
    is_whole = True  # if the budget ends here, the reply was not cut off

    def mask(self, lexicon: Lexicon, left: float, num_refusals: int) -> Mask:
        """Less the end tokens. After a refusal it leaves out the tokens that it could only guess at."""
        return np.zeros(lexicon.size, np.bool_)

    def allows(self, token_id: int) -> bool:
        return False

    def step(self, token_id: int, left: float, closed_at: list[str] | None) -> "Phase | None":
        """None refuses the token. `closed_at` gathers what closing overruled, and is None unless the model chose."""
        return None

    def forced(self, lexicon: Lexicon) -> list[int]:
        return []

    def fork(self) -> Self:
        return self


class Next(NamedTuple):
    needs: float  # tokens
    begin: Callable[[float], Phase]  # with the tokens left


class Option(NamedTuple):
    text: bytes
    then: Next


def fixed(literals: Literals, options: Iterable[Option], left: float) -> Phase | None:
    """A choice among those of the options that fit."""
    fitting = tuple(each for each in options if literals.cost(each.text) + each.then.needs <= min(left, 1 << 62))
    if reached := next((each for each in fitting if not each.text), None):
        return reached.then.begin(left)
    return Fixed(literals, fitting) if fitting else None


def after(text: bytes, options: Iterable[Option]) -> list[Option]:
    return [Option(each.text[len(text) :], each.then) for each in options if each.text.startswith(text)]


@dataclass(frozen=True)
class Fixed(Phase):
    literals: Literals
    options: tuple[Option, ...]
    may_end = is_final = is_whole = False

    def mask(self, lexicon: Lexicon, left: float, num_refusals: int) -> Mask:
        literals, mask = self.literals, np.zeros(lexicon.size, np.bool_)
        for text, then in self.options:
            for token_id in literals.openings(text):
                mask[token_id] = (
                    mask[token_id] or literals.cost(text[len(literals.text_of(token_id)) :]) + then.needs < left
                )
            if not num_refusals:
                mask[list(literals.entries.get(text, ()))] = True
        return mask

    def step(self, token_id: int, left: float, closed_at: list[str] | None) -> Phase | None:
        if not (data := self.literals.text_of(token_id)):
            return None
        if phase := fixed(self.literals, after(data, self.options), left - 1):
            return phase
        for text, then in self.options:
            if (inside := self.literals.entries.get(text, {}).get(token_id)) is not None:
                document = then.begin(left)
                return (
                    document.step(inside, left, None)
                    if isinstance(document, Document) and document.has(inside)
                    else None
                )
        return None

    def forced(self, lexicon: Lexicon) -> list[int]:
        plain, special_id, _ = self.literals.split(os.path.commonprefix([each.text for each in self.options]) or b"")
        return lexicon.settled_tokens(plain) if special_id is None else [*lexicon.encode(plain), special_id]


@dataclass(frozen=True)
class Prose(Phase):
    """Free text, until a marker leads to its options."""

    literals: Literals
    watch: Watch
    options: Mapping[str, list[Option]]
    may_end: bool = True
    deadline: tuple[float, Option] | None = None  # with so few tokens left, the text gives way to that
    is_final = is_whole = False

    def mask(self, lexicon: Lexicon, left: float, num_refusals: int) -> Mask:
        return np.ones(lexicon.size, np.bool_)

    def allows(self, token_id: int) -> bool:
        return True

    def step(self, token_id: int, left: float, closed_at: list[str] | None) -> Phase | None:
        return self.read(self.literals.text_of(token_id), left - 1)

    def read(self, data: bytes, left: float) -> Phase | None:
        result = self.watch.feed(data.decode("latin-1"))  # markers are ASCII, and a token may end inside a character
        if isinstance(result, Hit):
            return fixed(self.literals, after(result.after.encode("latin-1"), self.options[result.marker]), left)
        if self.deadline and left <= self.deadline[0]:
            return fixed(self.literals, self.deadline[1:], left)
        return self._watching(result[1], left)

    def _watching(self, watch: Watch, left: float) -> Phase | None:
        # Most of a marker must not be left in the content, so one that leads nowhere is refused early.
        begun = "" if self.deadline else squeezed(watch.held)
        markers = (
            [it for it in self.options if len(begun) >= _TELLING_SHARE * len(it) and it.startswith(begun)]
            if begun
            else []
        )
        options = (option for marker in markers for option in self.options[marker])
        if markers and not any(self.literals.cost(it.text) + it.then.needs + _MARKER_TOKENS <= left for it in options):
            return None
        return self if watch == self.watch else replace(self, watch=watch)


class Pause(Prose):
    """After a call. The model is free, so that no mask pushes it into another; whatever else it writes is the end."""

    is_whole = True

    def read(self, data: bytes, left: float) -> Phase:
        return super().read(data, left) or Phase()

    def _watching(self, watch: Watch, left: float) -> Phase | None:
        return replace(self, watch=watch) if watch.at_start and len(watch.held) < _LONGEST_PAUSE else None


@dataclass
class Document(Phase):
    """The content under its constraint, or a call's arguments, which `then` follows with any text that ran over."""

    guide: Guide
    literals: Literals
    then: Callable[[bytes, float], Phase] | None = None
    pointer: str = ""

    @property
    def may_end(self) -> bool:  # type: ignore[override]
        return self.guide.is_complete

    @property
    def is_final(self) -> bool:  # type: ignore[override]
        return self.guide.is_finished

    @property
    def is_whole(self) -> bool:  # type: ignore[override]
        return self.guide.is_finished

    def has(self, token_id: int) -> bool:
        return self.guide.allows(token_id) or bool(self.guide.mask()[token_id])

    def mask(self, lexicon: Lexicon, left: float, num_refusals: int) -> Mask:
        mask = self.guide.mask().copy()
        for token_id, cuts in self.literals.exits.items() if self.then and not num_refusals else ():
            mask[token_id] = mask[token_id] or any(mask[inside] for inside, _ in cuts)
        return mask

    def allows(self, token_id: int) -> bool:
        return self.guide.allows(token_id)

    def step(self, token_id: int, left: float, closed_at: list[str] | None) -> Phase | None:
        if self.then and token_id in self.literals.exits and not self.has(token_id):
            for inside, rest in self.literals.exits[token_id]:
                trial, marks = self.fork(), None if closed_at is None else list[str]()
                if self.has(inside) and trial._take(inside, marks) and trial.guide.is_finished:
                    if closed_at is not None:
                        closed_at += marks or ()
                    return self.then(rest, left - 1)
            return None
        if not self._take(token_id, closed_at):
            return None
        return self.then(b"", left - 1) if self.then and self.guide.is_finished else self

    def forced(self, lexicon: Lexicon) -> list[int]:
        return self.guide.forced_tokens()

    def fork(self) -> Self:
        return replace(self, guide=self.guide.fork())

    def marks(self) -> list[str]:
        return [self.pointer + pointer for pointer in self.guide.pop_closed_at()]

    def _take(self, token_id: int, closed_at: list[str] | None) -> bool:
        if closed_at is None:
            return self.guide.take(token_id)
        is_taken = self.guide.accept(token_id)
        closed_at += self.marks()
        return is_taken


@dataclass
class Either(Phase):
    """The first token chooses. `rival` gets `token_id`, or if that is None, those that a document has no use for."""

    usual: Phase
    rival: Phase
    token_id: int | None
    is_final = is_whole = False

    @property
    def may_end(self) -> bool:  # type: ignore[override]
        return self.usual.may_end

    def mask(self, lexicon: Lexicon, left: float, num_refusals: int) -> Mask:
        mask = self.usual.mask(lexicon, left, num_refusals)
        if self.token_id is None:
            return mask | self.rival.mask(lexicon, left, 1)
        mask[self.token_id] = True
        return mask

    def step(self, token_id: int, left: float, closed_at: list[str] | None) -> Phase | None:
        is_rivals = self.token_id is None and isinstance(self.usual, Document) and not self.usual.has(token_id)
        return (self.rival if is_rivals or token_id == self.token_id else self.usual).step(token_id, left, closed_at)

    def fork(self) -> Self:
        return replace(self, usual=self.usual.fork())
