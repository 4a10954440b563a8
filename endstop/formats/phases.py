"""The states of the reply state machine. A phase takes a token only if all that must follow it still fits the budget.

Throughout, `left` is the budget before the token in question, except in `read`, where it is the budget after it.
"""

import math
import os
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple, Self

import numpy as np

from endstop.formats.literals import FormatSpeller
from endstop.formats.markers import SPACE, MarkerScanner, Match, without_space
from endstop.formats.patterns import certain_part, consume
from endstop.guidance.guide import Guide
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.bitmask import Bitmask, Mask, has_bits, pack, set_bits
from endstop.protocol.messages import ReplyPart, Segment

_TELLING_SHARE = 0.75  # of a marker, from which the model is taken to be starting a call
_MARKER_TOKENS = 1  # for the rest of a marker, at the least
_MOST_ROOM = 1024  # tokens that thinking leaves an answer beyond its least; up to that, half of what is spare
THINKING_POINTER = "/reasoning_content"  # in `closed_at`, for thinking that the budget ended


@dataclass
class TokenEffects:
    """Collects what one token does as it passes through the phases."""

    position: int
    is_sampled: bool  # as opposed to forced or replayed
    segments: list[Segment] = field(default_factory=list)
    closed_at: list[str] = field(default_factory=list)

    def emit(self, part: ReplyPart, data: bytes, tool: str | None = None, ends_call: bool = False) -> None:
        self.segments.append(Segment(self.position, part, data, tool, ends_call))


class Phase:
    """One state of a reply. This base class is itself the last one, in which nothing can follow."""

    may_end = True  # an end token is allowed
    is_final = True  # nothing can follow
    is_whole = True  # if the budget ends here, the reply was not cut off

    def mask(self, info: TokenizerInfo, left: float, has_refused: bool) -> Mask:
        """Returns a new mask, whatever the end tokens. After a refusal it has only tokens that are sure to pass."""
        return np.zeros(info.vocab_size, np.bool_)

    def write_mask(self, words: Bitmask, info: TokenizerInfo, left: float) -> None:
        """Writes `mask` as bits, before any refusal, with the end tokens if they are allowed."""
        mask = self.mask(info, left, has_refused=False)
        mask[info.end_ids] = self.may_end
        words[:] = pack(mask)

    def allows(self, token_id: int) -> bool:
        return False

    def step(self, token_id: int, left: float, effects: TokenEffects) -> "Phase | None":
        """Returns the phase after the token, or None to refuse it."""
        return None

    def read(self, data: bytes, left: float, effects: TokenEffects) -> "Phase | None":
        """Like `step`, for the rest of a token that began in another phase."""
        return self

    def entered(self, effects: TokenEffects) -> "Phase":
        """Returns the phase in which the next token is taken. It is another if this one needs no token."""
        return self

    def flush(self, effects: TokenEffects) -> None:
        """Emits the text that is held back, because the reply ends here."""

    def forced_tokens(self) -> list[int]:
        return []

    def required_tokens(self) -> float:
        """Returns a number of tokens that is enough to get from here to a whole reply."""
        return 0

    def with_budget(self, left: float, num_spent: int) -> Self:
        """Returns the phase under a new budget, of at least `required_tokens`."""
        return self

    def fork(self) -> Self:
        return self


class Unmasked(Phase):
    """A phase in which the model may sample any token."""

    def mask(self, info: TokenizerInfo, left: float, has_refused: bool) -> Mask:
        return np.ones(info.vocab_size, np.bool_)

    def write_mask(self, words: Bitmask, info: TokenizerInfo, left: float) -> None:
        words[:] = info.all_bits
        if not self.may_end:
            words ^= info.end_bits

    def allows(self, token_id: int) -> bool:
        return True


class Transition(NamedTuple):
    """Fixed text that leads to a phase."""

    text: bytes
    needs: float  # the fewest tokens from the end of the text to the end of the reply; -inf if it may be cut off
    begin: Callable[[float], Phase]  # makes that phase, given the tokens left
    is_open_ended: bool = False  # a token may run on past the text, and the phase's `read` takes the rest of it


def after(text: bytes, transitions: Iterable[Transition]) -> list[Transition]:
    """Returns what is left of the transitions that start with `text`."""
    rests = ((each, consume(each.text, text)) for each in transitions)
    return [each._replace(text=rest[0]) for each, rest in rests if rest and not rest[1]]


def least_needs(speller: FormatSpeller, transitions: Iterable[Transition], before: bytes = b"") -> float:
    """Returns the fewest tokens for `before` and a whole reply after it. A call that may be cut off does not count."""
    costs = (speller.cost(before + each.text) + each.needs for each in transitions)
    return min((cost for cost in costs if cost >= 0), default=0)


