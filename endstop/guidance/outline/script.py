"""Links an outline's phases, and works out the least budget that gets through them."""

import math
from collections.abc import Callable
from functools import partial
from typing import Protocol

from endstop.guidance.guide import Guide
from endstop.guidance.outline.literals import Literals
from endstop.guidance.outline.phases import Document, Either, Next, Option, Pause, Phase, Prose, after, fixed
from endstop.messages import Constraint
from endstop.outline import Outline, Thinking, Tool
from endstop.text.markers import Watch

_MOST_ROOM = 1024  # tokens that thinking leaves an answer beyond its least; up to that, half of what is spare


class Documents(Protocol):
    def required_tokens(self, constraint: Constraint) -> float: ...

    def new(self, constraint: Constraint, budget: float) -> Guide: ...


class Script:
    def __init__(
        self, outline: Outline, constraint: Constraint | None, literals: Literals, documents: Documents
    ) -> None:
        self._outline, self._constraint = outline, constraint
        self._literals, self._documents = literals, documents
        self._is_free = constraint is None and not (outline.calls and outline.calls.is_required)
        answer, thinking = self._answer(), outline.thinking
        if thinking and thinking.has_begun:
            self.start = self._thought(thinking, answer)
        else:
            self.start = Next(answer.needs, partial(self._maybe_thought, thinking, answer)) if thinking else answer

    def _answer(self) -> Next:
        calls, constraint = self._outline.calls, self._constraint
        if calls and calls.is_required:
            return self._choice(after(calls.opened.encode(), self._calls("".join(calls.format.starts[0]), 0)))
        if constraint:
            return Next(self._documents.required_tokens(constraint), partial(self._content, constraint))
        markers = self._outline.call_markers(has_document=False)
        options = {marker: [self._call(text, tool, 0) for text, tool in rests] for marker, rests in markers.items()}
        watch = Watch(at_start=tuple(options)) if calls and calls.format.is_only_at_start else Watch(tuple(options))
        return Next(0, lambda left: Prose(self._literals, watch, options))

    def _content(self, constraint: Constraint, left: float) -> Phase:
        document = Document(self._documents.new(constraint, left), self._literals)
        markers = self._outline.call_markers(has_document=True)
        options = (self._call(marker + text, tool, 0) for marker, rests in markers.items() for text, tool in rests)
        call = fixed(self._literals, options, left)
        return Either(document, call, None) if call else document

    def _calls(self, lead: str, index: int) -> list[Option]:
        """From the end of a marker on, for each tool."""
        calls = self._outline.calls
        assert calls
        return [self._call(lead + tool.name + calls.format.middle, tool, index) for tool in calls.tools]

    def _call(self, text: str, tool: Tool, index: int) -> Option:
        needs = self._documents.required_tokens(tool.arguments)
        return Option(text.encode(), Next(needs, partial(self._arguments, tool, index)))

    def _arguments(self, tool: Tool, index: int, left: float) -> Phase:
        guide = self._documents.new(tool.arguments, left)
        return Document(guide, self._literals, partial(self._pause, index + 1), f"/tool_calls/{index}/arguments")

    def _pause(self, index: int, written: bytes, left: float) -> Phase:
        """A call is whole once its arguments are. Its closing syntax matters only on the way to another."""
        calls = self._outline.calls
        assert calls
        marker, lead = calls.format.again
        options = self._calls(lead, index) if calls.is_parallel else []
        if not any(self._literals.cost(each.text) + each.then.needs < left for each in options):
            return Phase()
        return Pause(self._literals, Watch(at_start=(marker,)), {marker: options}).read(written, left)

    def _thought(self, thinking: Thinking, answer: Next) -> Next:
        watch, closing = Watch((thinking.closer,)), Option((thinking.closer + thinking.gap).encode(), answer)
        options = {thinking.closer: [Option(thinking.gap.encode(), answer)]}
        if self._is_free:  # so is the gap
            options[thinking.closer].append(Option(b"", answer))
            return Next(0, lambda left: Prose(self._literals, watch, options))
        closed = self._choice([closing])

        def begin(left: float) -> Phase:
            deadline = closed.needs + min(_MOST_ROOM, math.ceil(min(left - closed.needs, 2 * _MOST_ROOM) / 2))
            return (
                Prose(self._literals, watch, options, False, (deadline, closing))
                if left > deadline
                else closed.begin(left)
            )

        return Next(closed.needs, begin)

    def _maybe_thought(self, thinking: Thinking, answer: Next, left: float) -> Phase:
        usual, thought = answer.begin(left), self._thought(thinking, answer)
        if isinstance(usual, Prose):
            watch = usual.watch._replace(at_start=(*usual.watch.at_start, thinking.opener))
            return Prose(self._literals, watch, {**usual.options, thinking.opener: [Option(b"", thought)]})
        opener = thinking.opener.encode()
        if self._literals.cost(opener) > 1:
            return usual
        (token_id,) = (each for each in self._literals.openings(opener) if self._literals.text_of(each) == opener)
        # Where thinking does not fit, the opener is still kept from the document, or it would be read as thinking.
        return Either(usual, fixed(self._literals, [Option(opener, thought)], left) or Phase(), token_id)

    def _choice(self, options: list[Option]) -> Next:
        begin: Callable[[float], Phase | None] = partial(fixed, self._literals, options)
        needs = min(self._literals.cost(each.text) + each.then.needs for each in options)
        return Next(needs, lambda left: begin(left) or Phase())
