"""Links the phases of a reply format, and works out the least budget that gets through them."""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from itertools import product

from endstop.formats.first_token import CallOrDocument, ThinkingOrAnswer
from endstop.formats.literals import shared_speller
from endstop.formats.markers import MarkerScanner, without_space
from endstop.formats.phases import BetweenCalls, Document, FreeText, Phase, Transition, after, choose
from endstop.guidance.compiled import CompiledConstraint
from endstop.guidance.tokenizer_info import TokenizerInfo
from endstop.protocol.constraints import Constraint, ReplyFormat, ThinkingTags, Tool, ToolCalling


class PhaseGraph:
    """The phases of one request's reply: thinking, then content or calls.

    `start.needs` is a budget that is enough, and `start.begin(budget)` makes the first phase.
    """

    def __init__(
        self,
        reply_format: ReplyFormat,
        constraint: Constraint | None,
        compiled: Mapping[Constraint, CompiledConstraint],
        info: TokenizerInfo,
    ) -> None:
        """`constraint` is the content's. `compiled` has that one, and that of each tool that can be called."""
        self._compiled = compiled
        self._speller = shared_speller(info, reply_format.special_tokens, reply_format.skips_special_tokens)
        calls, thinking = reply_format.calls, reply_format.thinking
        if calls and calls.is_required:
            opening = "".join(calls.format.starts[0])
            answer = self._choice(after(calls.prefilled.encode(), self._calls(calls, opening, 0)))
        elif constraint:
            # A grammar may have no known sentence. It is then given any budget, and may be cut off.
            needs = compiled[constraint].required_tokens
            answer = Transition(b"", 1 if needs is None else needs, partial(self._content, constraint, calls))
        else:
            first = self._free_reply(calls, thinking)
            self.start = Transition(b"", 0, lambda left: first)
            return
        self.start = self._thinking_before(answer, thinking) if thinking else answer

    def _free_reply(self, calls: ToolCalling | None, thinking: ThinkingTags | None) -> FreeText:
        """Returns the first phase of a reply that need hold nothing in particular. Its thinking is never ended."""
        transitions = self._call_markers(calls) if calls else {}
        if calls and calls.format.is_only_at_start:
            scanner = MarkerScanner(at_start=tuple(transitions))
        else:
            scanner = MarkerScanner(anywhere=tuple(transitions))
        content = FreeText("content", self._speller, scanner, transitions)
        if thinking is None:
            return content
        answer = replace(content, gap=thinking.gap.encode())
        thought = replace(self._thought(thinking), free_text_after={thinking.closer.encode(): answer})
        if thinking.has_begun:
            return thought
        opener = thinking.opener.encode()
        scanner = scanner._replace(at_start=(*scanner.at_start, opener))
        return replace(content, scanner=scanner, free_text_after={opener: thought})

    def _call_markers(self, calls: ToolCalling) -> dict[bytes, list[Transition]]:
        """Returns each marker that may begin a call in free text, with the ways from it to a tool's arguments."""
        markers: dict[bytes, list[Transition]] = {}
        for tool, (marker, lead) in product(calls.tools, calls.format.starts):
            rest = lead + tool.name + calls.format.middle
            if marker.startswith("{"):  # plain JSON is a call only once it has named a tool and the arguments' key
                markers[without_space((marker + rest).encode())] = [self._call(calls, " ", tool, 0)]
            else:
                markers.setdefault(marker.encode(), []).append(self._call(calls, rest, tool, 0))
        return markers

    def _content(self, constraint: Constraint, calls: ToolCalling | None, left: float) -> Phase:
        document = Document(self._compiled[constraint].new_guide(left), self._speller)
        if calls is None:
            return document
        # A call in plain JSON could not be told from the document.
        openings = (marker + lead for marker, lead in calls.format.starts if not marker.startswith("{"))
        call = choose(self._speller, (each for opening in openings for each in self._calls(calls, opening, 0)), left)
        return CallOrDocument(document, call) if call else document

    def _calls(self, calls: ToolCalling, opening: str, index: int) -> list[Transition]:
        """Returns, for each tool, the way from `opening` through its name to its arguments."""
        return [self._call(calls, opening + tool.name + calls.format.middle, tool, index) for tool in calls.tools]

    def _call(self, calls: ToolCalling, text: str, tool: Tool, index: int) -> Transition:
        if (compiled := self._compiled.get(tool.arguments)) is None:
            return Transition(text.encode(), math.inf, lambda left: Phase())

        def begin(left: float) -> Phase:
            then = partial(self._after_call, calls, index + 1)
            return Document(compiled.new_guide(left), self._speller, then, tool.name, f"/tool_calls/{index}/arguments")

        return Transition(text.encode(), compiled.required_tokens or 0, begin)

    def _after_call(self, calls: ToolCalling, index: int, written: bytes, left: float) -> Phase:
        """A call is whole once its arguments are. Its closing syntax matters only on the way to another."""
        marker, lead = calls.format.again
        transitions = self._calls(calls, lead, index) if calls.is_parallel else []
        if not any(self._speller.cost(each.text) + each.needs < left for each in transitions):
            return Phase()
        return BetweenCalls(self._speller, MarkerScanner(at_start=(marker.encode(),)), transitions).read(written, left)

    def _thought(self, thinking: ThinkingTags) -> FreeText:
        return FreeText("reasoning", self._speller, MarkerScanner((thinking.closer.encode(),)), drops_space=True)

    def _thinking_before(self, answer: Transition, thinking: ThinkingTags) -> Transition:
        """Puts thinking before a constrained answer. It is ended in time to leave the answer its tokens."""
        opener, closer, gap = thinking.opener.encode(), thinking.closer.encode(), thinking.gap.encode()
        needs = self._speller.cost(closer + gap) + answer.needs

        def think(left: float) -> Phase:
            transitions = {closer: [answer._replace(text=gap)]}
            thought = replace(self._thought(thinking), transitions=transitions, may_end=False).with_budget(left, 0)
            return thought if left > (thought.closing_at or 0) else thought.closed(left) or Phase()

        def think_or_answer(left: float) -> Phase:
            if self._speller.cost(opener) > 1:  # only a whole token can tell thinking from the start of a document
                return answer.begin(left)
            (token_id,) = (each for each in self._speller.openings(opener) if self._speller.text_of(each) == opener)
            # Where thinking does not fit, the opener is still kept out of the document.
            opening = choose(self._speller, [Transition(opener, needs, think)], left) or Phase()
            return ThinkingOrAnswer(answer.begin(left), opening, token_id)

        return Transition(b"", needs, think) if thinking.has_begun else Transition(b"", answer.needs, think_or_answer)

    def _choice(self, transitions: list[Transition]) -> Transition:
        needs = min(self._speller.cost(each.text) + each.needs for each in transitions)
        return Transition(b"", needs, lambda left: choose(self._speller, transitions, left) or Phase())