def choose(
    speller: FormatSpeller, transitions: Iterable[Transition], left: float, reasoning_bytes: int = 0
) -> Phase | None:
    """Returns the phase in which the model chooses among the transitions that fit, or None if none does."""
    fitting = tuple(each for each in transitions if speller.cost(each.text) + each.needs <= min(left, 1 << 62))
    if reached := next((each for each in fitting if not each.text), None):
        return reached.begin(left)
    return Literal(speller, fitting, reasoning_bytes) if fitting else None


@dataclass(frozen=True)
class Literal(Phase):
    """A choice among fixed texts, such as the syntax and the names of tools. None of it reaches the client."""

    speller: FormatSpeller
    transitions: tuple[Transition, ...]
    reasoning_bytes: int  # how much of the text closes the thinking; its tokens count as reasoning
    may_end = is_final = is_whole = False

    def mask(self, info: TokenizerInfo, left: float, has_refused: bool) -> Mask:
        speller, mask = self.speller, np.zeros(info.vocab_size, np.bool_)
        for text, needs, _, is_open_ended in self.transitions:
            for token_id in speller.openings(text):
                if not mask[token_id] and (rest := consume(text, speller.text_of(token_id))):
                    mask[token_id] = speller.cost(rest[0]) + needs < left
            if has_refused:
                continue
            if not certain_part(text):
                mask[speller.id_tokens] = True
            mask[info.speller.extensions(text) if is_open_ended else list(speller.entries.get(text, ()))] = True
        return mask

    def step(self, token_id: int, left: float, effects: TokenEffects) -> Phase | None:
        if not (data := self.speller.text_of(token_id)):
            return None
        if self.reasoning_bytes > 0:
            effects.emit("reasoning", b"")
            effects.closed_at.append(THINKING_POINTER)
        if phase := choose(self.speller, after(data, self.transitions), left - 1, self.reasoning_bytes - len(data)):
            return phase
        for text, _, begin, is_open_ended in self.transitions:  # the token may run on into a document
            if is_open_ended:
                if (
                    data.startswith(text)
                    and data != text
                    and (phase := begin(left).read(data[len(text) :], left - 1, effects))
                ):
                    return phase
            elif (inside := self.speller.entries.get(text, {}).get(token_id)) is not None:
                document = begin(left)
                if isinstance(document, Document) and document.has(inside):
                    return document.step(inside, left, replace(effects, is_sampled=False))
                return None
        return None

    def required_tokens(self) -> float:
        return least_needs(self.speller, self.transitions)

    def forced_tokens(self) -> list[int]:
        info, shared = self.speller.info, os.path.commonprefix([each.text for each in self.transitions]) or b""
        plain, special_id, _ = self.speller.split(certain_part(shared))
        return info.settled_tokens(plain) if special_id is None else [*info.encode(plain), special_id]


@dataclass(frozen=True)
class FreeText(Unmasked):
    """Thinking or content that the model writes freely, until a marker."""

    part: ReplyPart
    speller: FormatSpeller
    scanner: MarkerScanner
    transitions: Mapping[bytes, list[Transition]] = field(default_factory=dict)  # by the marker that leads to them
    free_text_after: Mapping[bytes, Phase] = field(default_factory=dict)  # for the other markers
    may_end: bool = True
    closing_at: float | None = None  # with so few tokens left, the marker is written for the model
    gap: bytes = b""  # is dropped from the start, as far as the model writes it
    drops_space: bool = False  # and so is white space
    is_final = is_whole = False

    def step(self, token_id: int, left: float, effects: TokenEffects) -> Phase | None:
        return self.read(self.speller.text_of(token_id), left - 1, effects)

    def read(self, data: bytes, left: float, effects: TokenEffects) -> Phase | None:
        if self.gap:
            length = len(os.path.commonprefix([self.gap, data]))
            if length == len(data):
                return replace(self, gap=self.gap[length:])
            return replace(self, gap=b"").read(data[length:], left, effects)

        result = self.scanner.feed(data)
        if isinstance(result, Match):
            self._emit(result.before, effects)
            if result.marker in self.free_text_after:
                following = self.free_text_after[result.marker]
                return following.read(result.after, left, effects) if result.after else following
            return choose(self.speller, after(result.after, self.transitions[result.marker]), left)

        released, scanner = result
        if self.closing_at is not None and left <= self.closing_at:
            self._emit((released + scanner.held).rstrip(SPACE), effects)
            return self.closed(left)
        if self.closing_at is None and self._leads_nowhere(scanner.held, left):
            return None
        drops_space = not self._emit(released, effects, is_holding=bool(scanner.held)) and self.drops_space
        if scanner == self.scanner and drops_space == self.drops_space:
            return self
        return replace(self, scanner=scanner, drops_space=drops_space)

    def closed(self, left: float) -> Phase | None:
        """Returns the phase that writes the closing marker for the model. Only thinking before a constraint has one."""
        ((marker, transitions),) = self.transitions.items()
        return choose(self.speller, [each._replace(text=marker + each.text) for each in transitions], left, len(marker))

    def required_tokens(self) -> float:
        return 0 if self.may_end else 1 + self._needs_after()

    def with_budget(self, left: float, num_spent: int) -> Self:
        """Thinking that must be followed by an answer shares the spare tokens with that answer."""
        if self.may_end:
            return self
        needs = self._needs_after()
        return replace(self, closing_at=needs + math.ceil(min(num_spent + left - needs, 2 * _MOST_ROOM) / 2))

    def _needs_after(self) -> float:
        ((marker, transitions),) = self.transitions.items()
        return least_needs(self.speller, transitions, marker)

    def flush(self, effects: TokenEffects) -> None:
        self._emit(self.scanner.held.rstrip(SPACE) if self.part == "reasoning" else self.scanner.held, effects)

    def _emit(self, text: bytes, effects: TokenEffects, is_holding: bool = False) -> bytes:
        """Emits and returns the visible text. An empty segment still tells postprocess which part its token is in."""
        text = self.speller.visible(text)
        if self.drops_space:
            text = text.lstrip(SPACE)
        if text or is_holding or self.part == "reasoning":
            effects.emit(self.part, text)
        return text

    def _leads_nowhere(self, held: bytes, left: float) -> bool:
        """Whether the text is most of a marker whose call cannot fit. It must not be left dangling in the content."""
        if not (begun := without_space(held)):
            return False
        markers = [it for it in self.transitions if len(begun) >= _TELLING_SHARE * len(it) and it.startswith(begun)]
        costs = (self.speller.cost(it.text) + it.needs for marker in markers for it in self.transitions[marker])
        return bool(markers) and not any(cost + _MARKER_TOKENS <= left for cost in costs)


