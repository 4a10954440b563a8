"""Links the phases of a reply's tool calls: from each way to start one, through its arguments, to the next."""

import math
from collections.abc import Mapping
from functools import partial

from endstop.formats.call_phases import BetweenCalls, EmptyCall, TranslatedDocument
from endstop.formats.literals import FormatSpeller
from endstop.formats.markers import without_space
from endstop.formats.phases import Document, Phase, Transition, after
from endstop.guidance.compiled import CompiledConstraint
from endstop.protocol.constraints import Constraint, Tool
from endstop.protocol.reply_format import ToolCalling

Markers = dict[bytes, list[Transition]]  # each with the ways from it to a tool's arguments


class CallGraph:
    """The ways into the calls that one reply may make."""

    def __init__(
        self,
        calls: ToolCalling,
        compiled: Mapping[Constraint, CompiledConstraint],
        speller: FormatSpeller,
        special_tokens: tuple[str, ...],
    ) -> None:
        """A tool whose constraint is not in `compiled` cannot be called."""
        self._calls, self._format = calls, calls.format
        self._compiled = compiled
        self._speller = speller
        self._special_tokens = special_tokens

    def required(self) -> list[Transition]:
        """Returns the ways into a call that must come, less what the prompt has of them."""
        return after(self._calls.prefilled.encode(), self._into_any(self._format.starts[0].text, 0))

    def beside_document(self) -> list[Transition]:
        """Returns the ways into a call that takes a document's place. One in plain JSON could not be told from it."""
        starts = (start for start in self._format.starts if not start.marker.startswith("{"))
        return [each for start in starts for each in self._into_any(start.text, 0)]

    def markers(self) -> tuple[Markers, Markers]:
        """Returns the markers that begin a call anywhere in free text, and those that do so only at its start."""
        anywhere: Markers = {}
        at_start: Markers = {}
        for start in self._format.starts:
            for tool in self._calls.tools:
                marker = self._format.fill(start.marker, tool.name, 0).strip().encode()
                found, key = (anywhere, marker) if start.may_follow_content else (at_start, without_space(marker))
                found.setdefault(key, []).extend(self._into(start.rest, tool, 0))
        return anywhere, at_start

    def _into_any(self, pattern: str, index: int) -> list[Transition]:
        return [each for tool in self._calls.tools for each in self._into(pattern, tool, index)]

    def _into(self, pattern: str, tool: Tool, index: int) -> list[Transition]:
        """Returns the ways through the pattern into a tool's arguments, for the call with this index."""
        syntax, may_be_cut = self._format.arguments, self._calls.may_be_cut
        then = partial(self._after_call, index + 1)
        fields = self._speller, then, tool.name, f"/tool_calls/{index}/arguments", may_be_cut

        def text(rest: str = "") -> bytes:
            return self._format.fill(pattern + rest, tool.name, index).encode()

        def needs(num_tokens: float) -> float:
            return -math.inf if may_be_cut and num_tokens < math.inf else num_tokens

        def budget(left: float) -> float:
            return math.inf if may_be_cut else left

        if (compiled := self._compiled.get(tool.arguments)) is None:
            return [Transition(text(), math.inf, lambda left: Phase())]
        if syntax is None and tool.arguments.kind == "schema":
            least = needs(compiled.required_tokens or 0)
            return [Transition(text(), least, lambda left: Document(compiled.new_guide(budget(left)), *fields))]
        arguments = compiled.as_arguments(syntax, self._special_tokens)

        def begin(left: float) -> Phase:
            guide = arguments.new_guide(budget(left), compiled.run_on_detector(budget(left)))
            return TranslatedDocument(guide, *fields)

        ways = [Transition(text(syntax.first_key if syntax else ""), needs(arguments.required_tokens), begin, True)]
        if syntax and arguments.may_be_empty:
            ways.append(Transition(text(syntax.empty), needs(0), lambda left: EmptyCall(tool.name, then(b"", left))))
        return ways

    def _after_call(self, index: int, written: bytes, left: float) -> Phase:
        """A call is whole once its arguments are. Its closing syntax matters only on the way to another."""
        markers = []
        for start in self._format.again if self._calls.is_parallel else ():
            ways = self._into_any(start.rest, index)
            if any(self._speller.cost(each.text) + each.needs < left for each in ways):
                markers.append((without_space(self._format.fill(start.marker, "", index).encode()), ways))
        return BetweenCalls(self._speller, markers).follow(written, left)