@dataclass
class Document(Phase):
    """Text under a guide of its own: the content under the request's constraint, or a call's arguments."""

    guide: Guide
    speller: FormatSpeller
    then: Callable[[bytes, float], Phase] | None = None  # for arguments: given the text that ran past their end
    tool: str | None = None  # the function's name, until it has been emitted
    pointer: str = ""  # of the document within the reply
    may_be_cut: bool = False  # then its guide has no budget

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
        """Whether the token is in the document's own mask."""
        return self.guide.allows(token_id) or bool(self.guide.mask()[token_id])

    def mask(self, info: TokenizerInfo, left: float, has_refused: bool) -> Mask:
        mask = self.guide.mask().copy()
        if self.then and not has_refused:
            for token_id, cuts in self.speller.exits.items():
                mask[token_id] = mask[token_id] or any(mask[inside] for inside, _ in cuts)
        return mask

    def write_mask(self, words: Bitmask, info: TokenizerInfo, left: float) -> None:
        self.guide.write_mask(words)
        if self.then:
            exit_ids, inside_ids = self.speller.exit_pairs
            set_bits(words, exit_ids[has_bits(words, inside_ids)].tolist())

    def allows(self, token_id: int) -> bool:
        return self.guide.allows(token_id)

    def step(self, token_id: int, left: float, effects: TokenEffects) -> Phase | None:
        if self.then and token_id in self.speller.exits and not self.has(token_id):
            for inside, rest in self.speller.exits[token_id]:
                trial = self.fork()
                if self.has(inside) and trial._take(inside, effects) and trial.guide.is_finished:
                    trial._report(inside, effects)
                    return self.then(rest, left - 1)
            return None
        is_taken = self._take(token_id, effects)
        self._report(token_id if is_taken else None, effects)
        if not is_taken:
            return None
        return self.then(b"", left - 1) if self.then and self.guide.is_finished else self

    def forced_tokens(self) -> list[int]:
        return self.guide.forced_tokens()

    def required_tokens(self) -> float:
        return 0 if self.may_be_cut else self.guide.required_tokens

    def with_budget(self, left: float, num_spent: int) -> Self:
        if not self.may_be_cut:
            self.guide.set_budget(left)
        return self

    def fork(self) -> Self:
        return replace(self, guide=self.guide.fork())

    def _take(self, token_id: int, effects: TokenEffects) -> bool:
        return self.guide.accept(token_id) if effects.is_sampled else self.guide.take(token_id)

    def _report(self, taken_id: int | None, effects: TokenEffects) -> None:
        effects.closed_at.extend(self.pointer + pointer for pointer in self.guide.closed_at)
        if taken_id is None:
            return
        data = self._text_of(taken_id)
        if self.then is None:
            effects.emit("content", data)
            return
        # Whitespace around the arguments is the call's syntax.
        if self.guide.is_finished:
            data = data.rstrip(SPACE)
        if self.tool:
            data = data.lstrip(SPACE)
        if data or self.guide.is_finished:
            effects.emit("arguments", data, self.tool, ends_call=self.guide.is_finished)
            self.tool = None

    def _text_of(self, taken_id: int) -> bytes:
        return self.speller.info.content[taken_id]
